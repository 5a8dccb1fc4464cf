"""For `explain`: notes which system calls of a sandbox's programs are refused. Runs in the guest.

It sees them as seccomp notifications, and decides nothing. A call on a path goes on to the kernel
as it is, and any other call that comes here is one that the filter refuses.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
from collections.abc import Sequence

from ringfence.linux import memory, notify

MAX_NOTES = 4096  # different ones, for each run
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Notes:
    """Keeps each refusal from being reported more than once in a run."""

    def __init__(self) -> None:
        self._seen: set[bytes] = set()

    def forget(self) -> None:
        self._seen.clear()

    def new(self, note: bytes) -> bytes:
        """`note`, unless it has been told in this run, or enough have."""
        if note in self._seen or len(self._seen) >= MAX_NOTES:
            return b""
        self._seen.add(note)
        return note


class DenialObserver:
    def __init__(self, path_calls: dict[int, tuple[str, int, int]]) -> None:
        """`path_calls` is described at `plan.spec.PathCalls`."""
        self._path_calls = path_calls
        self._inbox, self.outbox = notify.mailbox()
        self.watched = {self._inbox}
        self._notes = Notes()

    def attach(self, poll: select.poll) -> None:
        self._poll = poll
        poll.register(self._inbox, select.POLLIN)

    def forget(self) -> None:
        self._notes.forget()

    def serve(self, fd: int, events: int) -> bytes:
        if fd == self._inbox:
            for listener in notify.collect(fd)[1]:
                self.watched.add(listener)
                self._poll.register(listener, select.POLLIN)
        elif events & select.POLLIN:
            with contextlib.suppress(OSError):  # The caller was killed meanwhile.
                return self._answer(fd)
        else:
            self.watched.remove(fd)
            self._poll.unregister(fd)
            os.close(fd)
        return b""

    def _answer(self, listener: int) -> bytes:
        ticket, pid, number, *arguments = notify.receive(listener)
        note, verdict = b"c%d" % number, -errno.EPERM
        if number in self._path_calls:
            note, verdict = b"", notify.CONTINUE
            with contextlib.suppress(OSError, OverflowError, ValueError):
                note = judge(pid, arguments, *self._path_calls[number])
        notify.answer(listener, ticket, verdict)
        return self._notes.new(note)


def judge(pid: int, arguments: Sequence[int], kind: str, folder_at: int, path_at: int) -> bytes:
    """The note for a call on a path, if the mounts are going to refuse it.

    A note is a letter and the path: "r" for a read, "w" for a write, or "m" for a write that lacks
    only a folder, which the program could make.
    """
    path = memory.text(pid, arguments[path_at])
    if not path:
        return b""
    if not path.startswith(b"/"):
        folder = arguments[folder_at] & 0xFFFFFFFF if folder_at >= 0 else 1 << 31
        start = f"/proc/{pid}/cwd" if folder >> 31 else f"/proc/{pid}/fd/{folder}"
        path = os.path.join(os.readlink(start.encode()), path)
    path = os.path.realpath(path) if not path.startswith((b"/proc/", b"/dev/")) else path
    exists = os.access(path, os.F_OK)
    if kind == "open":
        kind = "write" if arguments[path_at + 1] & _WRITING else "read"
    if kind in ("read", "look"):
        return b"" if exists and (kind == "look" or os.access(path, os.R_OK)) else b"r" + path
    if kind == "make" and exists:
        return b""
    place = above = path if exists and kind == "write" else os.path.dirname(path)
    if os.access(place, os.W_OK):
        return b""
    while above and not os.path.lexists(above):
        above = above.rpartition(b"/")[0]
    return (b"m" if above != place and os.access(above, os.W_OK) else b"w") + path
