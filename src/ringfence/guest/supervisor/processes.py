"""Stands in for a pid namespace: lets calls reach only the sandbox's processes, and limits
forks.
"""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import time

from ringfence.guest import process_list
from ringfence.guest.supervisor.call import Call, RetryLater, signed
from ringfence.guest.supervisor.kernel_files import is_member
from ringfence.linux import proc
from ringfence.linux.notify import CONTINUE

_FORK_TIME = 0.2  # after which a fork that was allowed is taken to be over
_SA_RESTART = 0x10000000


class ProcessLimit:
    """Limits processes where no cgroup does. RLIMIT_NPROC would count all of the user's."""

    def __init__(self, limit: int | None, refusals_fd: int, forks: set[int]) -> None:
        """Refusals are counted in the file `refusals_fd`. `forks` are the calls' numbers."""
        self._limit, self._refusals_fd = limit, refusals_fd
        self._forks = {b"running", *(b"%d" % number for number in forks)}
        self._most = self._refused = 0
        self._under_way: dict[int, float] = {}

    def add_job(self) -> None:
        self._most += 1

    def fork(self, call: Call) -> int:
        if self._limit is None:
            return CONTINUE
        self._under_way.pop(call.thread, None)
        if self._most >= self._limit:
            self._under_way = dict(filter(self._may_be_forking, self._under_way.items()))
            tasks = sum(len(proc.threads(pid)) for pid in process_list.members())
            self._most = tasks + len(self._under_way)
            if tasks >= self._limit:
                self._refused += 1
                os.pwrite(self._refusals_fd, struct.pack("Q", self._refused), 0)
                return -errno.EAGAIN
            if self._most >= self._limit:
                raise RetryLater
        self._most += 1
        self._under_way[call.thread] = time.monotonic()
        return CONTINUE

    def _may_be_forking(self, grant: tuple[int, float]) -> bool:
        thread, when = grant
        if time.monotonic() - when > _FORK_TIME:
            return False
        return proc.read(f"{thread}/syscall").partition(b" ")[0].strip() in self._forks


def on_process(call: Call, pid: int) -> int:
    """Allow a call on a process of the sandbox. The id is in a register, so it can't change."""
    pid = signed(pid)
    return CONTINUE if pid == call.thread or is_member(pid) else -errno.ESRCH


def on_process_or_group(call: Call, pid: int) -> int:
    """The same, for a call that takes a process group too. No group reaches outside a session."""
    pid = signed(pid)
    if pid >= 0:
        return on_process(call, pid) if pid else CONTINUE
    for member in process_list.members():
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(member) == -pid:
                return CONTINUE
    return -errno.ESRCH


def kill(call: Call, pid: int, number: int) -> int:
    if signed(pid) != -1:
        return on_process_or_group(call, pid)
    own = int(call.status(b"Tgid")[0])
    others = [member for member in process_list.members() if member != own]
    for member in others:
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, signed(number))
    return 0 if others else -errno.ESRCH


def restart_after_children(call: Call, action: int) -> int:
    """Add SA_RESTART to a handler of SIGCHLD.

    A signal interrupts a call that waits for the supervisor, and a shell doesn't expect a child's
    end to make `fork` or `open` fail.
    """
    with contextlib.suppress(OSError):
        handler, flags = struct.unpack("QQ", call.read(action, 16))
        if handler > 1 and not flags & _SA_RESTART:
            call.write(action + 8, struct.pack("Q", flags | _SA_RESTART))
    return CONTINUE
