"""Socket calls on bare descriptors, for the supervisor.

Workers are forks of the guest, and each would close a Python socket object again.
"""

from __future__ import annotations

import _socket as socket
import ctypes
import os
import struct

from ringfence.linux import passing
from ringfence.linux.calls import check, libc

Address = bytes  # a struct sockaddr
_SO_BINDTODEVICE = 25


def pack(host: bytes, port: int) -> Address:
    return struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", port, host)


def unpack(address: Address) -> tuple[bytes, int]:
    port, host = struct.unpack_from("!2xH4s8x", address)
    return host, port


def make(family: int, flags: int, protocol: int = 0) -> int:
    return check(libc.socket(family, flags | socket.SOCK_CLOEXEC, protocol), "socket")


def keep_to_loopback(fd: int) -> None:
    """Only the first choice of a device needs no capability, so this one stays."""
    check(libc.setsockopt(fd, socket.SOL_SOCKET, _SO_BINDTODEVICE, b"lo", 2), "loopback")


def share_address(fd: int) -> None:
    check(libc.setsockopt(fd, socket.SOL_SOCKET, socket.SO_REUSEADDR, struct.pack("i", 1), 4), "")


def option(fd: int, name: int) -> int:
    value, size = ctypes.c_int(), ctypes.c_int(4)
    found = libc.getsockopt(fd, socket.SOL_SOCKET, name, ctypes.byref(value), ctypes.byref(size))
    check(found, "getsockopt")
    return value.value


def bind(fd: int, address: Address) -> None:
    check(libc.bind(fd, address, len(address)), "bind")


def listen(fd: int, backlog: int) -> None:
    check(libc.listen(fd, backlog), "listen")


def accept(fd: int) -> tuple[int, Address]:
    peer, size = ctypes.create_string_buffer(16), ctypes.c_int(16)
    flags = socket.SOCK_CLOEXEC | socket.SOCK_NONBLOCK
    return check(libc.accept4(fd, peer, ctypes.byref(size), flags), "accept"), peer.raw


def name(fd: int) -> Address:
    own, size = ctypes.create_string_buffer(16), ctypes.c_int(16)
    check(libc.getsockname(fd, own, ctypes.byref(size)), "getsockname")
    return own.raw


def connect(fd: int, address: Address) -> int:
    """Begin to connect, without waiting, and return the errno or 0."""
    waits = os.get_blocking(fd)
    os.set_blocking(fd, False)
    problem = ctypes.get_errno() if libc.connect(fd, address, len(address)) < 0 else 0
    os.set_blocking(fd, waits)
    return problem


def disconnect(fd: int) -> None:
    libc.connect(fd, bytes(16), 16)


def send(fd: int, data: bytes, passed: int | None = None) -> None:
    passing.send_fds(fd, data, [] if passed is None else [passed], socket.MSG_DONTWAIT)
