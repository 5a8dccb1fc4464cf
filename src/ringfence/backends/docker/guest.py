"""The guest of a container on the caller's own machine. It reaches its shim at a mounted socket."""

from __future__ import annotations

import _socket
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from ringfence.backends.docker import counters
from ringfence.guest import confine, container, startup
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import close_all_but, close_from
from ringfence.guest.python import preload, script
from ringfence.guest.worker import Become
from ringfence.linux import listeners, passing

if TYPE_CHECKING:
    from ringfence.plan.spec import DockerSpec

CONTROL_SOCKET = "/.ringfence/shim"
"""Where the shim's control socket is mounted."""


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    close_from(3)
    shim = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    shim.connect(CONTROL_SOCKET)
    _, (channel, plan_file) = passing.receive(shim)
    output = os.dup(2)  # While it is open, the caller knows that the engine is there.
    preload.silence()
    try:
        _serve(passing.read_plan(plan_file), shim, channel, output)
    except Become as worker:
        return worker.job
    except BaseException as error:
        startup.refuse(channel, error)


def _serve(plan: DockerSpec, shim: _socket.socket, channel: int, output: int) -> NoReturn:
    cgroup_folders = _check_engine(plan)
    if ids := plan["nested_user"]:
        confine.nested_user_namespace(os.open("/proc/self", os.O_PATH), ids)
    confined = confine.wrapped(plan, shim, listeners.open_unrouted)
    startup.import_preloads(plan["preload"])
    startup.keep_only_variables(plan["boot_env"])
    container.unpack(plan["contents"], plan["cwd"])
    handles = confined.handles + [(f"cgroup:{name}", fd) for name, fd in cgroup_folders.items()]
    close_all_but([channel, output, confined.workspace, confined.io, *(fd for _, fd in handles)])
    script.rehearse()
    script.freeze()
    setup = startup.setup(plan, confined, [], os.fork)
    setup = setup._replace(restrict=partial(container.restrict_job, setup.restrict))
    startup.announce(channel, handles)
    Agent(setup, channel, plan["expected"]).serve()


def _check_engine(plan: DockerSpec) -> dict[str, int]:
    """Check the network, limits and labels that the engine set. Returns the cgroup's folders."""
    if plan["host_network"] not in (None, os.stat("/proc/self/ns/net").st_ino):
        raise OSError(0, "host_network: the engine is in another network namespace than you are")
    folders = counters.open_folders(plan["controllers"])
    counters.check(folders, plan["cgroup_limits"])
    container.check_labels(plan["engine_labels"])
    return folders
