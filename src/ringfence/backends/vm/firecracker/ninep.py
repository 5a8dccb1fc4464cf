"""Serves one folder by 9P2000.L, for a monitor that can share no folder itself.

The client is a machine's kernel, which may be hostile. No link is followed and no name may lead
upwards. The security boundary, however, is `supervisor.confine`, under which this runs on the host.
"""

from __future__ import annotations

import errno
import functools
import os
import stat
import struct
from collections.abc import Iterator
from typing import BinaryIO, Callable  # noqa: UP035

from ringfence import safefs
from ringfence.guest.streams import write_all
from ringfence.linux import calls, proc

MAX_MESSAGE = 512 * 1024
MAX_FIDS = 1 << 20

_HEAD = struct.Struct("<IBH")
_ERROR = 7
_MOST_DATA = MAX_MESSAGE - _HEAD.size - 4
_MOST_STEPS = 16
_PERMISSIONS = 0o1777  # Through an id mapping, a setuid bit would be root's.
_KEPT_FLAGS = os.O_ACCMODE | os.O_TRUNC | os.O_EXCL  # The client gives an offset for appending.
_MODE, _SIZE, _ATIME, _MTIME, _ATIME_GIVEN, _MTIME_GIVEN = 0x1, 0x8, 0x10, 0x20, 0x80, 0x100
_BASIC_FIELDS = 0x7FF
_SECOND = 10**9

# By number: the method; its arguments as for `struct`, with "f" for a fid and "n" for a name in a
# folder, "s" for other text, and "*" for the rest; and whether it changes anything.
_REQUESTS = {
    8: ("statfs", "f", False),
    12: ("open", "fI", False),
    14: ("create", "fnIII", True),
    16: ("symlink", "fnsI", True),
    18: ("mknod", "fnIIII", True),
    22: ("readlink", "f", False),
    24: ("getattr", "fQ", False),
    26: ("setattr", "fIIIIQQQQQ", True),
    40: ("readdir", "fQI", False),
    50: ("fsync", "f", False),
    52: ("lock", "f", False),
    54: ("getlock", "fB*", False),
    70: ("link", "ffn", True),
    72: ("mkdir", "fnII", True),
    74: ("rename", "fnfn", True),
    76: ("unlink", "fnI", True),
    100: ("version", "Is", False),
    104: ("attach", "I", False),
    108: ("flush", "", False),
    110: ("walk", "fIH*", False),
    116: ("read", "fQI", False),
    118: ("write", "fQI*", True),
    120: ("clunk", "I", False),
}
_NUMBERS = {letter: struct.Struct(f"<{letter}") for letter in "BHIQ"}


class _Fid:
    """A file that the client has a number for."""

    __slots__ = ("held", "listing", "opened", "path")

    def __init__(self, path: tuple[bytes, ...], held: int) -> None:
        self.path = path
        self.held = held  # an O_PATH descriptor, or -1 if it goes by `path`
        self.opened = -1
        self.listing: list[bytes] = []

    def close(self) -> None:
        for fd in (self.held, self.opened):
            if fd >= 0:
                os.close(fd)


class Share:
    """One connection's state. Each request is answered before the next is read."""

    def __init__(self, folder: str, writable: bool) -> None:
        self._root = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        self._writable = writable
        self._fids: dict[int, _Fid] = {}
        self._devices: dict[int, int] = {}
        self._temporary: list[int] = []  # descriptors that last for one request

    def serve(self, connection: int) -> None:
        """Returns when the client leaves, or sends what is no message."""
        with open(connection, "rb", closefd=False) as stream:
            for kind, tag, body in _messages(stream):
                kind, body = self.answer(kind, body)
                write_all(connection, _HEAD.pack(_HEAD.size + len(body), kind, tag) + body)

    def answer(self, kind: int, body: bytes) -> tuple[int, bytes]:
        try:
            if kind not in _REQUESTS:
                raise _error(errno.EOPNOTSUPP)  # Extended attributes, among others.
            name, letters, changes = _REQUESTS[kind]
            if changes and not self._writable:
                raise _error(errno.EROFS)
            method: Callable[..., bytes | None] = getattr(self, f"_{name}")
            return kind + 1, method(*self._parse(letters, body)) or b""
        except OSError as error:
            return _ERROR, struct.pack("<I", error.errno or errno.EIO)
        except (struct.error, ValueError, OverflowError):
            return _ERROR, struct.pack("<I", errno.EINVAL)
        finally:
            while self._temporary:
                os.close(self._temporary.pop())

    def _parse(self, letters: str, body: bytes) -> Iterator[object]:
        at = 0
        for letter in letters:
            if letter == "*":
                yield body[at:]
                continue
            form = _NUMBERS[{"f": "I", "n": "H", "s": "H"}.get(letter, letter)]
            (number,) = form.unpack_from(body, at)
            at += form.size
            if letter in "ns":
                (text,) = struct.unpack_from(f"{number}s", body, at)
                at += number
                if letter == "n" and (text in (b"", b".", b"..") or b"/" in text or b"\0" in text):
                    raise _error(errno.EINVAL)
                yield text
            elif letter == "f" and number not in self._fids:
                raise _error(errno.EBADF)
            else:
                yield self._fids[number] if letter == "f" else number

    def _at(self, fid: _Fid) -> int:
        return fid.held if fid.held >= 0 else functools.reduce(self._step, fid.path, self._root)

    def _step(self, folder: int, name: bytes) -> int:
        self._temporary.append(os.open(name, safefs.LOCATE, dir_fd=folder))
        return self._temporary[-1]

    def _name(self, fid: _Fid) -> str:
        """For the calls that take no O_PATH descriptor. It never leads on through a link."""
        return proc.fd_path(self._at(fid))

    def _keep(self, number: int, path: tuple[bytes, ...], fd: int) -> None:
        if number not in self._fids and len(self._fids) >= MAX_FIDS:
            raise _error(errno.ENFILE)
        # A descriptor follows a file that is renamed or removed. Where none is, the client keeps a
        # fid for each file that it has ever seen, and they would run out.
        fid = _Fid((), os.dup(fd)) if self._writable else _Fid(path, -1)
        self._clunk(number)
        self._fids[number] = fid

    def _qid(self, found: os.stat_result) -> bytes:
        kind = 0x80 * stat.S_ISDIR(found.st_mode) | 0x02 * stat.S_ISLNK(found.st_mode)
        # The client caches nothing of a file whose version is 0.
        version = (int(found.st_mtime) ^ found.st_size << 8) & 0xFFFFFFFF or 1
        return struct.pack("<BIQ", kind, version, self._inode(found.st_dev, found.st_ino))

    def _inode(self, device: int, inode: int) -> int:
        """The folder spans file systems, and the client sees one."""
        return inode ^ (self._devices.setdefault(device, len(self._devices)) & 0xFF) << 48

    def _made(self, folder: _Fid, name: bytes) -> bytes:
        return self._qid(os.lstat(name, dir_fd=self._at(folder)))

    def _version(self, size: int, version: bytes) -> bytes:
        known = version if version == b"9P2000.L" else b"unknown"
        return struct.pack("<I", min(size, MAX_MESSAGE)) + _text(known)

    def _attach(self, number: int) -> bytes:
        self._keep(number, (), self._root)
        return self._qid(os.fstat(self._root))

    def _flush(self) -> None:
        """What it would cancel has been answered."""

    def _clunk(self, number: int) -> None:
        if fid := self._fids.pop(number, None):
            fid.close()

    def _walk(self, fid: _Fid, number: int, count: int, rest: bytes) -> bytes:
        if count > _MOST_STEPS:
            raise _error(errno.EINVAL)
        fd, path, qids = self._at(fid), fid.path, []
        for name in self._parse("n" * count, rest):
            assert isinstance(name, bytes)
            # The protocol wants the steps that worked, but then the client can't tell why.
            fd, path = self._step(fd, name), (*path, name)
            qids.append(self._qid(os.fstat(fd)))
        self._keep(number, path, fd)
        return struct.pack("<H", count) + b"".join(qids)

    def _getattr(self, fid: _Fid, wanted: int) -> bytes:
        found = os.fstat(self._at(fid))
        times = found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns
        return struct.pack(
            "<Q13s3I5Q6q32x",
            *(_BASIC_FIELDS, self._qid(found), found.st_mode, found.st_uid, found.st_gid),
            *(found.st_nlink, found.st_rdev, found.st_size, found.st_blksize, found.st_blocks),
            *(part for time in times for part in divmod(time, _SECOND)),
        )

    def _setattr(self, fid: _Fid, valid: int, mode: int, *others: int) -> None:
        """There is one user, so a new owner is ignored."""
        name, (size, *times) = self._name(fid), others[2:]
        if valid & _MODE:
            os.chmod(name, mode & _PERMISSIONS)
        if valid & _SIZE:
            os.truncate(fid.opened if fid.opened >= 0 else name, size)
        if valid & (_ATIME | _MTIME):
            now, omit = (0, (1 << 30) - 1), (0, (1 << 30) - 2)
            atime = (times[:2] if valid & _ATIME_GIVEN else now) if valid & _ATIME else omit
            mtime = (times[2:] if valid & _MTIME_GIVEN else now) if valid & _MTIME else omit
            both = struct.pack("4Q", *atime, *mtime)
            calls.check(calls.libc.utimensat(calls.AT_FDCWD, name.encode(), both, 0), "utimensat")

    def _statfs(self, fid: _Fid) -> bytes:
        space = os.fstatvfs(self._at(fid))
        counts = space.f_blocks, space.f_bfree, space.f_bavail, space.f_files, space.f_ffree
        return struct.pack("<II6QI", 0x01021997, space.f_frsize, *counts, 0, space.f_namemax)

    def _open(self, fid: _Fid, flags: int) -> bytes:
        found = os.fstat(self._at(fid))
        # A pipe or a device is the client's own business, and would be a way to the host's.
        if fid.opened >= 0 or stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise _error(errno.EINVAL)
        flags &= _KEPT_FLAGS & ~os.O_EXCL
        if flags and not self._writable:
            raise _error(errno.EROFS)
        fid.opened = os.open(self._name(fid), flags)
        return self._qid(found) + bytes(4)

    def _create(self, fid: _Fid, name: bytes, flags: int, mode: int, group: int) -> bytes:
        flags = flags & _KEPT_FLAGS | os.O_CREAT | safefs.FILE
        self._temporary.append(fd := os.open(name, flags, mode & _PERMISSIONS, dir_fd=fid.held))
        if not stat.S_ISREG((found := os.fstat(fd)).st_mode):
            raise _error(errno.EEXIST)
        held = os.open(proc.fd_path(fd), os.O_PATH)
        fid.close()
        fid.held, fid.opened = held, self._temporary.pop()
        return self._qid(found) + bytes(4)

    def _read(self, fid: _Fid, offset: int, count: int) -> bytes:
        return _counted(os.pread(fid.opened, min(count, _MOST_DATA), offset))

    def _write(self, fid: _Fid, offset: int, count: int, data: bytes) -> bytes:
        return struct.pack("<I", os.pwrite(fid.opened, data[:count], offset))

    def _fsync(self, fid: _Fid) -> None:
        os.fsync(fid.opened)

    def _readdir(self, fid: _Fid, offset: int, count: int) -> bytes:
        if not offset:
            fid.listing = list(self._entries(fid.opened))
        room, end = min(count, _MOST_DATA), offset
        while end < len(fid.listing) and (room := room - len(fid.listing[end])) >= 0:
            end += 1
        return _counted(b"".join(fid.listing[offset:end]))

    def _entries(self, folder: int) -> Iterator[bytes]:
        own = os.fstat(folder)
        rows = [(own.st_ino, stat.S_IFDIR, name) for name in (".", "..")]
        with os.scandir(folder) as entries:
            rows += [(entry.inode(), _kind(entry), entry.name) for entry in entries]
        for after, (inode, kind, name) in enumerate(rows, 1):
            head = struct.pack("<5xQQB", self._inode(own.st_dev, inode), after, kind >> 12)
            yield head + _text(os.fsencode(name))

    def _readlink(self, fid: _Fid) -> bytes:
        return _text(os.readlink(b"", dir_fd=self._at(fid)))

    def _symlink(self, folder: _Fid, name: bytes, target: bytes, group: int) -> bytes:
        os.symlink(target, name, dir_fd=folder.held)
        return self._made(folder, name)

    def _mkdir(self, folder: _Fid, name: bytes, mode: int, group: int) -> bytes:
        os.mkdir(name, mode & _PERMISSIONS, dir_fd=folder.held)
        return self._made(folder, name)

    def _mknod(self, folder: _Fid, name: bytes, mode: int, *others: int) -> bytes:
        if (kind := stat.S_IFMT(mode)) not in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            raise _error(errno.EPERM)
        os.mknod(name, kind | mode & _PERMISSIONS, dir_fd=folder.held)
        return self._made(folder, name)

    def _link(self, folder: _Fid, fid: _Fid, name: bytes) -> None:
        os.link(self._name(fid), name, dst_dir_fd=folder.held)

    def _rename(self, folder: _Fid, name: bytes, new_folder: _Fid, new_name: bytes) -> None:
        os.rename(name, new_name, src_dir_fd=folder.held, dst_dir_fd=new_folder.held)

    def _unlink(self, folder: _Fid, name: bytes, is_folder: int) -> None:
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder.held)

    def _lock(self, fid: _Fid) -> bytes:
        """The client has locked it among its own processes, and the host's are not told."""
        return b"\0"

    def _getlock(self, fid: _Fid, kind: int, rest: bytes) -> bytes:
        return b"\2" + rest  # Unlocked.


def _messages(stream: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    while len(head := stream.read(_HEAD.size)) == _HEAD.size:
        size, kind, tag = _HEAD.unpack(head)
        if not _HEAD.size <= size <= MAX_MESSAGE:
            return
        yield kind, tag, stream.read(size - _HEAD.size)


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG * entry.is_file()


def _text(text: bytes) -> bytes:
    return struct.pack("<H", len(text)) + text


def _counted(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
