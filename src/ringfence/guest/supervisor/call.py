"""One system call that waits for an answer, and the means to look at the thread that made it."""

from __future__ import annotations

import errno
import os

from ringfence.guest import process_list
from ringfence.linux import memory, notify

ANSWERED = notify.CONTINUE - 1


class Later(Exception):
    """The call would block the supervisor, so it is to be tried again in a moment."""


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
        """For `explain`: what it was refused."""
        self.missed: tuple[bytes, int, bytes] | None = None
        """For `explain`: the note's kind, and a folder and path that led to nothing."""
        self.progress = 0
        """The bytes sent so far, which are its result if a signal interrupts it."""
        self._opened: list[int] = []

    def hold(self, fd: int) -> int:
        """Have `fd` closed when the call has been dealt with."""
        self._opened.append(fd)
        return fd

    def release(self) -> None:
        while self._opened:
            os.close(self._opened.pop())

    def confirm(self) -> None:
        """Make sure that what was learnt by the thread's id was learnt of this thread."""
        notify.require_waiting(self.listener, self.ticket)

    def read(self, address: int, size: int) -> bytes:
        return memory.read(self.thread, address, size)

    def text(self, address: int) -> bytes:
        return memory.text(self.thread, address)

    def write(self, address: int, data: bytes) -> None:
        self.confirm()
        memory.write(self.thread, address, data)

    def link(self, fd: int) -> bytes:
        """The path in /proc of one of its descriptors, or with AT_FDCWD of its folder."""
        if (fd := signed(fd)) == -100:
            return b"/proc/%d/cwd" % self.thread
        return b"/proc/%d/fd/%d" % (self.thread, fd)

    def status(self, *keys: bytes) -> list[bytes]:
        text = process_list.read(f"/proc/{self.thread}/status")
        if not text:
            raise failure(errno.ESRCH)
        return [text.partition(b"\n%s:" % key)[2].split(None, 1)[0] for key in keys]

    def take_umask(self) -> None:
        """Create files as the caller would, until the call has been dealt with."""
        os.umask(int(self.status(b"Umask")[0], 8))

    def is_interrupted(self) -> bool:
        """Whether a signal waits for this very thread, which the kernel won't wake for it."""
        *masks, threads = self.status(b"SigPnd", b"ShdPnd", b"SigBlk", b"Threads")
        own, shared, blocked = (int(mask, 16) for mask in masks)
        return bool((own | shared * (threads == b"1")) & ~blocked)

    def give(self, fd: int, flags: int) -> int:
        """Answer with a copy of `fd`."""
        notify.answer_with(self.listener, self.ticket, fd, flags)
        return ANSWERED
