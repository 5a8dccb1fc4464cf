"""Lists a folder of the host's together with its entries in the private layer."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct

from ringfence.guest import process_list
from ringfence.guest.supervisor.call import Call, signed
from ringfence.guest.supervisor.finder import Finder
from ringfence.linux import notify
from ringfence.linux.calls import check, libc

_RECORD = struct.Struct("=QqHB")  # struct linux_dirent64, up to its name
_MOST_BYTES = 1 << 16
_LONGEST = 280  # bytes of one record
# While a descriptor has this flag, which means nothing to a folder, its position counts the private
# entries that have been listed.
_AMONG_PRIVATE = os.O_APPEND


def list_entries(finder: Finder, call: Call, fd: int, result: int, size: int) -> int:
    """Answer getdents64. The private entries come first, and the host's of those names never."""
    private = finder.private
    if not (private and private.roots):
        return notify.CONTINUE
    folder = finder.descriptor(call, fd)
    if not (own := private.entries(folder.real)):
        return notify.CONTINUE
    position, flags = _state(call, signed(fd))
    if flags & os.O_PATH:
        return -errno.EBADF
    ours = call.hold(os.open(folder.again, os.O_RDONLY | os.O_DIRECTORY))
    data, kept, room = b"", b"", min(size & 0xFFFFFFFF, _MOST_BYTES)
    is_private = bool(flags & _AMONG_PRIVATE) or not position
    for name in sorted(own)[position:] if is_private else ():
        record = _record(name, found) if (found := own[name]) else b""
        if len(data) + len(record) > room:
            break
        data, position = data + record, position + 1
    if is_private and (position < len(own) or (data and room - len(data) < _LONGEST)):
        if not data:
            return -errno.EINVAL
        fcntl.fcntl(ours, fcntl.F_SETFL, _AMONG_PRIVATE)
        os.lseek(ours, position, os.SEEK_SET)
    else:
        os.lseek(ours, 0 if is_private else position, os.SEEK_SET)
        buffer = ctypes.create_string_buffer(room := room - len(data))
        while not kept and (count := check(libc.syscall(call.number, ours, buffer, room), "")):
            kept = _without(buffer.raw[:count], own)
    call.write(result, data + kept)
    # The caller's position can't be set from here, so it gets our descriptor, which has moved on.
    notify.replace(call.listener, call.ticket, ours, signed(fd), flags)
    return len(data + kept)


def _state(call: Call, fd: int) -> tuple[int, int]:
    """The position and flags of one of the caller's descriptors."""
    words = process_list.read(f"/proc/{call.thread}/fdinfo/{fd}").split()
    return int(words[1]), int(words[3], 8)


def _record(name: bytes, found: os.stat_result) -> bytes:
    padded = name + bytes(8 - (_RECORD.size + len(name)) % 8)
    return _RECORD.pack(found.st_ino, 0, _RECORD.size + len(padded), found.st_mode >> 12) + padded


def _without(records: bytes, names: dict[bytes, os.stat_result | None]) -> bytes:
    kept, at = [], 0
    while at < len(records):
        record = records[at : at + _RECORD.unpack_from(records, at)[2]]
        if record[_RECORD.size :].partition(b"\0")[0] not in names:
            kept.append(record)
        at += len(record)
    return b"".join(kept)
