"""Reads and writes the memory of a descendant, for the seccomp supervisor and observer.

It uses process_vm_readv and process_vm_writev. Docker's seccomp profile before version 23
refuses those, and there /proc/PID/mem is used.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from ringfence.linux.calls import libc

_PAGE = 4096
_span = struct.Struct("QQ").pack
_buffer = ctypes.create_string_buffer(_PAGE)
_BUFFER = _span(ctypes.addressof(_buffer), _PAGE)
_read = libc.process_vm_readv

THROUGH_PROC = _read(os.getpid(), _BUFFER, 1, _span(ctypes.addressof(_buffer), 1), 1, 0) != 1


def read(thread: int, address: int, size: int) -> bytes:
    if THROUGH_PROC:
        data = _read_proc(thread, address, size)
    else:
        copy = ctypes.create_string_buffer(size)
        count = _read(thread, _span(ctypes.addressof(copy), size), 1, _span(address, size), 1, 0)
        data = copy.raw[: max(0, count)]
    if len(data) != size:
        raise OSError(errno.EFAULT, "can't read a process's memory")
    return data


def peek(thread: int, address: int) -> bytes | None:
    """A short string that lies in one page, or None."""
    size = min(512, _PAGE - address % _PAGE)
    if THROUGH_PROC:
        text, end, _ = _read_proc(thread, address, size).partition(b"\0")
        return text if end else None
    count = _read(thread, _BUFFER, 1, _span(address, size), 1, 0)
    text = _buffer.value
    return text if len(text) < count else None


def text(thread: int, address: int) -> bytes:
    """A string no longer than a path can be."""
    if (found := peek(thread, address)) is not None:
        return found
    found = b""
    while b"\0" not in found and len(found) < _PAGE:
        at = address + len(found)
        found += read(thread, at, _PAGE - at % _PAGE)
    found = found.partition(b"\0")[0]
    if len(found) >= _PAGE:
        raise OSError(errno.ENAMETOOLONG, "the path is too long")
    return found


def write(thread: int, address: int, data: bytes) -> None:
    if THROUGH_PROC:
        fd = os.open(b"/proc/%d/mem" % thread, os.O_WRONLY)
        try:
            count = os.pwrite(fd, data, address)
        finally:
            os.close(fd)
    else:
        copy = ctypes.create_string_buffer(data, len(data))
        here, there = _span(ctypes.addressof(copy), len(data)), _span(address, len(data))
        count = libc.process_vm_writev(thread, here, 1, there, 1, 0)
    if count != len(data):
        raise OSError(errno.EFAULT, "can't write a process's memory")


def _read_proc(thread: int, address: int, size: int) -> bytes:
    try:
        fd = os.open(b"/proc/%d/mem" % thread, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.pread(fd, size, address)
    except (OSError, OverflowError):
        return b""
    finally:
        os.close(fd)
