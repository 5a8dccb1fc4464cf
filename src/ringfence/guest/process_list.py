"""Which processes are the sandbox's, and which job's, on Linux. Runs in the guest.

A guest that is pid 1 has a /proc of its own. Any other is a subreaper, so the sandbox's processes
are its descendants.

Each job carries its tag in RLIMIT_LOCKS, a limit that the kernel no longer uses. Children inherit
it through setsid, double forks and exec, and seccomp refuses to change it.
"""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Callable, Iterator

from ringfence.guest.signals import signal
from ringfence.linux import proc

tag_limit = 10
"""RLIMIT_LOCKS, unless this guest may itself be a job, for which that one is taken."""

tracer: Callable[[os.waitid_result], bool] | None = None
"""Set once the guest traces a process. It takes the events that are not a child's end."""
_MOST_EVENTS = 64


def mark(tag: int) -> None:
    """Called in a job's first process."""
    resource.setrlimit(tag_limit, (tag, tag))


def adopt(pid: int, tag: int) -> None:
    """Called in the guest, which needs no note of a job that marks itself."""


def tag_of(pid: int) -> int:
    try:
        return resource.prlimit(pid, tag_limit)[1]
    except OSError:
        return -1


def is_empty() -> bool:
    """Whether the guest is the only process. Orphans come to it, so its children tell."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False


def last_pid() -> int:
    """The pid that was handed out last."""
    fd = os.open("/proc/loadavg", os.O_RDONLY)
    try:
        return int(os.read(fd, 256).split()[-1])
    finally:
        os.close(fd)


def reap(
    flags: int, tag_of: Callable[[int], int] = tag_of
) -> tuple[int, int, int, float, int] | None:
    """The pid, tag, wait status, CPU seconds and peak bytes of a child that has ended."""
    if not (found := _ended_child(flags)):
        return None
    tag = tag_of(found.si_pid)
    pid, status, used = os.wait4(found.si_pid, 0)
    return pid, tag, status, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024


def _ended_child(flags: int) -> os.waitid_result | None:
    taken = 0
    while (found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | flags)) and tracer:
        if not tracer(found):
            break
        if (taken := taken + 1) >= _MOST_EVENTS and flags & os.WNOHANG:
            os.kill(os.getpid(), signal.SIGCHLD)  # The guest's other work goes first.
            return None
    return found


def reap_threads(pid: int) -> None:
    """A traced thread that has ended counts as running until its tracer has waited for it."""
    for thread in proc.threads(pid) if tracer else ():
        if thread != pid:
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG)


def members() -> Iterator[int]:
    """Every process but the guest."""
    if (own := os.getpid()) != 1:
        return descendants(own)
    return (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")


def descendants(root: int) -> Iterator[int]:
    """Parents first. A process's children are listed only after it has been yielded."""
    pending = proc.children(root)
    while pending:
        yield (pid := pending.pop())
        pending += proc.children(pid)


def status(pid: int) -> proc.Stat | None:
    return proc.stat(pid)
