"""Messages with descriptors, between the caller, the shim and the guest."""

from __future__ import annotations

import _socket
import marshal
import os
import struct
from collections.abc import Sequence
from typing import Any

_MAX_DESCRIPTORS = 253
_MAX_TEXT = 4096


def pair() -> tuple[_socket.socket, _socket.socket]:
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def send(line: _socket.socket, text: str, fds: Sequence[int] = ()) -> None:
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
    line.sendmsg([b"." + os.fsencode(text)], [rights] if fds else [], _socket.MSG_NOSIGNAL)


def receive(line: _socket.socket) -> tuple[str, list[int]]:
    """Raises `EOFError` if the other side has gone."""
    space = _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
    try:
        text, extras, _, _ = line.recvmsg(_MAX_TEXT, space, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        text = b""
    if not text:
        raise EOFError
    fds = [fd for *_, data in extras for (fd,) in struct.iter_unpack("i", data)]
    return os.fsdecode(text[1:]), fds


def read_plan(fd: int) -> dict[str, Any]:
    plan: dict[str, Any] = marshal.loads(os.pread(fd, os.fstat(fd).st_size, 0))
    return plan
