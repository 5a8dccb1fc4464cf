"""Passes file descriptors over Unix sockets. Nothing else builds or parses SCM_RIGHTS.

`send_fds` and `receive_fds` also work on macOS, and the module imports on Windows. The rest is the
small protocol between a caller, its shim and its guest: a short text with some descriptors.

It uses `_socket`, since `socket` is slow to import and would enlarge every fork of a guest.
"""

from __future__ import annotations

import _socket
import marshal
import os
import struct
from collections.abc import Iterable, Sequence
from typing import Any

_NO_SIGNAL: int = getattr(_socket, "MSG_NOSIGNAL", 0)
_CLOSE_ON_EXEC: int = getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
_MAX_DESCRIPTORS = 253  # the kernel's SCM_MAX_FD
_MAX_TEXT = 4096


def rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    """The ancillary data with which `sendmsg` passes `fds`."""
    if not fds:
        return []
    return [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]


def descriptors(ancillary: Iterable[tuple[int, int, bytes]]) -> list[int]:
    """The descriptors in the ancillary data that `recvmsg` returned."""
    return [
        fd
        for level, kind, data in ancillary
        if (level, kind) == (_socket.SOL_SOCKET, _socket.SCM_RIGHTS)
        for (fd,) in struct.iter_unpack("i", data[: len(data) - len(data) % 4])
    ]


def send_fds(line: _socket.socket | int, data: bytes, fds: Sequence[int], flags: int = 0) -> int:
    """Send `data` with copies of `fds`, never raising SIGPIPE. Returns the bytes sent."""
    if not isinstance(line, int):
        return line.sendmsg([data], rights(fds), flags | _NO_SIGNAL)
    # With the family and type given, Python makes no system call to learn them.
    borrowed = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, line)
    try:
        return send_fds(borrowed, data, fds, flags)
    finally:
        borrowed.detach()


def receive_fds(
    line: _socket.socket, size: int, most: int, flags: int = 0
) -> tuple[bytes, list[int], bool]:
    """Up to `size` bytes, up to `most` descriptors, and whether the kernel dropped any of those.

    The descriptors are close-on-exec, and the caller must close them.
    """
    data, ancillary, outcome, _ = line.recvmsg(
        size, _socket.CMSG_LEN(4 * most), flags | _CLOSE_ON_EXEC
    )
    fds = descriptors(ancillary)
    if not _CLOSE_ON_EXEC:
        for fd in fds:
            os.set_inheritable(fd, False)
    return data, fds, bool(outcome & _socket.MSG_CTRUNC)


def pair() -> tuple[_socket.socket, _socket.socket]:
    """The two ends of a line for `send` and `receive`."""
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def send(line: _socket.socket, text: str, fds: Sequence[int] = ()) -> None:
    # The dot keeps an empty text from reading as the end of the line.
    send_fds(line, b"." + os.fsencode(text), fds)


def receive(line: _socket.socket) -> tuple[str, list[int]]:
    """One message of `send`. Raises `EOFError` if the other side has gone."""
    try:
        text, fds, _ = receive_fds(line, _MAX_TEXT, _MAX_DESCRIPTORS)
    except ConnectionResetError:
        text = b""
    if not text:
        raise EOFError
    return os.fsdecode(text[1:]), fds


def read_plan(fd: int) -> Any:
    """The plan that the caller marshalled into the file `fd`. Its type is in `plan.spec`."""
    return marshal.loads(os.pread(fd, os.fstat(fd).st_size, 0))
