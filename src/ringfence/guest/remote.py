"""A guest on another machine. Its channel is its standard input and standard output."""

from __future__ import annotations

import os
import resource
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from ringfence.guest import confine, confine_steps, container, startup, wire
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import open_own_io
from ringfence.guest.python import preload, script
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all
from ringfence.guest.tunnel import GuestTunnel
from ringfence.guest.worker import Become, Setup
from ringfence.linux import calls

if TYPE_CHECKING:
    from ringfence.plan.spec import RemoteSpec


class _TwoPipes(Agent):
    def __init__(self, setup: Setup, requests: int, replies: int, expected: str) -> None:
        self._replies = replies
        super().__init__(setup, requests, expected)

    def _send(self, kind: int, number: int, payload: bytes = b"") -> None:
        write_all(self._replies, wire.frame(kind, number, payload))


def serve(plan: RemoteSpec, set_up: Callable[[], Setup]) -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    requests, replies, _ = map(os.dup, (0, 1, 2))
    preload.silence()
    try:
        setup = set_up()
        write_all(replies, wire.frame(wire.READY))
        _TwoPipes(setup, requests, replies, plan["expected"]).serve()
    except Become as worker:
        return worker.job
    except BaseException as error:
        startup.refuse(replies, error)


def prepare(plan: RemoteSpec, sockets: list[int], seccomp: Sequence[bytes]) -> Setup:
    """Write the sandbox's files and get ready for jobs. `linux.listeners` opened `sockets`."""
    os.makedirs(plan["scripts"])
    _write_files(plan["texts"], plan["links"])
    container.unpack(plan.pop("contents"), plan["cwd"])
    tunnel = GuestTunnel(
        [*(("network", fd) for fd in sockets), *confine_steps.open_tool_socket(plan)]
    )
    io = open_own_io()
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    startup.import_preloads(plan["preload"])
    startup.keep_only_variables(plan["env"])
    workspace = os.open(plan["cwd"], os.O_PATH)
    script.rehearse()
    script.freeze()
    return Setup(
        env=plan["env"],
        cwd=plan["cwd"],
        scripts=plan["scripts"],
        workspace=workspace,
        io=io,
        cgroups=[],
        rlimits=[(getattr(resource, f"RLIMIT_{k}"), v) for k, v in plan["limits"].items()],
        restrict=partial(container.restrict_job, partial(confine.filtered_job, seccomp)),
        observer=None,
        allow_only=None,
        fork=os.fork,
        tunnel=tunnel,
    )


def _write_files(texts: dict[str, str], links: dict[str, str]) -> None:
    for path in (*texts, *links):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    for path, text in texts.items():
        with open(path, "w") as file:
            file.write(text)
        os.chmod(path, 0o755 if text.startswith("#!") else 0o644)
    for path, target in links.items():
        os.symlink(target, path)
