"""Reads beneath a directory descriptor, a name at a time, following no link."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from typing import Self

from ringfence.errors import SandboxError
from ringfence.git import index as gitindex
from ringfence.safefs import opener
from ringfence.safefs.modes import Keys
from ringfence.workspace.edits import FILE, FOLDER, GIT, LINK, SPECIAL, Edit, Entry, is_in_git, join

_CHUNK = 1 << 20
_LOCATE = getattr(os, "O_PATH", os.O_RDONLY)
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
_KINDS = {stat.S_IFREG: FILE, stat.S_IFLNK: LINK, stat.S_IFDIR: FOLDER}


class Vanished(SandboxError):
    """What was at a path a moment ago is gone, or is now something else."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path!r} keeps changing; stop what writes to it, and try again")


class Moved(SandboxError):
    """A workspace is no longer at its path."""


class Unreadable(SandboxError):
    """One path can't be read, though others may be."""


class Tree:
    """Owns `top`. Open one for each operation: it remembers the folders that it last passed.

    With `unlocks`, the files are ours, and modes that shut us out may be changed for a while.
    """

    def __init__(self, top: int, *, unlocks: bool = False) -> None:
        self.top = top
        self._git: int | None = None
        self.root = ""
        self.git_folder: str | None = None
        self._keys = Keys() if unlocks else None
        self._trail: list[tuple[str, int]] = []
        self._opener: opener.Opener | None = None

    @classmethod
    def of_workspace(cls, root: str, git_folder: str | None = None) -> Self:
        """Both are real paths, so a link in one has been put there since.

        The tree's `git_folder` is None if that folder is gone.
        """
        with cls(os.open("/", _LOCATE)) as everything, contextlib.ExitStack() as undo:
            try:
                tree = cls(os.dup(everything.folder(root.strip("/"))))
            except Vanished:
                raise Moved(f"the workspace {root} was moved or removed") from None
            undo.push(tree)
            tree.root = root
            with contextlib.suppress(Vanished):
                if git_folder:
                    tree.graft(everything.folder(git_folder.strip("/")))
                    tree.git_folder = git_folder
            undo.pop_all()
            return tree

    def graft(self, folder: int) -> None:
        """Show `folder` as `.git`, in place of what has that name. Call it first, and once."""
        self._git = os.dup(folder)

    def real(self, path: str) -> str:
        """Where `path` is on the host, for a tree from `of_workspace`."""
        if self.git_folder and is_in_git(path):
            return self.git_folder + path.removeprefix(GIT)
        return os.path.join(self.root, path) if path else self.root

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._retreat(0)
        os.close(self.top)
        if self._git is not None:
            os.close(self._git)
        if self._opener:
            self._opener.close()
        if self._keys:
            self._keys.close()

    def folder(self, path: str) -> int:
        """A descriptor that is good until the next call."""
        names = path.split("/") if path else []
        shared = 0
        while shared < min(len(names), len(self._trail)):
            if self._trail[shared][0] != names[shared]:
                break
            shared += 1
        self._retreat(shared)
        fd = self._trail[-1][1] if self._trail else self.top
        for name in names[shared:]:
            if self._git is not None and name == GIT and not self._trail:
                fd = os.dup(self._git)
            else:
                fd = self._open(fd, name, _LOCATE | os.O_DIRECTORY, path)
            self._trail.append((name, fd))
        return fd

    def at(self, path: str) -> tuple[int, str]:
        if self._git is not None and path == GIT:
            return self._git, "."
        folder, _, name = path.rpartition("/")
        return self.folder(folder), name

    def look(self, path: str) -> Entry | None:
        found = self.status(path)
        return found and found[0]

    def status(self, path: str) -> tuple[Entry, os.stat_result] | None:
        try:
            found, target = self._status(*self.at(path), path)
        except Vanished:
            return None
        entry = describe(found)._replace(content=target)
        if self._keys:
            entry = entry._replace(mode=self._keys.modes.get(entry.inode, entry.mode))
        return entry, found

    def names(self, path: str) -> Iterator[str]:
        grafted = self._grafted(path)
        with self._opened(path, os.O_DIRECTORY) as fd, os.scandir(fd) as entries:
            yield from (entry.name for entry in entries if entry.name not in grafted)
        yield from grafted

    def statuses(self, path: str) -> Iterator[tuple[str, os.stat_result]]:
        """What is in a folder, by name."""
        grafted = self._grafted(path)
        yield from ((name, os.fstat(fd)) for name, fd in grafted.items())
        with self._opened(path, os.O_DIRECTORY) as fd, os.scandir(fd) as entries:
            for entry in entries:
                if entry.name in grafted:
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
    def file(self, path: str) -> Iterator[tuple[int, Entry]]:
        with self._opened(path, 0) as fd:
            entry = describe(os.fstat(fd))
            if entry.kind != FILE:
                raise Vanished(path)
            yield fd, entry

    def read(self, path: str, size: int) -> bytes:
        with self.file(path) as (fd, _):
            return b"".join(_chunks(fd, size))

    def identify(self, path: str, entry: Entry) -> Entry:
        """`entry` with its content filled in."""
        if entry.kind != FILE or entry.content:
            return entry
        with self.file(path) as (fd, _):
            return entry._replace(content=digest(fd, entry.size, path))

    def holds(self, path: str, entry: Entry | None, wanted: Entry | None) -> bool:
        """Whether `entry`, which is at `path`, equals `wanted`, whose content is known."""
        if entry is None or wanted is None:
            return entry is wanted
        return may_match(path, entry, wanted) and (
            self.identify(path, entry).content == wanted.content
        )

    def _grafted(self, folder: str) -> dict[str, int]:
        return {} if folder or self._git is None else {GIT: self._git}

    def _status(self, folder: int, name: str, path: str) -> tuple[os.stat_result, str]:
        try:
            found = os.lstat(name, dir_fd=folder)
            return found, os.readlink(name, dir_fd=folder) if stat.S_ISLNK(found.st_mode) else ""
        except PermissionError:
            fd = self._open(folder, name, _LOCATE, path)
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
        # Without O_NONBLOCK, a FIFO put in a file's place would hold us for good.
        fd = self._open(folder, name or ".", flags | os.O_NONBLOCK | os.O_NOCTTY, path)
        try:
            yield fd
        finally:
            os.close(fd)

    def _open(self, folder: int, name: str, flags: int, path: str) -> int:
        try:
            try:
                return os.open(name, flags | os.O_NOFOLLOW, dir_fd=folder)
            except PermissionError:
                helper = self._keys or self._start_opener()
                return helper.open(folder, name, flags | os.O_NOFOLLOW)
        except OSError as error:
            raise _failure(error, path, _NOT_THERE) from None

    def _start_opener(self) -> opener.Opener:
        self._opener = self._opener or opener.Opener()
        return self._opener

    def _retreat(self, depth: int) -> None:
        while len(self._trail) > depth:
            os.close(self._trail.pop()[1])


def identity(root: str) -> str:
    """What tells the folder at this real path from others, wherever it is moved; "" if unknown.

    An inode alone is handed out again, and a device's number may change when the host restarts.
    """
    from ringfence.linux.calls import birth_time

    with contextlib.suppress(SandboxError), Tree.of_workspace(root) as tree:
        if born := birth_time(tree.top, "."):
            return f"{os.fstat(tree.top).st_ino}:{born}"
    return ""


def _failure(error: OSError, path: str, not_there: tuple[int, ...]) -> SandboxError:
    if error.errno in not_there:
        return Vanished(path)
    is_local = error.errno in (errno.EACCES, errno.EPERM, errno.EIO)
    return (Unreadable if is_local else SandboxError)(f"could not read {path!r}: {error.strerror}")


def describe(found: os.stat_result) -> Entry:
    kind = _KINDS.get(stat.S_IFMT(found.st_mode), SPECIAL)
    size = found.st_size if kind == FILE else 0
    times = found.st_mtime_ns, found.st_ctime_ns
    return Entry(kind, found.st_mode & 0o777, size, "", *times, found.st_ino)


def may_match(path: str, one: Entry, other: Entry) -> bool:
    """False if the two differ in a way that shows without reading them."""
    if one.kind != other.kind:
        return False
    by_content = one.kind != FILE or gitindex.is_index(path)
    return by_content or (one.mode, one.size) == (other.mode, other.size)


def digest(fd: int, size: int, path: str) -> str:
    if gitindex.is_index(path) and size <= gitindex.MAX_SIZE:
        return gitindex.digest(b"".join(_chunks(fd, size)))
    summed = hashlib.sha256()
    for chunk in _chunks(fd, size):
        summed.update(chunk)
    return summed.hexdigest()


def rewrite(edit: Edit, data: bytes) -> None:
    """Make `edit`, which has a new file, bring `data` in place of the layer's contents."""
    assert edit.new
    is_index = gitindex.is_index(edit.path) and len(data) <= gitindex.MAX_SIZE
    content = gitindex.digest(data) if is_index else hashlib.sha256(data).hexdigest()
    edit.written, edit.data = edit.written or edit.new, data
    edit.new = edit.new._replace(size=len(data), content=content)


def copy(source: int, target: int, size: int) -> int:
    """Copy at most `size` bytes, and return how many there were."""
    with open(target, "wb", closefd=False) as file:
        return sum(file.write(chunk) for chunk in _chunks(source, size))


def _chunks(fd: int, size: int) -> Iterator[bytes]:
    at = 0
    while at < size and (chunk := os.pread(fd, min(_CHUNK, size - at), at)):
        at += len(chunk)
        yield chunk
