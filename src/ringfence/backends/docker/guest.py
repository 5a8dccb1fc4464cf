"""The guest of a container on the caller's own machine. It finds its shim at a socket."""

from __future__ import annotations

import _socket
import os
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.backends.docker import counters
from ringfence.backends.wrapped import guest
from ringfence.guest import confine, container
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import close_from
from ringfence.guest.python import preload
from ringfence.guest.worker import Become
from ringfence.linux import listeners, passing

DOOR = "/.ringfence/door"


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    close_from(3)
    line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    line.connect(DOOR)
    _, (channel, plan_file) = passing.receive(line)
    output = os.dup(2)  # While it is open, the caller knows that the engine is there.
    preload.silence()
    try:
        plan = passing.read_plan(plan_file)
        folders = _look_around(plan)
        handles, workspace, io = guest.settle_in(plan, line, listeners.open_unrouted)
        container.unpack(plan["contents"], plan["cwd"])
        handles += [(f"cgroup:{name}", fd) for name, fd in folders.items()]
        confine.close_all_but([channel, output, workspace, io, *(fd for _, fd in handles)])
        setup = container.setup(plan, workspace, io)
        confine.announce(channel, handles)
        Agent(setup, channel, plan["expected"]).serve()
    except Become as worker:
        return worker.job
    except BaseException as error:
        confine.refuse(channel, error)


def _look_around(plan: dict[str, Any]) -> dict[str, int]:
    """Check the engine's own part of the wall. Returns the folders of the container's cgroup."""
    if plan["host_network"] not in (None, os.stat("/proc/self/ns/net").st_ino):
        raise OSError(0, "host_network: the engine is in another network namespace than you are")
    folders = counters.open_folders(plan["controllers"])
    counters.check(folders, plan["cgroup_limits"])
    container.check_labels(plan["engine_labels"])
    if ids := plan["nested_user"]:
        guest.count_apart(os.open("/proc/self", os.O_PATH), ids)
    return folders
