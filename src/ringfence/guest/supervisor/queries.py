"""Answers the calls that only look at a path, such as stat, access, chdir, exec and getdents.

Landlock doesn't restrict most of them. Making the host's other paths seem absent is only a
convenience: the kernel reads the path again, so a program that changes it meanwhile learns a
file's metadata.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import stat
import struct
from typing import Callable  # noqa: UP035

from ringfence.guest.supervisor import kernel_files, tracing
from ringfence.guest.supervisor.call import Call, failure, signed
from ringfence.guest.supervisor.kernel_files import Terminals
from ringfence.guest.supervisor.paths import CWD, FoundFile
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.guest.supervisor.view import DEVICE, READ, RUN, WRITE
from ringfence.linux import notify, proc
from ringfence.linux.calls import check, libc
from ringfence.linux.notify import CONTINUE

NO_FOLLOW, EMPTY_PATH = 0x100, 0x1000
_STAT_SIZE = {"x86_64": 144, "aarch64": 128}
_MOST_ATTRIBUTES = 65536
_MOST_FIRST_LINE = 256

_RECORD = struct.Struct("=QqHB")  # struct linux_dirent64, up to its name
_MOST_BYTES = 1 << 16
_LONGEST = 280  # bytes of one record
# While a descriptor has this flag, which means nothing to a folder, its position counts the private
# entries that have been listed.
_AMONG_PRIVATE = os.O_APPEND


class Queries:
    def __init__(
        self, resolver: PathResolver, terminals: Terminals, numbers: dict[str, int]
    ) -> None:
        self._resolver, self._terminals, self._numbers = resolver, terminals, numbers

    def _look(
        self,
        call: Call,
        folder: int,
        address: int,
        flags: int,
        act: Callable[[FoundFile, bool], int],
    ) -> int:
        """`act` gets the file, and whether the kernel would have found another for the caller."""
        resolver, follow, path = self._resolver, not flags & NO_FOLLOW, call.text(address)
        if not path:
            return CONTINUE
        resolved = resolver.resolve(call, folder, path, follow)
        try:
            found = resolver.find(call, resolved, follow)
        except OSError:
            if not resolved.moved:
                return CONTINUE
            raise
        if not (resolver.shows(found) or self._terminals.is_own(found)):
            call.note = b"r" + found.real
            raise failure(errno.ENOENT)
        return act(found, resolved.moved)

    def stat(self, call: Call, folder: int, address: int, result: int, flags: int) -> int:
        def act(found: FoundFile, moved: bool) -> int:
            if (shown := self._resolver.stand_in(found)) is found and not moved:
                return CONTINUE
            copy = ctypes.create_string_buffer(_STAT_SIZE[os.uname().machine])
            check(libc.syscall(self._numbers["fstat"], shown.fd, copy), "")
            call.write(result, copy.raw)
            return 0

        return self._look(call, folder, address, flags, act)

    def statx(
        self, call: Call, folder: int, address: int, flags: int, mask: int, result: int
    ) -> int:
        def act(found: FoundFile, moved: bool) -> int:
            if (shown := self._resolver.stand_in(found)) is found and not moved:
                return CONTINUE
            copy, number = ctypes.create_string_buffer(256), self._numbers["statx"]
            check(libc.syscall(number, shown.fd, b"", EMPTY_PATH, signed(mask), copy), "")
            call.write(result, copy.raw)
            return 0

        return self._look(call, folder, address, flags, act)

    def access(self, call: Call, folder: int, address: int, mode: int, flags: int) -> int:
        def act(found: FoundFile, moved: bool) -> int:
            rights = self._resolver.rights(found.real)
            if not (found.is_nameless or rights & DEVICE or self._terminals.is_own(found)):
                if mode & os.W_OK and not rights & WRITE:
                    private = self._resolver.private
                    return (
                        0
                        if private and private.protected.root_of(found.real, False)
                        else -errno.EACCES
                    )
                if (
                    mode & os.R_OK
                    and not rights
                    and found.real not in self._resolver.view.ancestors
                ):
                    return -errno.EACCES
            if not moved:
                return CONTINUE
            return 0 if os.access(found.fd_path, mode & 7) else -errno.EACCES

        return self._look(call, folder, address, flags, act)

    def readlink(self, call: Call, folder: int, address: int, result: int, size: int) -> int:
        def act(found: FoundFile, moved: bool) -> int:
            if not (moved or (self._resolver.is_moving and kernel_files.is_magic_link(found.real))):
                return CONTINUE
            try:
                text = self._resolver.shown(os.readlink(b"", dir_fd=found.fd))[
                    : max(0, signed(size))
                ]
            except FileNotFoundError:
                return -errno.EINVAL
            call.write(result, text)
            return len(text)

        return self._look(call, folder, address, NO_FOLLOW, act)

    def attributes(
        self, call: Call, address: int, name: int | None, result: int, size: int, flags: int
    ) -> int:
        """Get one extended attribute, or the list. They can hold data, so never leave it to the
        kernel.
        """
        resolver, follow = self._resolver, not flags & NO_FOLLOW
        found = resolver.find(call, resolver.resolve(call, CWD, call.text(address), follow), follow)
        if not resolver.rights(found.real) & READ:
            shown = 0 if name is None else -errno.ENODATA
            return (
                shown if resolver.shows(found) or self._terminals.is_own(found) else -errno.ENOENT
            )
        size = min(size, _MOST_ATTRIBUTES)
        copy = ctypes.create_string_buffer(size)
        if name is None:
            count = check(libc.listxattr(found.fd_path, copy, size), "")
        else:
            count = check(libc.getxattr(found.fd_path, call.text(name), copy, size), "")
        call.write(result, copy.raw[:count])
        return count

    def visit(self, call: Call, place: int, flags: int = 0) -> int:
        """A call that only the caller can make, such as chdir; argument `place` is its path."""

        def act(found: FoundFile, moved: bool) -> int:
            if not self._resolver.view.rights(found.real):
                self._resolver.may_start_outside = True
            if not moved:
                return CONTINUE
            return -errno.EACCES if found.is_nameless else tracing.repeat(call, place, found.real)

        return self._look(call, CWD, call.arguments[place], flags, act)

    def getcwd(self, call: Call, result: int, size: int) -> int:
        if not self._resolver.is_moving:
            return CONTINUE
        here = self._resolver.descriptor(call, CWD)
        if (shown := self._resolver.shown(here.real)) == here.real:
            return CONTINUE
        if not os.fstat(here.fd).st_nlink:
            return -errno.ENOENT
        if len(shown) >= size:
            return -errno.ERANGE
        call.write(result, shown + b"\0")
        return len(shown) + 1

    def execute(self, call: Call) -> int:
        """The kernel finds a script's interpreter by itself, so run one that has moved directly."""
        resolver = self._resolver

        def act(found: FoundFile, moved: bool) -> int:
            if found.is_nameless:
                return -errno.EACCES if moved else CONTINUE
            if resolver.is_hidden(resolver.shown(found.real)) and not resolver.rights(found.real):
                return -errno.EACCES  # Its mask is gone if the host has replaced it.
            words = _first_line(found) if resolver.rights(found.real) & RUN else []
            if words and (moved or resolver.resolve(call, CWD, words[0]).moved):
                return tracing.interpret(call, words)
            return tracing.repeat(call, 0, found.real) if moved else CONTINUE

        return self._look(call, CWD, call.arguments[0], 0, act)

    def map_code(self, call: Call, fd: int) -> int:
        """Under `noexec`, the loader must not run what the kernel wouldn't."""
        found = self._resolver.descriptor(call, fd)
        return CONTINUE if self._resolver.rights(found.real) & RUN else -errno.EPERM


def _first_line(program: FoundFile) -> list[bytes]:
    """A script's interpreter, and its one argument if it has any."""
    if not stat.S_ISREG(os.fstat(program.fd).st_mode) or not os.access(program.fd_path, os.X_OK):
        return []
    try:
        with open(os.open(program.fd_path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            start = file.read(_MOST_FIRST_LINE)
    except OSError:
        return []
    line = start[2:].partition(b"\n")[0].partition(b"\0")[0].strip(b" \t")
    return re.split(rb"[ \t]+", line, maxsplit=1) if start.startswith(b"#!") and line else []


def list_entries(resolver: PathResolver, call: Call, fd: int, result: int, size: int) -> int:
    """Answer getdents64 for a folder of the host's that has entries in the private layer.

    The private entries come first, and the host's entries of those names are left out.
    """
    private = resolver.private
    if not (private and private.store.roots):
        return notify.CONTINUE
    folder = resolver.descriptor(call, fd)
    if not (own := private.store.entries(folder.real)):
        return notify.CONTINUE
    position, flags = _state(call, signed(fd))
    if flags & os.O_PATH:
        return -errno.EBADF
    ours = call.hold(os.open(folder.fd_path, os.O_RDONLY | os.O_DIRECTORY))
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
    # The caller's position can't be set from here, so its descriptor is replaced with ours.
    notify.replace(call.listener, call.ticket, ours, signed(fd), flags)
    return len(data + kept)


def _state(call: Call, fd: int) -> tuple[int, int]:
    """The position and flags of one of the caller's descriptors."""
    words = proc.read(f"{call.thread}/fdinfo/{fd}").split()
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
