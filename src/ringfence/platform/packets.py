"""A socket pair that keeps message boundaries, between the caller and the proxy process.

It is SEQPACKET on Linux, and elsewhere a stream with a length before each message.
"""

from __future__ import annotations

import contextlib
import marshal
import socket
import struct
import sys
from typing import Any

from ringfence.platform import NO_SIGNAL

_LENGTH = struct.Struct("=I")
_BUFFER = 1 << 18  # macOS starts with 8 KiB.


class _Framed(socket.socket):
    """A non-blocking stream on which each `recv` returns what one `send` was given."""

    # macOS may garbage-collect a socket that is in flight and open in no process, so the peer's end
    # stays open here until the first `recv`.
    other_end: socket.socket | None = None

    def close(self) -> None:
        self._let_go()
        super().close()

    def _let_go(self) -> None:
        if self.other_end:
            self.other_end.close()

    def send(self, data: Any, flags: int = 0, /) -> int:
        framed = _LENGTH.pack(len(data)) + data
        if super().send(framed, flags | NO_SIGNAL) < len(framed):
            # The peer's buffer is full. After a partial message, the stream can't be parsed.
            self.shutdown(socket.SHUT_RDWR)
            raise BrokenPipeError("half a message was sent")
        return len(data)

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        """A message that is cut short counts as the end."""
        self._let_go()
        head = self._exactly(super().recv(_LENGTH.size), _LENGTH.size)
        return head and self._exactly(b"", _LENGTH.unpack(head)[0])

    def _exactly(self, data: bytes, size: int) -> bytes:
        if len(data) < size:
            self.settimeout(1)  # The rest is in the same `send`, so it is on its way.
            try:
                while len(data) < size and (more := super().recv(size - len(data))):
                    data += more
            finally:
                self.setblocking(False)
        return data if len(data) == size else b""


def pair() -> tuple[socket.socket, socket.socket]:
    """The caller's non-blocking end, and the end for the proxy, which calls `adopt` on it."""
    kind = socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_STREAM
    ours, theirs = socket.socketpair(socket.AF_UNIX, kind)
    end = _wrap(ours.detach())
    if isinstance(end, _Framed):
        end.other_end = theirs.dup()
    return end, theirs


def adopt(fd: int) -> socket.socket:
    end = _wrap(fd)
    if isinstance(end, _Framed):
        with contextlib.suppress(OSError):
            end.send(marshal.dumps(("adopted",)))
    return end


def _wrap(fd: int) -> socket.socket:
    end = (socket.socket if sys.platform == "linux" else _Framed)(fileno=fd)
    if sys.platform != "linux":
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, option, _BUFFER)
    end.setblocking(False)
    return end
