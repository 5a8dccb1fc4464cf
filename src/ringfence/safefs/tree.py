"""Reads a tree on the host by relative paths, a name at a time and following no link.

A file whose mode shuts out its owner is read all the same: through `opener`, or by changing the
mode for a while.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple, Self

from ringfence import safefs
from ringfence.errors import SandboxError
from ringfence.linux import proc
from ringfence.safefs import opener

FILE, LINK, FOLDER, SPECIAL = "file", "link", "folder", "special"

_CHUNK = 1 << 20
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
_KINDS = {stat.S_IFREG: FILE, stat.S_IFLNK: LINK, stat.S_IFDIR: FOLDER}


class FileState(NamedTuple):
    kind: str
    mode: int = 0  # without the setuid, setgid and sticky bits
    size: int = 0
    content: str = ""  # a link's target; a file's digest, once that has been taken
    mtime_ns: int = 0
    ctime_ns: int = 0
    inode: int = 0

    @property
    def stamp(self) -> tuple[int, int, int]:
        return self.inode, self.ctime_ns, self.size


class Vanished(SandboxError):
    """What was at a path a moment ago is gone, or is now something else."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path!r} keeps changing; stop what writes to it, and try again")


class Unreadable(SandboxError):
    """One path can't be read, though others may be."""


class TreeReader:
    """Owns the descriptor `top`. Open one for each operation, since it caches open folders.

    With `unlocks`, the tree is ringfence's own, and a mode that denies access may be changed for
    a while.
    """

    def __init__(self, top: int, *, unlocks: bool = False) -> None:
        self.top = top
        self._attached: dict[str, int] = {}
        self._unlocker = _ModeUnlocker() if unlocks else None
        self._open_folders: list[tuple[str, int]] = []
        self._opener: opener.Opener | None = None

    def attach(self, name: str, folder: int) -> None:
        """Show another `folder` as the top's entry `name`. Call it first, and once for a name."""
        self._attached[name] = os.dup(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_below(0)
        os.close(self.top)
        for fd in self._attached.values():
            os.close(fd)
        if self._opener:
            self._opener.close()
        if self._unlocker:
            self._unlocker.close()

    def folder(self, path: str) -> int:
        """A descriptor of the folder at `path`, which is valid until the next call."""
        names = path.split("/") if path else []
        shared = 0
        while shared < min(len(names), len(self._open_folders)):
            if self._open_folders[shared][0] != names[shared]:
                break
            shared += 1
        self._close_below(shared)
        fd = self._open_folders[-1][1] if self._open_folders else self.top
        for name in names[shared:]:
            if name in self._attached and not self._open_folders:
                fd = os.dup(self._attached[name])
            else:
                fd = self._open(fd, name, safefs.LOCATE | os.O_DIRECTORY, path)
            self._open_folders.append((name, fd))
        return fd

    def at(self, path: str) -> tuple[int, str]:
        if path in self._attached:
            return self._attached[path], "."
        folder, _, name = path.rpartition("/")
        return self.folder(folder), name

    def look(self, path: str) -> FileState | None:
        found = self.status(path)
        return found and found[0]

    def status(self, path: str) -> tuple[FileState, os.stat_result] | None:
        try:
            found, target = self._status(*self.at(path), path)
        except Vanished:
            return None
        entry = describe(found)._replace(content=target)
        if self._unlocker:
            entry = entry._replace(mode=self._unlocker.modes.get(entry.inode, entry.mode))
        return entry, found

    def names(self, path: str) -> Iterator[str]:
        attached = {} if path else self._attached
        with self._opened(path, os.O_DIRECTORY) as fd, os.scandir(fd) as entries:
            yield from (entry.name for entry in entries if entry.name not in attached)
        yield from attached

    def statuses(self, path: str) -> Iterator[tuple[str, os.stat_result]]:
        """The name and `lstat` of each entry in the folder `path`."""
        attached = {} if path else self._attached
        yield from ((name, os.fstat(fd)) for name, fd in attached.items())
        with self._opened(path, os.O_DIRECTORY) as fd, os.scandir(fd) as entries:
            for entry in entries:
                if entry.name in attached:
                    continue
                try:
                    yield entry.name, entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    pass
                except PermissionError:
                    if status := self.status(join(path, entry.name)):
                        yield entry.name, status[1]

    def marks(self, path: str) -> int:
        with self._opened(path, 0) as fd:
            try:
                return opener.marks(fd)
            except PermissionError:
                return self._start_opener().marks(fd)

    @contextlib.contextmanager
    def file(self, path: str) -> Iterator[tuple[int, FileState]]:
        with self._opened(path, 0) as fd:
            entry = describe(os.fstat(fd))
            if entry.kind != FILE:
                raise Vanished(path)
            yield fd, entry

    def read(self, path: str, size: int) -> bytes:
        with self.file(path) as (fd, _):
            return b"".join(chunks(fd, size))

    def _status(self, folder: int, name: str, path: str) -> tuple[os.stat_result, str]:
        try:
            found = os.lstat(name, dir_fd=folder)
            return found, os.readlink(name, dir_fd=folder) if stat.S_ISLNK(found.st_mode) else ""
        except PermissionError:
            fd = self._open(folder, name, safefs.LOCATE, path)
        except OSError as error:
            raise _failure(error, path, (*_NOT_THERE, errno.EINVAL)) from None
        try:
            found = os.fstat(fd)
            return found, os.readlink("", dir_fd=fd) if stat.S_ISLNK(found.st_mode) else ""
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _opened(self, path: str, flags: int) -> Iterator[int]:
        folder, name = self.at(path)
        fd = self._open(folder, name or ".", flags | safefs.FILE, path)
        try:
            yield fd
        finally:
            os.close(fd)

    def _open(self, folder: int, name: str, flags: int, path: str) -> int:
        flags |= safefs.NO_LINK
        try:
            try:
                return os.open(name, flags, dir_fd=folder)
            except PermissionError:
                helper = self._unlocker or self._start_opener()
                return helper.open(folder, name, flags)
        except OSError as error:
            raise _failure(error, path, _NOT_THERE) from None

    def _start_opener(self) -> opener.Opener:
        self._opener = self._opener or opener.Opener()
        return self._opener

    def _close_below(self, depth: int) -> None:
        while len(self._open_folders) > depth:
            os.close(self._open_folders.pop()[1])


class _ModeUnlocker:
    """Opens files by changing their modes: restored for a file at once, for a folder on `close`.

    Unlike `opener`, it needs no user namespace, which the hosts that work on a copy often
    refuse.
    """

    def __init__(self) -> None:
        self.modes: dict[int, int] = {}
        """By inode, the real modes of the folders that are unlocked."""
        self._undo = contextlib.ExitStack()

    def open(self, folder: int, name: str, flags: int) -> int:
        if sys.platform == "linux":  # Elsewhere, `folder` was unlocked when it was opened.
            self._unlock(os.dup(folder), self._undo)
        with contextlib.suppress(PermissionError):
            return os.open(name, flags, dir_fd=folder)
        with contextlib.ExitStack() as soon:
            if sys.platform == "linux":
                self._unlock(os.open(name, safefs.LOCATE, dir_fd=folder), soon)
            else:
                found = os.lstat(name, dir_fd=folder)
                self._grant(found, name, os.dup(folder), soon)
            return os.open(name, flags, dir_fd=folder)

    def close(self) -> None:
        self._undo.close()

    def _unlock(self, fd: int, soon: contextlib.ExitStack) -> None:
        self._grant(os.fstat(fd), "", fd, soon)

    def _grant(self, found: os.stat_result, name: str, fd: int, soon: contextlib.ExitStack) -> None:
        """Give the owner access to `name` in the folder `fd`, or to `fd` itself. Takes over
        `fd`.
        """
        is_folder, mode = stat.S_ISDIR(found.st_mode), found.st_mode & 0o777
        wanted = mode | (0o500 if is_folder else 0o400)
        undo = self._undo if is_folder else soon
        if wanted == mode or not (is_folder or stat.S_ISREG(found.st_mode)):
            return os.close(fd)
        undo.callback(os.close, fd)
        _chmod(fd, name, wanted)
        undo.callback(_chmod, fd, name, mode)
        if is_folder:
            self.modes[found.st_ino] = mode


def _chmod(fd: int, name: str, mode: int) -> None:
    """Change the mode of `name` in the folder `fd`, or of `fd` itself, following no link."""
    with contextlib.suppress(FileNotFoundError):
        if name:
            os.chmod(name, mode, dir_fd=fd, follow_symlinks=False)
        else:
            os.chmod(proc.fd_path(fd), mode)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _failure(error: OSError, path: str, not_there: tuple[int, ...]) -> SandboxError:
    if error.errno in not_there:
        return Vanished(path)
    is_local = error.errno in (errno.EACCES, errno.EPERM, errno.EIO)
    return (Unreadable if is_local else SandboxError)(f"could not read {path!r}: {error.strerror}")


def describe(found: os.stat_result) -> FileState:
    kind = _KINDS.get(stat.S_IFMT(found.st_mode), SPECIAL)
    size = found.st_size if kind == FILE else 0
    times = found.st_mtime_ns, found.st_ctime_ns
    return FileState(kind, found.st_mode & 0o777, size, "", *times, found.st_ino)


def copy(source: int, target: int, size: int) -> int:
    """Copy at most `size` bytes, and return how many there were."""
    with open(target, "wb", closefd=False) as file:
        return sum(file.write(chunk) for chunk in chunks(source, size))


def chunks(fd: int, size: int) -> Iterator[bytes]:
    at = 0
    while at < size and (chunk := os.pread(fd, min(_CHUNK, size - at), at)):
        at += len(chunk)
        yield chunk
