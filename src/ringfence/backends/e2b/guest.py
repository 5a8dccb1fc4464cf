"""The guest in a sandbox of E2B's, which the service isolates. Its parent stays as the shim."""

from __future__ import annotations

import _socket
import errno
import os
import shlex
import sys
from functools import partial
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.backends.e2b import shim
from ringfence.guest import confine, process_list, remote
from ringfence.guest.worker import Setup
from ringfence.linux import calls, listeners, proc

if TYPE_CHECKING:
    from ringfence.plan.spec import E2BSpec

# RLIMIT_RTTIME, which binds only real-time tasks. `ringfence serve` has taken the usual one.
TAG_LIMIT = 15


def main(plan: E2BSpec) -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    others = _tasks_of_this_user() - 1
    frames, replies = os.pipe()
    ours, theirs = (end.detach() for end in _socket.socketpair())
    if guest := os.fork():
        calls.prctl(calls.PR_SET_DUMPABLE, 0)
        plan["contents"] = None
        for fd in (replies, ours):
            os.close(fd)
        shim.keep(guest, frames, theirs, plan["memory"])
    os.dup2(replies, 1)
    for fd in (frames, replies, theirs):
        os.close(fd)
    if plan["processes"]:
        plan["limits"]["NPROC"] = plan["processes"] + others + shim.TASKS + 1
    return remote.serve(plan, partial(_set_up, plan, ours))


def _set_up(plan: E2BSpec, line: int) -> Setup:
    machine, own = os.uname().machine, os.getpid()
    _require(0 not in os.getresuid(), "non_root: the template's user is root; give it another")
    _require(machine in plan["filters"], f"image: it runs on x86-64 and aarch64, not {machine}")
    has_children = os.path.exists(f"/proc/{own}/task/{own}/children")
    _require(has_children, "its kernel doesn't list children, so no run could be ended")
    confine.e2b()
    calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
    process_list.tag_limit = TAG_LIMIT
    # Through a link from elsewhere, a virtual environment's Python would forget that it is one.
    plan["texts"][plan["interpreter"]] = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
    plan["env"] = _variables(plan["env"], plan["fixed"])
    os.makedirs(plan["cwd"])
    sockets = listeners.open_unprivileged(*plan["ports"])
    setup = remote.prepare(plan, sockets, [plan["filters"][machine]])
    shim.ask(line, b"")
    return setup._replace(reporter=partial(shim.ask, line))


def _variables(defaults: dict[str, str], fixed: dict[str, str]) -> dict[str, str]:
    """The variables of E2B's template win over `defaults`, but not over those that are `fixed`."""
    env = {**defaults, **os.environ}
    for name in ("PWD", "OLDPWD", "SHLVL", "_"):  # the login shell's
        env.pop(name, None)
    for name, value in fixed.items():
        is_added = name in ("PATH", "PYTHONPATH") and name in env
        env[name] = f"{env[name]}:{value}" if is_added else value
    return env


def _tasks_of_this_user() -> int:
    """RLIMIT_NPROC counts them all."""
    user = b"%d" % os.getuid()
    own = (pid for pid in proc.pids() if proc.field(proc.read(f"{pid}/status"), b"Uid") == user)
    return sum(len(proc.threads(pid)) for pid in own)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise OSError(errno.EPERM, problem)
