"""The file jobs that write, in the guest. Each stays within the budget that the host gives it."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ringfence.guest.files import records, replacing
from ringfence.guest.files.outbound import attribute_names
from ringfence.guest.files.records import Record
from ringfence.guest.streams import write_all
from ringfence.safefs import folders

if TYPE_CHECKING:
    Space = tuple[int | None, int | None]  # the arguments of a `DiskBudget`

_BLOCK = 4096
_ENTRY_COST = 256  # An empty file isn't free.
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class DiskBudget:
    """`left` bytes, or no limit. Replacing a file changed after `since_ns` returns its space."""

    def __init__(self, left: int | None, since_ns: int | None) -> None:
        self._left = left
        self._since_ns = since_ns

    def take(self, size: int, name: str) -> None:
        if self._left is not None:
            self._left -= max(size + -size % _BLOCK, _ENTRY_COST)
            if self._left < 0:
                raise OSError(errno.ENOSPC, records.NO_ROOM, name)

    def fits(self, size: int) -> bool:
        return self._left is None or size + _BLOCK <= self._left

    def replace(self, name: str) -> None:
        if self._left is not None and self._since_ns is not None:
            with contextlib.suppress(OSError):
                found = os.stat(name)
                if stat.S_ISREG(found.st_mode) and found.st_ctime_ns >= self._since_ns:
                    self._left += found.st_blocks * 512

    def make_folder(self, name: str) -> None:
        os.mkdir(name, 0o700)
        self.take(os.lstat(name).st_blocks * 512, name)


def _incoming() -> Iterator[Record | memoryview]:
    reader = records.Reader()
    while data := os.read(0, records.CHUNK):
        yield from reader.feed(data)


def _content(entry: Record, items: Iterator[Any]) -> Iterator[memoryview]:
    left = entry.size
    while left:
        if (piece := next(items, None)) is None:  # This is how the host cancels.
            raise OSError(errno.ECANCELED, "", entry.name)
        left -= len(piece)
        yield piece


@contextlib.contextmanager
def _naming_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = records.NO_ROOM if error.errno in replacing.FULL else error.strerror
        raise OSError(error.errno, reason, name) from None


@contextlib.contextmanager
def _writing(fd: int, name: str) -> Iterator[int]:
    try:
        with _naming_in_errors(name):
            yield fd
    finally:
        os.close(fd)


def _make_parents(name: str) -> None:
    if parent := os.path.dirname(name):
        try:
            os.makedirs(parent, exist_ok=True)
        except FileExistsError:
            raise OSError(errno.ENOTDIR, "", name) from None


def put(space: Space) -> None:
    """Make what the records describe, over what is there."""
    budget, items = DiskBudget(*space), _incoming()
    locked: list[Record] = []  # new folders that their owner can't fill; the last may hold the next
    for entry in items:
        assert isinstance(entry, Record)
        name = entry.name
        while locked and not name.startswith(os.path.join(locked[-1].name, "")):
            _set_mode(locked.pop())
        _make_parents(name.rstrip("/") if entry.kind == records.FOLDER else name)
        if entry.kind == records.FOLDER:
            if not os.path.isdir(name):
                budget.make_folder(name)
                os.chmod(name, entry.mode | 0o700)
                locked += [entry] if ~entry.mode & 0o700 else []
        elif entry.kind == records.LINK:
            budget.take(0, name)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name)
            os.symlink(entry.link, name)
        else:
            fits_beside = budget.fits(entry.size) or not os.path.lexists(name)
            budget.replace(name)
            budget.take(entry.size, name)
            mode = entry.mode if entry.kind == records.FILE else None
            with _naming_in_errors(name):
                replacing.write(name, entry.size, _content(entry, items), mode, fits_beside)
    while locked:
        _set_mode(locked.pop())


def store(names: list[str], space: Space, prefix: str, attributes: dict[str, str]) -> None:
    """`put` the files `names`, and replace their extended attributes that begin with `prefix`."""
    put(space)
    for name in names:
        _set_attributes(name, prefix, attributes)
        # Watchers expect a write event, which inotify doesn't send for a link or rename.
        with contextlib.suppress(OSError, AttributeError):
            _touch_content(name)


def _touch_content(name: str) -> None:
    with _writing(folders.open_regular(name, os.O_WRONLY), name) as fd:
        if os.fstat(fd).st_size:
            os.posix_fallocate(fd, 0, 1)  # It changes nothing, and counts as a write.


def _set_attributes(name: str, prefix: str, attributes: dict[str, str]) -> None:
    for old in attribute_names(name):
        if old.startswith(prefix):
            os.removexattr(name, old)
    for key, value in attributes.items():
        try:
            if not hasattr(os, "setxattr"):
                raise OSError(errno.ENOTSUP, "")
            os.setxattr(name, prefix + key, os.fsencode(value))
        except OSError as error:
            unkept = error.errno == errno.ENOTSUP
            raise OSError(error.errno, records.NO_ATTRIBUTES if unkept else "", name) from None


def rename(source: str, target: str) -> None:
    os.lstat(source)
    _make_parents(target.rstrip("/"))
    os.rename(source, target)


def remove(path: str) -> None:
    folders.remove(_removable(path), folders.Names())


def _removable(path: str) -> str:
    """Return `path` if it can be removed whole, so that a refusal comes before anything is lost."""
    path = path.rstrip("/") or path
    found = os.lstat(path)
    is_workspace = os.path.samestat(found, os.stat("."))  # Not every back end mounts it.
    if is_workspace or (not stat.S_ISLNK(found.st_mode) and folders.Mounts(path).held):
        raise OSError(errno.EBUSY, records.MOUNTED, path)
    if os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EINVAL, "", path)
    parent = os.path.dirname(path) or "."
    if not os.access(parent, os.W_OK):
        read_only = os.statvfs(parent).f_flag & os.ST_RDONLY
        raise OSError(errno.EROFS if read_only else errno.EACCES, "", path)
    return path


def carry(source: str, target: str, space: Space) -> None:
    """Move what can't be renamed: copy it beside `target`, rename that, and remove `source`."""
    source, budget, names = _removable(source), DiskBudget(*space), folders.Names()
    copy = os.path.join(os.path.dirname(target.rstrip("/")), f".moving-{os.urandom(6).hex()}")
    try:
        try:
            _copy_tree(source, copy, budget, names)
            os.rename(copy, target)
        except OSError as error:
            name = error.filename if not str(error.filename).startswith(copy) else target
            raise OSError(error.errno, error.strerror, name) from None
    finally:
        with contextlib.suppress(OSError):
            folders.remove(copy, folders.Names())
    folders.remove(source, names)


def _copy_tree(source: str, copy: str, budget: DiskBudget, names: folders.Names) -> None:
    top = os.lstat(source)
    _copy(source, copy, top, budget)
    if not stat.S_ISDIR(top.st_mode):
        return
    filling = [(copy, top)]  # A folder's mode is set last, since it may deny writing.
    for name, found in folders.walk(source, names, ()):
        names.step()
        while len(filling) > name.count("/") + 1:
            _copy_details(*filling.pop())
        _copy(f"{source}/{name}", f"{copy}/{name}", found, budget)
        if stat.S_ISDIR(found.st_mode):
            filling.append((f"{copy}/{name}", found))
    while filling:
        _copy_details(*filling.pop())


def _copy(source: str, copy: str, found: os.stat_result, budget: DiskBudget) -> None:
    if stat.S_ISDIR(found.st_mode):
        return budget.make_folder(copy)
    budget.take(found.st_size if stat.S_ISREG(found.st_mode) else 0, source)
    if stat.S_ISLNK(found.st_mode):
        return os.symlink(os.readlink(source), copy)
    if stat.S_ISFIFO(found.st_mode):
        os.mkfifo(copy)
    else:
        old = folders.open_regular(source, os.O_RDONLY, follow=False)
        with _writing(os.open(copy, _NEW, 0o600), copy) as fd:
            _copy_start(old, fd, found.st_size)
        os.close(old)
    _copy_details(copy, found)


def _copy_start(old: int, new: int, size: int) -> None:
    done = 0
    while done < size and (data := os.pread(old, min(size - done, records.CHUNK), done)):
        write_all(new, data)
        done += len(data)


def _copy_details(copy: str, found: os.stat_result) -> None:
    os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
    os.chmod(copy, found.st_mode & 0o777)


class Mirror:
    """Makes the current folder equal to a tree of records, touching only what differs.

    The host has checked that each folder comes right before its content. `seen_at` is where the
    sandbox sees this folder: its mounts are spared, even if the view we write through lacks them.
    """

    def __init__(self, seen_at: str, space: Space) -> None:
        self._mounts = folders.Mounts(seen_at)
        self._budget = DiskBudget(*space)
        self._names = folders.Names()
        self._open: list[tuple[Record, set[bytes]]] = []  # with the names not yet accounted for

    def run(self) -> None:
        items = _incoming()
        next(items)
        self._open.append((Record(records.FOLDER, ""), set(self._names.take("."))))
        for entry in items:
            if not isinstance(entry, Record):
                continue  # the content of a file that is spared
            parent, _, base = entry.name.rpartition("/")
            while not f"/{parent}/".startswith(os.path.join("/", self._open[-1][0].name, "")):
                self._leave()
            if parent == self._open[-1][0].name:  # Otherwise it is in a folder that is spared.
                self._place(entry, os.fsencode(base), items)
        while self._open:
            self._leave()

    def _place(self, entry: Record, base: bytes, items: Iterator[Any]) -> None:
        name, extras, found = entry.name, self._open[-1][1], None
        if base in extras:
            extras.remove(base)
            self._names.give_back(base)
        held = name in self._mounts.held and entry.kind != records.FOLDER
        if held or name in self._mounts.foreign or entry.kind == records.UNSEEN:
            return
        with contextlib.suppress(FileNotFoundError):
            found = os.lstat(name)
        if entry.kind == records.FILE:
            return self._place_file(entry, found, _content(entry, items))
        if entry.kind == records.LINK:
            if not (found and stat.S_ISLNK(found.st_mode) and os.readlink(name) == entry.link):
                self._clear(name, found)
                self._budget.take(0, name)
                os.symlink(entry.link, name)
            return
        if found and stat.S_ISDIR(found.st_mode):
            folders.unlock(name, found, 0o700)
        else:
            self._clear(name, found)
            self._budget.make_folder(name)
        self._open.append((entry, set(self._names.take(name))))

    def _place_file(
        self, entry: Record, found: os.stat_result | None, content: Iterator[memoryview]
    ) -> None:
        name, old, alike, differing = entry.name, -1, 0, memoryview(b"")
        if found and stat.S_ISREG(found.st_mode) and found.st_size == entry.size:
            with contextlib.suppress(PermissionError):
                old = folders.open_regular(name, os.O_RDONLY, follow=False)
        if old >= 0:
            for differing in content:
                if not os.pread(old, len(differing), alike).startswith(differing):
                    break
                alike += len(differing)
            else:
                os.close(old)
                return _set_mode(entry)
        self._budget.take(entry.size, name)
        self._clear(name, found)
        with _writing(os.open(name, _NEW, 0o600), name) as fd:
            if old >= 0:
                _copy_start(old, fd, alike)
                os.close(old)
            write_all(fd, differing)
            for piece in content:
                write_all(fd, piece)
            os.fchmod(fd, entry.mode)
            os.utime(fd, ns=(entry.mtime_ns, entry.mtime_ns))

    def _clear(self, name: str, found: os.stat_result | None) -> None:
        if found:
            folders.remove(name, self._names, self._mounts)

    def _leave(self) -> None:
        entry, extras = self._open.pop()
        for base in extras:
            name = os.path.join(entry.name, self._names.give_back(base))
            found = os.lstat(name)
            # No snapshot holds a socket or a FIFO, so its absence there says nothing.
            if stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                self._clear(name, found)
        if entry.name:
            _set_mode(entry)


def _set_mode(entry: Record) -> None:
    if os.lstat(entry.name).st_mode & 0o777 != entry.mode:
        os.chmod(entry.name, entry.mode)
