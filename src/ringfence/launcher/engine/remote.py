"""The guest of a container on another machine. All that it says goes by standard output."""

from __future__ import annotations

import errno
import os
import resource
from functools import partial
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.guest import wire
from ringfence.guest.agent import Agent
from ringfence.guest.ferry import Ferry
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all
from ringfence.guest.worker import Become, Setup
from ringfence.launcher import confine, template
from ringfence.launcher.engine import counters, serving
from ringfence.launcher.wrapped import inspection
from ringfence.linux import calls, listeners
from ringfence.linux.cgroup import Cgroup


class _TwoPipes(Agent):
    def __init__(self, setup: Setup, orders: int, replies: int, expected: str) -> None:
        self._replies = replies
        super().__init__(setup, orders, expected)

    def _send(self, kind: int, number: int, payload: bytes = b"") -> None:
        write_all(self._replies, wire.frame(kind, number, payload))


def main(plan: dict[str, Any]) -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    orders, replies, _ = map(os.dup, (0, 1, 2))
    template.silence()
    try:
        setup = _settle_in(plan)
        write_all(replies, wire.frame(wire.READY))
        _TwoPipes(setup, orders, replies, plan["expected"]).serve()
    except Become as worker:
        return worker.job
    except BaseException as error:
        confine.refuse(replies, error)


def _settle_in(plan: dict[str, Any]) -> Setup:
    if os.getpid() != 1:
        raise OSError(errno.EPERM, "the engine put a process of its own in the container")
    inspection.check_wall(plan, os.open("/proc/self", os.O_PATH))
    folders = counters.open_folders(plan["controllers"])
    counters.check(folders, plan["cgroup_limits"])
    serving.check_labels(plan["engine_labels"])
    os.makedirs(plan["scripts"])
    _furnish(plan["texts"], plan["links"])
    serving.unpack(plan["contents"], plan["cwd"])
    sockets = listeners.open_unrouted(*plan["ports"])
    ferry = Ferry(sockets, listeners.open_local(plan["tools"]) if plan["tools"] else None)
    io = os.open("/proc/self/io" if os.path.exists("/proc/self/io") else os.devnull, os.O_RDONLY)
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if problem := template.import_modules(plan["preload"]):
        raise ImportError(f"preload: can't import {problem}")
    for name in os.environ.keys() - plan["env"].keys():
        del os.environ[name]
    plan["rlimits"] = [(getattr(resource, f"RLIMIT_{k}"), v) for k, v in plan["limits"].items()]
    setup = serving.setup(plan, os.open(plan["cwd"], os.O_PATH), io)
    reporter = partial(_report, counters.read(folders), plan["tmpfs"])
    return setup._replace(ferry=ferry, reporter=reporter)


def _furnish(texts: dict[str, str], links: dict[str, str]) -> None:
    for path in (*texts, *links):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    for path, text in texts.items():
        with open(path, "w") as file:
            file.write(text)
        os.chmod(path, 0o755 if text.startswith("#!") else 0o644)
    for path, target in links.items():
        os.symlink(target, path)


def _report(group: Cgroup, tmpfs: list[str], request: bytes) -> bytes:
    spaces = [os.statvfs(path) for path in tmpfs]
    used = sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in spaces)
    is_full = any(space.f_bfree <= space.f_blocks // 100 for space in spaces)
    cache, shared = group.memory_detail()
    memory = max(0, group.memory() - cache - min(shared, used))
    counts = group.oom_kills(), group.tasks(), group.refusals()
    return counters.REPORT.pack(int(group.cpu_time() * 1e6), memory, *counts, used, is_full)
