"""One system call that waits for the supervisor's answer, and access to the calling thread.

A handler returns the call's result, a negated errno, `notify.CONTINUE` or `ANSWERED`.
"""

from __future__ import annotations

import errno
import os

from ringfence.guest.supervisor.paths import CWD
from ringfence.linux import memory, notify, proc

ANSWERED = notify.CONTINUE - 1


class RetryLater(Exception):
    """The call would block the supervisor, which tries it again in a moment."""


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def signed(argument: int) -> int:
    """An `int` argument, of which the kernel reads only the low half."""
    return (argument & 0xFFFFFFFF ^ 1 << 31) - (1 << 31)


class Call:
    __slots__ = (
        "_opened",
        "arguments",
        "listener",
        "missed",
        "note",
        "number",
        "progress",
        "thread",
        "ticket",
    )

    def __init__(self, listener: int, notice: tuple[int, ...]) -> None:
        self.listener = listener
        self.ticket, self.thread, self.number = notice[:3]
        self.arguments = notice[3:]
        self.note = b""
        """What was refused, for the host's report: a letter and a path.

        The letters are r and w (a read or write that the policy doesn't grant), h and H (of a
        hidden path), p (a protected path), f and F (a path that must stay in place; F in an
        overlay), and c (a call's number follows).
        """
        self.missed: tuple[bytes, int, bytes] | None = None
        """For `explain`: the note's kind, and a folder and path that led to nothing."""
        self.progress = 0
        """The bytes sent so far, which are the call's result if a signal interrupts it."""
        self._opened: list[int] = []

    def hold(self, fd: int) -> int:
        """Have `fd` closed when the call has been dealt with."""
        self._opened.append(fd)
        return fd

    def release(self) -> None:
        while self._opened:
            os.close(self._opened.pop())

    def confirm(self) -> None:
        """Raise unless the caller still waits. Otherwise its id may be another thread's."""
        notify.require_waiting(self.listener, self.ticket)

    def read(self, address: int, size: int) -> bytes:
        return memory.read(self.thread, address, size)

    def text(self, address: int) -> bytes:
        return memory.text(self.thread, address)

    def write(self, address: int, data: bytes) -> None:
        self.confirm()
        memory.write(self.thread, address, data)

    def link(self, fd: int) -> bytes:
        """The path in /proc of one of the caller's descriptors, or with `CWD` of its folder."""
        if (fd := signed(fd)) == CWD:
            return b"/proc/%d/cwd" % self.thread
        return b"/proc/%d/fd/%d" % (self.thread, fd)

    def status(self, *keys: bytes) -> list[bytes]:
        text = proc.read(f"{self.thread}/status")
        if not text:
            raise failure(errno.ESRCH)
        return [proc.field(text, key) for key in keys]

    def take_umask(self) -> None:
        """Create files as the caller would, until the call has been dealt with."""
        os.umask(int(self.status(b"Umask")[0], 8))

    def is_interrupted(self) -> bool:
        """Whether a signal is pending for the caller, whose wait the kernel won't end for it."""
        *masks, threads = self.status(b"SigPnd", b"ShdPnd", b"SigBlk", b"Threads")
        own, shared, blocked = (int(mask, 16) for mask in masks)
        return bool((own | shared * (threads == b"1")) & ~blocked)

    def give(self, fd: int, flags: int) -> int:
        """Answer with a copy of `fd`."""
        notify.answer_with(self.listener, self.ticket, fd, flags)
        return ANSWERED
