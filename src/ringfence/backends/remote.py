"""What the back ends share whose guest is sent to another machine, and run by a Python there."""

from __future__ import annotations

import contextlib
import functools
import glob
import marshal
import os
import socket
import struct
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from ringfence.backends.base import Sample
from ringfence.backends.box import Box
from ringfence.backends.launching import PACKAGE
from ringfence.errors import SandboxError, Unavailable
from ringfence.guest import wire
from ringfence.plan import gitsettings, network_config, system
from ringfence.plan.network_config import EXPLICIT_ADDRESS, NetworkConfig, proxy_variables
from ringfence.policy import Policy

_SENT = (
    "errors guest/* guest/files/* guest/python/* linux/* safefs/__init__ "
    "safefs/folders platform/__init__ backends/__init__ backends/e2b/__init__ "
    "backends/e2b/guest backends/e2b/shim backends/docker/__init__ backends/docker/counters "
    "backends/docker/remote_guest backends/wrapped/__init__ backends/wrapped/inspection"
)
ALWAYS = ("non_root", "drop_capabilities", "no_new_privileges")


def boot() -> str:
    """A program for `python -c`, which reads a `greeting` from standard input."""
    return _sources()["ringfence.guest.remote_boot"]


def greeting(plan: dict[str, Any]) -> bytes:
    sent = marshal.dumps((_sources(), plan), wire.MARSHAL_VERSION)
    return b"%10d" % len(sent) + sent


def base_files(
    top: str, network: NetworkConfig, tools: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """The files beneath `top`, and the variables, for git, the proxy and the gate."""
    texts, env = gitsettings.defaults(top)
    if network.mode == "proxy":
        texts[bundle := f"{top}/certificates.pem"] = network.certificates + network.authority
        env |= network_config.variables(bundle)
        env |= {"RINGFENCE_PROXY": EXPLICIT_ADDRESS, **proxy_variables()}
    if tools:
        module = f"{top}/python/ringfence_tools.py"
        texts[module] = _sources()["ringfence.guest.tools"]
        texts[f"{top}/bin/ringfence-tool"] = system.runner("python", "-I", "-S", module)
        env["PYTHONPATH"] = os.path.dirname(module)
    return texts, env


def rlimits(policy: Policy) -> dict[str, int]:
    """By name, as their numbers differ on macOS."""
    return {"CORE": 0, "NOFILE": policy.open_files or -1, "STACK": policy.stack or -1}


def refuse(
    policy: Policy, elsewhere: str, on_the_host: Iterable[str], lacks: Iterable[str]
) -> None:
    for name in (name for name in on_the_host if getattr(policy, name)):
        raise Unavailable(f"{name}: {elsewhere}; remove {name}, and use `files` and `collect`")
    for name in (name for name in lacks if getattr(policy, name)):
        raise Unavailable(f"{name}: {elsewhere}, where this can't be done; remove {name}")
    for name in (name for name in ALWAYS if not getattr(policy, name)):
        raise Unavailable(f"{name}: {elsewhere}, where it is always on; use native")
    if policy.seccomp not in (None, "default"):
        raise Unavailable(f'seccomp: {elsewhere}; use "default"')


class DistantBox(Box):
    """Its counters are what the guest last reported. Closing `channel` ends it."""

    def __init__(self, channel: socket.socket, carried: frozenset[str]) -> None:
        self.channel, self.carried = channel, carried
        self.listeners = []
        self._sample = Sample()
        self._is_ready = self._has_asked = False

    @abstractmethod
    def decode(self, report: bytes) -> Sample:
        """Raises `struct.error` if it is damaged."""

    def adopt(self, names: list[str], fds: list[int]) -> None:
        self._is_ready = True

    def sample(self) -> Sample:
        if self._is_ready and not self._has_asked:
            self._has_asked = True
            self.tell(b"?")
        return self._sample

    def hear(self, report: bytes) -> None:
        try:
            self._sample = self.decode(report)
        except struct.error:
            raise SandboxError("its report of usage is damaged") from None
        self._has_asked = False

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def forget(self) -> None:
        self.channel.close()


@functools.cache
def _sources() -> dict[str, str]:
    found = {"ringfence": ""}
    for pattern in _SENT.split():
        for path in glob.glob(f"{pattern}.py", root_dir=PACKAGE):
            name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            with open(f"{PACKAGE}/{path}", encoding="utf-8") as file:
                found[f"ringfence.{name}"] = file.read()
    return found
