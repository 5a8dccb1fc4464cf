"""For `explain`: sees, through seccomp, the calls of a sandbox's programs that the wall refuses.

It decides nothing. A call on a path goes on to the kernel as it is, and any other call that comes
here is one that the filter refuses.
"""

from __future__ import annotations

import _socket
import contextlib
import errno
import fcntl
import os
import select
import struct
from collections.abc import Iterator

from ringfence.linux import calls, privilege

MAX_NOTES = 4096  # different ones, for each run
_RECEIVE, _ANSWER = 0xC0502100, 0xC0182101
_NOTICE = struct.Struct("QIIiIQ6Q")
_CONTINUE = 1
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_kept: list[object] = []


class Observer:
    def __init__(self, path_calls: dict[int, tuple[str, int, int]]) -> None:
        """Each call's kind, and the places of its folder descriptor (or -1) and its path."""
        self._path_calls = path_calls
        self._inbox, outbox = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self.outbox = outbox.detach()
        self._poll = select.epoll()
        self._poll.register(self._inbox.fileno(), select.EPOLLIN)
        self._seen: set[bytes] = set()

    def fileno(self) -> int:
        return self._poll.fileno()

    def forget(self) -> None:
        self._seen.clear()

    def enrol(self, program: bytes, outbox: int) -> None:
        """In a worker: install the filter, and send the guest its listener."""
        self._inbox.detach()  # The worker has closed it, and may use its number.
        _kept.append(self._poll)
        listener = privilege.filter_calls_with_listener(program)
        sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM, 0, outbox)
        sender.sendmsg(
            [b"l"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))]
        )
        sender.close()
        os.close(listener)

    def notes(self) -> Iterator[bytes]:
        """Answer the calls that wait. Each refusal is yielded before its call goes on."""
        for fd, events in self._poll.poll(0):
            if fd == self._inbox.fileno():
                for *_, data in self._inbox.recvmsg(1, _socket.CMSG_SPACE(4))[1]:
                    self._poll.register(struct.unpack("i", data)[0], select.EPOLLIN)
            elif events & select.EPOLLIN:
                with contextlib.suppress(OSError):  # The caller was killed meanwhile.
                    yield from self._answer(fd)
            else:
                self._poll.unregister(fd)
                os.close(fd)

    def _answer(self, listener: int) -> Iterator[bytes]:
        notice = bytearray(_NOTICE.size)
        fcntl.ioctl(listener, _RECEIVE, notice)
        ticket, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
        note, verdict = b"c%d" % number, (-errno.EPERM, 0)
        if number in self._path_calls:
            note, verdict = b"", (0, _CONTINUE)
            with contextlib.suppress(OSError, OverflowError, ValueError):
                note = _judge(pid, arguments, *self._path_calls[number])
        if note and note not in self._seen and len(self._seen) < MAX_NOTES:
            self._seen.add(note)
            yield note
        fcntl.ioctl(listener, _ANSWER, struct.pack("QqiI", ticket, 0, *verdict))


def _judge(pid: int, arguments: list[int], kind: str, folder_at: int, path_at: int) -> bytes:
    path = calls.read_memory(pid, arguments[path_at], 4096).partition(b"\0")[0]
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
    return (
        b""
        if os.access(path if exists and kind == "write" else os.path.dirname(path), os.W_OK)
        else b"w" + path
    )
