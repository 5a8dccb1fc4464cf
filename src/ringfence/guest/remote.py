"""A guest on another machine. Orders come by standard input, and all it says goes by its output."""

from __future__ import annotations

import os
import resource
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.guest import confine, container, wire
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import open_own_io
from ringfence.guest.python import preload
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all
from ringfence.guest.tunnel import Tunnel
from ringfence.guest.worker import Become, Setup
from ringfence.linux import calls, listeners


class _TwoPipes(Agent):
    def __init__(self, setup: Setup, specs: int, replies: int, expected: str) -> None:
        self._replies = replies
        super().__init__(setup, specs, expected)

    def _send(self, kind: int, number: int, payload: bytes = b"") -> None:
        write_all(self._replies, wire.frame(kind, number, payload))


def serve(plan: dict[str, Any], settle_in: Callable[[], Setup]) -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    specs, replies, _ = map(os.dup, (0, 1, 2))
    preload.silence()
    try:
        setup = settle_in()
        write_all(replies, wire.frame(wire.READY))
        _TwoPipes(setup, specs, replies, plan["expected"]).serve()
    except Become as worker:
        return worker.job
    except BaseException as error:
        confine.refuse(replies, error)


def move_in(plan: dict[str, Any], sockets: list[int]) -> Setup:
    """Lay out the files and get ready for jobs. `sockets` is what `linux.listeners` opened."""
    os.makedirs(plan["scripts"])
    _furnish(plan["texts"], plan["links"])
    container.unpack(plan.pop("contents"), plan["cwd"])
    tunnel = Tunnel(sockets, listeners.open_local(plan["tools"]) if plan["tools"] else None)
    io = open_own_io()
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if problem := preload.import_modules(plan["preload"]):
        raise ImportError(f"preload: can't import {problem}")
    for name in os.environ.keys() - plan["env"].keys():
        del os.environ[name]
    plan["rlimits"] = [(getattr(resource, f"RLIMIT_{k}"), v) for k, v in plan["limits"].items()]
    plan |= {"drop_capabilities": True, "no_new_privileges": True, "landlock": 0, "observed": 0}
    return container.setup(plan, os.open(plan["cwd"], os.O_PATH), io)._replace(tunnel=tunnel)


def _furnish(texts: dict[str, str], links: dict[str, str]) -> None:
    for path in (*texts, *links):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    for path, text in texts.items():
        with open(path, "w") as file:
            file.write(text)
        os.chmod(path, 0o755 if text.startswith("#!") else 0o644)
    for path, target in links.items():
        os.symlink(target, path)
