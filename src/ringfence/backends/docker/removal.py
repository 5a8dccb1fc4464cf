"""Removes containers: in the caller, or in a process of its own if the caller was killed."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from typing import Any

import docker.errors

from ringfence import imports
from ringfence.backends.docker.client import FAILURES, open_api

_PATIENCE = 10.0
_LATE = 2  # seconds in which the engine may yet act on a dead caller's last request
_PAUSE = 0.02


class Guard:
    """A shell that removes the container if the caller dies before `dismiss`.

    Once a local container has started, it ends with its channel and needs no guard.
    """

    def __init__(self, address: str, name: str) -> None:
        paths = imports.trusted(sys.path)
        code = f"import sys; sys.path[:] = {paths!r}; import {__name__} as m; m.main()"
        sweep = [sys.executable, "-I", "-c", code, address, name]
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read done || exec "$@"', "sh", *sweep],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            start_new_session=True,
        )
        _active.add(self)

    def dismiss(self) -> None:
        if self in _active:
            _active.discard(self)
            self._shell.communicate(b"\n")


_active: set[Guard] = set()


def remove(api: Any, name: str) -> None:
    """Returns when the container is gone. An engine that is down removes it on restart."""
    deadline = time.monotonic() + _PATIENCE
    with contextlib.suppress(*FAILURES):
        while time.monotonic() < deadline:
            try:
                api.remove_container(name, force=True, v=True)
                return
            except docker.errors.NotFound:
                return
            except docker.errors.APIError:
                time.sleep(_PAUSE)  # It is being removed already.


def main() -> None:
    address, name = sys.argv[1:]
    api = open_api(address)
    for _ in range(2):
        remove(api, name)
        time.sleep(_LATE)
    remove(api, name)


def _forget_in_child() -> None:
    while _active:
        shell = _active.pop()._shell
        shell.returncode = 0  # It is not ours to wait for.
        if shell.stdin:
            shell.stdin.close()


os.register_at_fork(after_in_child=_forget_in_child)
