"""The guest in a sandbox of E2B's. The wall is the service's; here privilege is given up."""

from __future__ import annotations

import _socket
import contextlib
import errno
import os
import shlex
import sys
from functools import partial
from typing import Any, Callable, NoReturn  # noqa: UP035

from ringfence.backends.e2b import shim
from ringfence.guest import process_list, remote
from ringfence.guest.worker import Setup
from ringfence.linux import calls, listeners, privilege

# RLIMIT_RTTIME, which binds only real-time tasks. `ringfence serve` has taken the usual one.
TAG_LIMIT = 15


def main(plan: dict[str, Any]) -> Callable[[], NoReturn]:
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
    return remote.serve(plan, partial(_settle_in, plan, ours))


def _settle_in(plan: dict[str, Any], line: int) -> Setup:
    machine, own = os.uname().machine, os.getpid()
    _require(0 not in os.getresuid(), "non_root: the template's user is root; give it another")
    _require(machine in plan["filters"], f"image: it runs on x86-64 and aarch64, not {machine}")
    has_children = os.path.exists(f"/proc/{own}/task/{own}/children")
    _require(has_children, "its kernel doesn't list children, so no run could be ended")
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)  # E2B's user may use sudo.
    privilege.drop_capabilities()
    calls.prctl(calls.PR_SET_CHILD_SUBREAPER, 1)
    process_list.tag_limit, plan["seccomp"] = TAG_LIMIT, [plan["filters"][machine]]
    # Through a link from elsewhere, a virtual environment's Python would forget that it is one.
    plan["texts"][plan["interpreter"]] = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
    plan["env"] = _variables(plan["env"], plan["fixed"])
    os.makedirs(plan["cwd"])
    setup = remote.move_in(plan, listeners.open_unprivileged(*plan["ports"]))
    shim.ask(line, b"")
    return setup._replace(reporter=partial(shim.ask, line))


def _variables(defaults: dict[str, str], fixed: dict[str, str]) -> dict[str, str]:
    """The template's win over our defaults, but not over those that are `fixed`."""
    env = {**defaults, **os.environ}
    for name in ("PWD", "OLDPWD", "SHLVL", "_"):  # the login shell's
        env.pop(name, None)
    for name, value in fixed.items():
        is_added = name in ("PATH", "PYTHONPATH") and name in env
        env[name] = f"{env[name]}:{value}" if is_added else value
    return env


def _tasks_of_this_user() -> int:
    """RLIMIT_NPROC counts them all."""
    count, user = 0, b"\nUid:\t%d\t" % os.getuid()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            count += len(process_list.threads(int(pid))) * (
                user in process_list.read(f"/proc/{pid}/status")
            )
    return count


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise OSError(errno.EPERM, problem)
