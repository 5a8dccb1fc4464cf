"""A guest that is started in another program's namespaces, with the shim as standard input."""

from __future__ import annotations

import _socket
import os
import struct
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.backends.wrapped import inspection
from ringfence.guest import confine
from ringfence.guest.descriptors import close_from, open_own_io
from ringfence.guest.python import preload, script
from ringfence.guest.signals import signal
from ringfence.guest.worker import Become
from ringfence.linux import calls, landlock, listeners, passing, privilege

OWN_PID = 0x7FFF5246
"""Stands for the guest's pid in the plan's `shield`, a seccomp program for its jobs."""


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    close_from(3)
    line = _socket.socket(fileno=os.dup(0))
    preload.silence()
    _, (channel, plan_file, *cgroups) = passing.receive(line)
    try:
        plan = passing.read_plan(plan_file)
        handles, workspace, io = settle_in(plan, line, listeners.open_unprivileged)
        script.rehearse()
        script.freeze()
        confine.serve(plan, channel, handles, workspace, io, cgroups, os.fork, plan["expected"])
    except Become as worker:
        return worker.job
    except BaseException as error:
        confine.refuse(channel, error)


def settle_in(
    plan: dict[str, Any], line: _socket.socket, listen: Callable[[list[int], list[int]], list[int]]
) -> tuple[list[tuple[str, int]], int, int]:
    """The wall, in order. Returns the host's handles, and the guest's `workspace` and `io`.

    `listen` opens the network's sockets, if the shim couldn't.
    """
    inspection.check_namespaces(plan["outside"])
    first, proc = calls.pidfd_open(1), os.open("/proc/self", os.O_PATH)
    given = _have_finished(line, first, proc)
    inspection.check_wall(plan, proc)
    workspace = dict(given).get("workspace") or os.open(plan["cwd"], os.O_PATH)
    sockets = [fd for name, fd in given if name == "network"]
    if plan["network"] != "host" and not sockets:
        sockets = listen(*plan["ports"])
    handles = [("pid", first), (f"proc:{os.getpid()}", os.open("/proc", os.O_RDONLY))]
    handles += [("network", fd) for fd in sockets]
    handles += [("tmpfs", os.open(path, os.O_RDONLY)) for path in plan["tmpfs"]]
    if plan["tools"]:
        os.chdir(os.path.dirname(plan["tools"]))  # An address holds only about a hundred bytes.
        handles.append(("tools", listeners.open_local(os.path.basename(plan["tools"]))))
    os.chdir("/")
    io = open_own_io()
    if plan["makes_user_namespace"]:
        count_apart(proc, (os.getuid(), os.getgid()))
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    if plan["landlock"]:
        rules = [rule for rule in plan["rules"] if os.path.exists(rule[0])]
        landlock.restrict(plan["landlock"], rules)
    _take_charge(plan)
    if problem := preload.import_modules(plan["preload"]):
        raise ImportError(f"preload: can't import {problem}")
    for name in os.environ.keys() - plan["boot_env"].keys():
        del os.environ[name]
    return handles, workspace, io


def _have_finished(line: _socket.socket, first: int, proc: int) -> list[tuple[str, int]]:
    """Let the shim do its part, and return what it hands in."""
    spaces = [os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=proc) for kind in ("mnt", "net")]
    passing.send(line, "", [first, *spaces])
    names, fds = passing.receive(line)
    line.close()
    return list(zip(names.split(), fds))  # noqa: B905


def count_apart(proc: int, ids: tuple[int, int]) -> None:
    """Have RLIMIT_NPROC count this sandbox's processes, and not all of the user's."""
    try:
        privilege.enter_user_namespace(ids, proc)
    except OSError as error:
        problem = f"processes: with no cgroup they need a user namespace ({error.strerror})"
        raise OSError(error.errno, problem) from None
    privilege.empty_bounding_set()
    privilege.drop_capabilities()


def _take_charge(plan: dict[str, Any]) -> None:
    """Adopt the orphans, and be deaf to the programs' signals, as pid 1 is by nature."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if (pid := os.getpid()) == 1:
        return
    calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
    if os.getpgrp() != pid:
        os.setsid()
    shield = plan["shield"]
    for sign in (1, -1):
        shield = shield.replace(struct.pack("i", sign * OWN_PID), struct.pack("i", sign * pid))
    # The user's own profile goes last, since it may forbid installing another.
    plan["seccomp"] = (plan["seccomp"][0], shield, *plan["seccomp"][1:])
