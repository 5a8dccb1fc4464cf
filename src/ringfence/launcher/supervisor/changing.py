"""Changes to folders where Landlock has no rule, and all changes to metadata, which it ignores."""

from __future__ import annotations

import errno
import os
import stat
import struct

from ringfence.launcher.supervisor.call import Call, failure, signed
from ringfence.launcher.supervisor.finder import CWD, Entry, Finder, Found
from ringfence.launcher.supervisor.looking import EMPTY_PATH, NO_FOLLOW
from ringfence.launcher.supervisor.terminals import Terminals
from ringfence.launcher.supervisor.view import DEVICE, WRITE
from ringfence.linux.calls import check, libc

REMOVE_FOLDER, _FOLLOW = 0x200, 0x400
_NO_REPLACE_OR_EXCHANGE = 3
_MOST_ATTRIBUTE = 65536


class Changer:
    def __init__(self, finder: Finder, terminals: Terminals, numbers: dict[str, int]) -> None:
        self._finder, self._terminals, self._numbers = finder, terminals, numbers

    def entry(self, call: Call, folder: int, path: bytes, new: bool = False) -> Entry:
        """A name that the caller may add or take away."""
        finder = self._finder
        entry = finder.entry(call, finder.spot(call, folder, path, False))
        rights = finder.rights(entry.folder.real) & finder.rights(entry.real)
        if rights & WRITE and not finder.view.is_fixed(entry.real):
            return entry
        if new and finder.view.shows(entry.real) and os.path.lexists(entry.real):
            raise failure(errno.EEXIST)  # as `mkdir -p` expects
        call.note = b"w" + entry.real
        raise failure(errno.EBUSY if rights & WRITE else errno.EACCES)

    def mkdir(self, call: Call, folder: int, address: int, mode: int) -> int:
        entry = self.entry(call, folder, call.text(address), new=True)
        call.take_umask()
        os.mkdir(entry.name, mode & 0o1777, dir_fd=entry.folder.fd)
        return 0

    def mknod(self, call: Call, folder: int, address: int, mode: int) -> int:
        if stat.S_IFMT(mode & 0xFFFF) not in (0, stat.S_IFREG, stat.S_IFIFO):
            return -errno.EPERM
        entry = self.entry(call, folder, call.text(address), new=True)
        call.take_umask()
        os.mknod(entry.name, mode & 0o171777, dir_fd=entry.folder.fd)
        return 0

    def symlink(self, call: Call, text: int, folder: int, address: int) -> int:
        entry = self.entry(call, folder, call.text(address), new=True)
        os.symlink(call.text(text), entry.name, dir_fd=entry.folder.fd)
        return 0

    def unlink(self, call: Call, folder: int, address: int, flags: int) -> int:
        entry = self.entry(call, folder, call.text(address))
        return check(libc.unlinkat(entry.folder.fd, entry.name, signed(flags)), "")

    def rename(self, call: Call, folder: int, address: int, to: int, name: int, flags: int) -> int:
        if signed(flags) & ~_NO_REPLACE_OR_EXCHANGE:
            return -errno.EINVAL
        old, new = (
            self.entry(call, folder, call.text(address)),
            self.entry(call, to, call.text(name)),
        )
        places = (old.folder.fd, old.name, new.folder.fd, new.name)
        return check(libc.syscall(self._numbers["renameat2"], *places, signed(flags)), "")

    def link(self, call: Call, folder: int, address: int, to: int, name: int, flags: int) -> int:
        found = self._find(
            call, folder, address, (flags & EMPTY_PATH) | NO_FOLLOW * (not flags & _FOLLOW)
        )
        if not self._finder.rights(found.real) & WRITE:
            return -errno.EXDEV
        new = self.entry(call, to, call.text(name), new=True)
        return check(libc.linkat(CWD, found.again, new.folder.fd, new.name, _FOLLOW), "")

    def _find(self, call: Call, folder: int, address: int | None, flags: int) -> Found:
        finder, follow = self._finder, not flags & NO_FOLLOW
        if address is None or (not (path := call.text(address)) and flags & EMPTY_PATH):
            return finder.descriptor(call, folder)
        return finder.find(call, finder.spot(call, folder, path, follow), follow)

    def _own(self, call: Call, folder: int, address: int | None, flags: int) -> Found:
        """A file whose metadata the caller may change: the one at a path, or else `folder`."""
        found = self._find(call, folder, address, flags)
        if (
            self._finder.rights(found.real) & WRITE
            or found.is_nameless
            or self._terminals.is_own(found)
        ):
            return found
        call.note = b"w" + found.real
        raise failure(errno.EACCES)

    def chmod(self, call: Call, folder: int, address: int | None, mode: int, flags: int) -> int:
        os.chmod(self._own(call, folder, address, flags).again, mode & 0o1777)
        return 0

    def chown(
        self, call: Call, folder: int, address: int | None, uid: int, gid: int, flags: int
    ) -> int:
        found = self._own(call, folder, address, flags)
        return check(libc.fchownat(found.fd, b"", signed(uid), signed(gid), EMPTY_PATH), "")

    def truncate(self, call: Call, address: int, size: int) -> int:
        os.truncate(self._own(call, CWD, address, 0).again, size)
        return 0

    def set_times(
        self, call: Call, folder: int, address: int, times: int, flags: int, unit: int
    ) -> int:
        """`unit` is the nanoseconds in each fraction of `times`, or 0 if it has no fractions."""
        if (
            not times
            and self._finder.rights(self._find(call, folder, address or None, flags).real) & DEVICE
        ):
            return 0
        found = self._own(call, folder, address or None, flags)
        if stat.S_ISSOCK(os.fstat(found.fd).st_mode):
            return 0  # The sandbox's own sockets are known by when they were made.
        copy = None
        if times and not unit:
            copy = struct.pack("q8xq8x", *struct.unpack("2q", call.read(times, 16)))
        elif times:
            read, fraction, written, its_fraction = struct.unpack("4q", call.read(times, 32))
            copy = struct.pack("4q", read, fraction * unit, written, its_fraction * unit)
        return check(libc.utimensat(CWD, found.again, copy, 0), "")

    def set_attribute(self, call: Call, folder: int, address: int | None, flags: int) -> int:
        _, name, value, size, how, _ = call.arguments
        if size > _MOST_ATTRIBUTE:
            return -errno.E2BIG
        found = self._own(call, folder, address, flags)
        os.setxattr(found.again, call.text(name), call.read(value, size), signed(how))
        return 0

    def remove_attribute(self, call: Call, folder: int, address: int | None, flags: int) -> int:
        os.removexattr(self._own(call, folder, address, flags).again, call.text(call.arguments[1]))
        return 0
