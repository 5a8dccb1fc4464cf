"""A secret that a TCP listener asks of each connection, so the host's other users can't make one.

A locked socket filter wants the secret in an IP option of the first packet. Where only the
privileged may attach a filter to TCP, it is a TCP-MD5 key (RFC 2385), which signs every packet and
so is slower. Seccomp keeps programs from changing such keys.
"""

from __future__ import annotations

import _socket as socket
import ctypes
import os
import struct

from ringfence.guest.supervisor import endpoints
from ringfence.linux.calls import check, libc

_MD5SIG_EXT, _FOR_PREFIX = 32, 1
_ATTACH_FILTER, _LOCK_FILTER = 26, 44
_IP_HEADER = -0x100000 & 0xFFFFFFFF  # SKF_NET_OFF
_FULL_TIMESTAMPS = bytes([68, 20, 21, 0])  # The kernel passes this option's 16 bytes on unchanged.


class TcpKey:
    def __init__(self) -> None:
        self._secret = os.urandom(16)
        self._signs: bool | None = None

    def require(self, listener: int) -> None:
        """Call it before `listen`, and before any `present`."""
        if self._signs is None:
            self._signs = not _can_filter()
        (_set_md5 if self._signs else _attach_filter)(listener, self._secret)

    def present(self, client: int) -> None:
        if self._signs:
            _set_md5(client, self._secret)
        else:
            _set(client, socket.IPPROTO_IP, socket.IP_OPTIONS, _FULL_TIMESTAMPS + self._secret)

    def withdraw(self, client: int) -> None:
        """After a failure to connect, since the socket may next be aimed at the proxy."""
        if self._signs:
            _set_md5(client, b"")


def _can_filter() -> bool:
    """It is tried on a socket of our own, since a program can lock the filter of its listener."""
    trial = endpoints.make(socket.AF_INET, socket.SOCK_STREAM)
    try:
        _attach_filter(trial, bytes(16))
    except PermissionError:
        return False
    finally:
        os.close(trial)
    return True


def _set(fd: int, level: int, option: int, value: bytes) -> None:
    check(libc.setsockopt(fd, level, option, value, len(value)), "setsockopt")


def _set_md5(fd: int, secret: bytes) -> None:
    """For every peer, which is 0.0.0.0/0. An empty secret removes the key."""
    request = struct.pack("=H126xBBHi80s", socket.AF_INET, _FOR_PREFIX, 0, len(secret), 0, secret)
    _set(fd, socket.IPPROTO_TCP, _MD5SIG_EXT, request)


def _attach_filter(fd: int, secret: bytes) -> None:
    """Drop each SYN without the secret. Accepted sockets inherit this, and get all the rest."""
    steps = [(0x30, 0, 0, 13), (0x45, 0, 8, 0x02)]  # the TCP flags; SYN
    for n, word in enumerate(struct.unpack("!4I", secret)):
        steps += [(0x20, 0, 0, _IP_HEADER + 24 + 4 * n), (0x15, 0, 7 - 2 * n, word)]
    steps += [(0x06, 0, 0, 0xFFFFFFFF), (0x06, 0, 0, 0)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    request = struct.pack("HP", len(steps), ctypes.addressof(program))
    _set(fd, socket.SOL_SOCKET, _ATTACH_FILTER, request)
    _set(fd, socket.SOL_SOCKET, _LOCK_FILTER, struct.pack("i", 1))
