"""Answers the calls that change a folder's entries or a file's metadata.

The supervisor makes them itself where Landlock has no rule, and always for metadata, which
Landlock ignores. It also makes up for what an unprivileged overlay can't do: rename a folder of
the lower layer, or link a file there without changing its inode.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import stat
import struct
import time
from typing import TYPE_CHECKING

from ringfence.guest.supervisor.call import Call, RetryLater, failure, signed
from ringfence.guest.supervisor.host_files import Immovable
from ringfence.guest.supervisor.kernel_files import Terminals
from ringfence.guest.supervisor.paths import CWD, FolderEntry, FoundFile
from ringfence.guest.supervisor.queries import EMPTY_PATH, NO_FOLLOW
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.guest.supervisor.view import DEVICE, WRITE
from ringfence.linux.calls import check, libc
from ringfence.linux.notify import CONTINUE

if TYPE_CHECKING:
    from ringfence.guest.supervisor.git_index import GitIndexes


REMOVE_FOLDER, _FOLLOW = 0x200, 0x400
_NO_REPLACE, _EXCHANGE = 1, 2
_MOST_ATTRIBUTE = 65536

MAX_COPIED_UP = 100_000  # The sandbox's other calls wait meanwhile.
_OVERLAY = 0x794C7630


class Changes:
    def __init__(
        self,
        resolver: PathResolver,
        terminals: Terminals,
        numbers: dict[str, int],
        immovable: Immovable,
        indexes: GitIndexes | None = None,
    ) -> None:
        self._resolver, self._terminals, self._numbers = resolver, terminals, numbers
        self._immovable, self._indexes = immovable, indexes

    def entry(
        self,
        call: Call,
        folder: int,
        path: bytes,
        new: bool = False,
        is_folder: bool = False,
        is_link: bool = False,
    ) -> FolderEntry:
        """The entry at `path`. Raises unless the caller may add or remove it."""
        resolver, bare = self._resolver, path.rstrip(b"/") or path
        resolved = resolver.resolve(call, folder, bare, False)
        resolved = resolver.for_writing(call, resolved, is_folder=is_folder, is_link=is_link)
        if new and resolved.moved and resolved.shown in resolver.view.ancestors:
            raise failure(errno.EEXIST)
        entry = resolver.entry(call, resolved)
        entry = entry._replace(name=entry.name + b"/" * (bare != path))
        is_open = resolver.rights(entry.folder.real) & WRITE
        is_open = is_open and resolver.may_write(entry.real, is_folder=is_folder)
        is_stand_in = self._is_stand_in(entry.real)
        if is_open and not (is_stand_in or resolver.view.is_fixed(entry.real)):
            if new:
                resolver.note_made(entry)
            return entry
        if new and resolver.view.shows(entry.real) and os.path.lexists(entry.real):
            raise failure(errno.EEXIST)  # as `mkdir -p` expects
        kind = b"H" if resolver.is_hidden(resolved.shown) else b"p" if is_open else b"w"
        call.note = kind + (resolved.shown if kind == b"H" else entry.real)
        if kind == b"p" or self._immovable.hides(resolved.shown):
            call.note = self._immovable.note(resolved.shown) or call.note
        raise failure(errno.EBUSY if is_open and not is_stand_in else errno.EACCES)

    def mkdir(self, call: Call, folder: int, address: int, mode: int) -> int:
        entry = self.entry(call, folder, call.text(address), new=True, is_folder=True)
        call.take_umask()
        os.mkdir(entry.name, mode & 0o1777, dir_fd=entry.folder.fd)
        if self._resolver.private:
            self._resolver.private.renames.refill(entry.real)
        return 0

    def mknod(self, call: Call, folder: int, address: int, mode: int) -> int:
        if stat.S_IFMT(mode & 0xFFFF) not in (0, stat.S_IFREG, stat.S_IFIFO):
            return -errno.EPERM
        entry = self.entry(call, folder, call.text(address), new=True)
        call.take_umask()
        began = time.time_ns()
        os.mknod(entry.name, mode & 0o171777, dir_fd=entry.folder.fd)
        if stat.S_ISFIFO(mode & 0xFFFF):
            self._resolver.ownership.record(entry, began)
        return 0

    def symlink(self, call: Call, text: int, folder: int, address: int) -> int:
        entry = self.entry(call, folder, call.text(address), new=True, is_link=True)
        os.symlink(call.text(text), entry.name, dir_fd=entry.folder.fd)
        self._resolver.note_link(call, entry)
        return 0

    def unlink(self, call: Call, folder: int, address: int, flags: int) -> int:
        private, is_folder = self._resolver.private, bool(flags & REMOVE_FOLDER)
        try:
            entry = self.entry(call, folder, call.text(address), is_folder=is_folder)
        except OSError as error:
            if error.errno != errno.EBUSY or not is_folder:
                raise
            call.note = b""  # Git tries to remove each folder above a file that it has removed.
            return -errno.ENOTEMPTY
        if private and is_folder and entry.name.rstrip(b"/") not in (b".", b".."):
            private.renames.vacate(entry.real)
        check(libc.unlinkat(entry.folder.fd, entry.name, signed(flags)), "")
        if credentials := self._resolver.view.credentials:
            credentials.forget(entry.real)
        return 0

    def watch(self, call: Call, folder: int, address: int) -> int:
        """Only report a hidden path, which a mount keeps in its place."""
        if not self._immovable.names.isdisjoint((path := call.text(address)).split(b"/")[-2:]):
            shown = self._resolver.resolve(call, folder, path, False).shown
            if self._immovable.hides(shown):
                call.note = self._immovable.note(shown)
        return CONTINUE

    def rename(self, call: Call, folder: int, address: int, to: int, name: int, flags: int) -> int:
        if (flags := signed(flags)) & ~(_NO_REPLACE | _EXCHANGE):
            return -errno.EINVAL
        private, source = self._resolver.private, call.text(address)
        mode = self._mode(call, folder, source)
        is_folder, is_link = stat.S_ISDIR(mode), stat.S_ISLNK(mode)
        old = self.entry(call, folder, source, is_folder=is_folder)
        if self._indexes:
            self._indexes.mark(call, folder, source)
        if private and not is_folder and not flags:
            target = self._resolver.resolve(call, to, call.text(name), False).shown
            if private.renames.replace_git_file(old, target):
                return 0
        new = self.entry(call, to, call.text(name), is_folder=is_folder, is_link=is_link)
        self._resolver.note_made(new)
        for moved in (old, new)[: 2 if flags & _EXCHANGE else 1]:
            self._immovable.check_move(call, self._resolver.shown(moved.real))
        if credentials := self._resolver.view.credentials:
            for start, end in ((old, new), (new, old))[: 2 if flags & _EXCHANGE else 1]:
                credentials.move(call, start.real, end.real)

        def move() -> None:
            places = (old.folder.fd, old.name, new.folder.fd, new.name)
            try:
                check(libc.syscall(self._numbers["renameat2"], *places, flags), "")
            except OSError as error:
                if error.errno == errno.EBUSY:
                    call.note = self._immovable.note(old.real)
                if error.errno != errno.EXDEV or not _copy_up(old, new):
                    raise
                check(libc.syscall(self._numbers["renameat2"], *places, flags), "")

        if private:
            private.renames.rename(old.real, new.real, move, flags)
        else:
            move()
        if credentials:
            credentials.forget(old.real)
        return 0

    def rename_if_folder(self, call: Call, *arguments: int) -> int:
        """Where mounts decide, the kernel can be left to rename all but an overlay's folders."""
        folder, source = arguments[0], call.text(arguments[1])
        if stat.S_ISDIR(self._mode(call, folder, source)):
            return self.rename(call, *arguments)
        self.watch(call, *arguments[:2])
        self.watch(call, *arguments[2:4])
        if self._indexes:
            self._indexes.mark(call, folder, source)
        return CONTINUE

    def _mode(self, call: Call, folder: int, path: bytes) -> int:
        resolved = self._resolver.resolve(call, folder, path.rstrip(b"/") or path, False)
        return os.fstat(self._resolver.find(call, resolved, False).fd).st_mode

    def link(self, call: Call, folder: int, address: int, to: int, name: int, flags: int) -> int:
        found = self._find(
            call, folder, address, (flags & EMPTY_PATH) | NO_FOLLOW * (not flags & _FOLLOW)
        )
        resolver = self._resolver
        is_copied = _is_git_object(found) or resolver.is_masked_log(found)
        if is_copied or self._is_stand_in(found.real) or not resolver.may_write(found.real):
            return -errno.EXDEV
        is_link = stat.S_ISLNK(os.fstat(found.fd).st_mode)
        new = self.entry(call, to, call.text(name), new=True, is_link=is_link)
        return check(libc.linkat(CWD, found.fd_path, new.folder.fd, new.name, _FOLLOW), "")

    def link_unless_object(self, call: Call, folder: int, address: int) -> int:
        """Where mounts decide, the kernel can be left to make all other links."""
        with contextlib.suppress(OSError):
            if _is_git_object(self._find(call, folder, address, NO_FOLLOW)):
                return -errno.EXDEV
        return CONTINUE

    def _find(
        self, call: Call, folder: int, address: int | None, flags: int, writes: bool = False
    ) -> FoundFile:
        resolver, follow = self._resolver, not flags & NO_FOLLOW
        if address is None or (not (path := call.text(address)) and flags & EMPTY_PATH):
            return resolver.descriptor(call, folder)
        resolved = resolver.resolve(call, folder, path, follow)
        return resolver.find(
            call, resolver.for_writing(call, resolved) if writes else resolved, follow
        )

    def _is_stand_in(self, real: bytes) -> bool:
        """Whether `real` is, or is in, the placeholder of a hidden path in a copy."""
        shown = self._resolver.view.original(real)
        return shown != real and self._immovable.hides(shown)

    def _own(self, call: Call, folder: int, address: int | None, flags: int) -> FoundFile:
        """A file whose metadata the caller may change: the one at a path, or else `folder`."""
        found = self._find(call, folder, address, flags, writes=True)
        if self._is_stand_in(found.real):
            call.note = b"H" + self._resolver.shown(found.real)
            raise failure(errno.EACCES)
        if (
            self._resolver.may_write(found.real)
            or found.is_nameless
            or self._terminals.is_own(found)
        ):
            return found
        call.note = b"w" + found.real
        raise failure(errno.EACCES)

    def chmod(self, call: Call, folder: int, address: int | None, mode: int, flags: int) -> int:
        os.chmod(self._own(call, folder, address, flags).fd_path, mode & 0o1777)
        return 0

    def chown(
        self, call: Call, folder: int, address: int | None, uid: int, gid: int, flags: int
    ) -> int:
        found = self._own(call, folder, address, flags)
        return check(libc.fchownat(found.fd, b"", signed(uid), signed(gid), EMPTY_PATH), "")

    def truncate(self, call: Call, address: int, size: int) -> int:
        found = self._own(call, CWD, address, 0)
        if not stat.S_ISREG(mode := os.fstat(found.fd).st_mode):
            return -errno.EISDIR if stat.S_ISDIR(mode) else -errno.EINVAL
        try:  # The holder of a lease on the file could otherwise block the supervisor.
            os.ftruncate(call.hold(os.open(found.fd_path, os.O_WRONLY | os.O_NONBLOCK)), size)
        except BlockingIOError:
            raise RetryLater from None
        return 0

    def set_times(
        self, call: Call, folder: int, address: int, times: int, flags: int, unit: int
    ) -> int:
        """`unit` is the nanoseconds in each fraction of `times`, or 0 if it has no fractions."""
        if (
            not times
            and self._resolver.rights(self._find(call, folder, address or None, flags).real)
            & DEVICE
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
        return check(libc.utimensat(CWD, found.fd_path, copy, 0), "")

    def set_attribute(self, call: Call, folder: int, address: int | None, flags: int) -> int:
        _, name, value, size, how, _ = call.arguments
        if size > _MOST_ATTRIBUTE:
            return -errno.E2BIG
        found = self._own(call, folder, address, flags)
        os.setxattr(found.fd_path, call.text(name), call.read(value, size), signed(how))
        return 0

    def remove_attribute(self, call: Call, folder: int, address: int | None, flags: int) -> int:
        os.removexattr(
            self._own(call, folder, address, flags).fd_path, call.text(call.arguments[1])
        )
        return 0


def _is_git_object(source: FoundFile) -> bool:
    """Whether `source` is a git object in an overlay, to which `git clone` refuses a link.

    Its inode changes as it is copied up. Git copies a file that can't be linked. It links its
    own new objects by their temporary names.
    """
    if b"/objects/" not in source.real or os.path.basename(source.real).startswith(b"tmp_"):
        return False
    status = (ctypes.c_long * 16)()  # struct statfs, which starts with the type
    return not libc.fstatfs(source.fd, status) and status[0] == _OVERLAY


def _copy_up(old: FolderEntry, new: FolderEntry) -> bool:
    """Rebuild the folder `old` in the upper layer. False if that isn't why a rename failed."""
    if os.fstat(old.folder.fd).st_dev != os.fstat(new.folder.fd).st_dev:
        return False
    path = b"%s/%s" % (old.folder.fd_path, old.name.rstrip(b"/"))
    if os.path.islink(path) or not os.path.isdir(path):
        return False
    count = 0
    for _, folders, files in os.walk(path):
        if (count := count + len(folders) + len(files)) > MAX_COPIED_UP:
            return False
    spare = b"%s/.ringfence-%s" % (old.folder.fd_path, os.urandom(6).hex().encode())
    _move_entries(path, spare)
    os.rename(spare, path)
    return True


def _move_entries(source: bytes, target: bytes) -> None:
    """Rename, entry by entry if need be. If that fails, all is as it was."""
    try:
        return os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    found = os.lstat(source)
    os.mkdir(target, 0o700)
    try:
        for name in os.listdir(source):
            _move_entries(source + b"/" + name, target + b"/" + name)
        os.rmdir(source)
    except (OSError, RecursionError):
        for name in os.listdir(target):
            os.rename(target + b"/" + name, source + b"/" + name)
        os.rmdir(target)
        raise
    os.chmod(target, found.st_mode & 0o1777)
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
