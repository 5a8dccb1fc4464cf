"""Puts a downloaded tree on the host: whole or not at all, and never through a link.

The tree is built in a private folder and then renamed into place. Every call works beneath a
descriptor, since the destination may be a folder that a sandbox can write. Links that lead out
of the tree are deleted before the renaming.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Collection, Iterator, Sequence

from ringfence import safefs
from ringfence.guest.files import records
from ringfence.guest.files.records import Record
from ringfence.guest.streams import write_all
from ringfence.paths import within
from ringfence.result import Denial

_ZEROS = bytes(records.CHUNK)
_LEAST_HOLE = 4096
MAX_LINK_BYTES = 64 << 20  # in the paths and texts of all links


class Download:
    """Takes what a `RecordChecker` has passed. Every method may block; always call `close`."""

    def __init__(
        self, destination: str, sources: Sequence[str] = (), named: Collection[str] = ()
    ) -> None:
        """`sources` are the tree's absolute paths inside. The `named` links may lead anywhere."""
        self.held_back: list[str] = []
        self._sources, self._named = sources, named
        self._links: dict[str, str] = {}
        self._link_bytes_left = MAX_LINK_BYTES
        self._destination = self._anchor_path = destination
        self._name = f".ringfence-{os.urandom(6).hex()}"
        self._anchor = self._stage = self._file = -1
        self._folders: list[tuple[int, int | None]] = []  # being filled, with their final modes
        self._base = 0  # how many of them lie above the tree's entries
        self._size = 0
        self._moved: list[tuple[tuple[str, ...], str | None]] = []  # with what was there before

    def add(self, item: Record | memoryview) -> None:
        if isinstance(item, Record):
            self._end_file()
            with self._naming_in_errors(item.name):
                self._add(item)
        elif len(item) >= _LEAST_HOLE and _ZEROS.startswith(item):
            os.lseek(self._file, len(item), os.SEEK_CUR)
        else:
            with self._naming_in_errors(""):
                write_all(self._file, item)

    def finish(self) -> None:
        self._end_file()
        if self._links:
            self._leave(self._base)
            self._hold_back(self._folders[-1][0])
        self._leave(1)
        try:
            self._merge(self._folders[0][0], self._anchor, ())
        except BaseException:
            self._undo()
            raise

    def close(self) -> None:
        try:
            if self._stage >= 0:
                safefs.remove(self._name, self._anchor)
        finally:
            for fd in (self._file, self._stage, self._anchor, *(fd for fd, _ in self._folders)):
                if fd >= 0:
                    os.close(fd)

    @contextlib.contextmanager
    def _naming_in_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = os.path.join(self._destination, name) if name else self._destination
            raise OSError(error.errno, error.strerror, path) from None

    def _begin(self, top: Record) -> str | None:
        """Create the private folder in the nearest existing folder at or above the destination.

        Returns the name for the tree's top, or None if the top merges into that existing folder.
        """
        path, missing = os.path.abspath(self._destination), list[str]()
        if os.path.islink(path):
            if top.kind == records.FOLDER:
                raise OSError(errno.ELOOP, "It is a link; name the folder itself")
        elif os.path.isdir(path) and top.kind == records.FILE:
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        while not os.path.exists(path) or not (missing or stat.S_ISDIR(os.lstat(path).st_mode)):
            if missing and os.path.lexists(path):
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
            path, name = os.path.split(path)
            missing.append(name)
        self._anchor_path = path
        # The caller may name a link above the destination, but not the destination itself.
        flags = safefs.FOLDER & ~safefs.NO_LINK if missing else safefs.FOLDER
        self._anchor = os.open(path, flags)
        os.mkdir(self._name, 0o700, dir_fd=self._anchor)
        self._stage = safefs.open_folder(self._name, self._anchor)
        self._enter("new", self._stage, None)
        for name in reversed(missing[1:]):
            self._enter(name, self._folders[-1][0], None)
        self._base = len(missing) + 1
        return missing[0] if missing else None

    def _add(self, entry: Record) -> None:
        if entry.name:
            self._leave(self._base + entry.name.count("/"))
            name = os.path.basename(entry.name)
        elif (top := self._begin(entry)) is None:
            return
        else:
            name = top
        parent = self._folders[-1][0]
        if entry.kind == records.FOLDER:
            self._enter(name, parent, entry.mode)
        elif entry.kind == records.LINK:
            self._link_bytes_left -= len(entry.name) + len(entry.link)
            if self._link_bytes_left < 0:
                raise OSError(errno.E2BIG, records.TOO_MANY)
            text = self._links[entry.name] = self._relocated(entry)
            os.symlink(text, name, dir_fd=parent)
        elif entry.kind == records.FILE:
            if entry.size > records.CHUNK:
                disk = os.fstatvfs(parent)
                if disk.f_blocks and entry.size > disk.f_bavail * disk.f_frsize:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            self._size = entry.size
            os.fchmod(self._file, entry.mode)

    def _relocated(self, link: Record) -> str:
        """An absolute link within the tree is made relative, so that it leads to the copy."""
        for source in self._sources if ".." not in link.link.split("/") else ():
            if within(link.link, source) and link.name not in self._named:
                return os.path.relpath(link.link, os.path.dirname(f"{source}/{link.name}"))
        return link.link

    def _hold_back(self, top: int) -> None:
        from ringfence.plan.protected import is_protected
        from ringfence.workspace.links import Resolver, read_link

        root = os.path.realpath(self._destination)

        def staged(path: str) -> int:
            try:
                return stat.S_IFMT(os.lstat(path, dir_fd=top).st_mode)
            except OSError:
                return 0

        def lookup(path: str) -> list[str | None]:
            now = read_link(f"{root}/{path}")
            if path in self._links:  # If it is held back, what it would have replaced stays.
                return [self._links[path], *filter(None, [now])]
            return [None if staged(path) else now]

        def is_venv(folder: str) -> bool:
            return staged(os.path.join(folder, "pyvenv.cfg")) == stat.S_IFREG

        held = Resolver(root, lookup).leaving(self._links, is_protected, is_venv)
        self.held_back = sorted(held.difference(self._named))
        for path in self.held_back:
            above, name = os.path.split(path)
            with safefs.folder_at(top, above) as folder:
                mode = stat.S_IMODE(os.fstat(folder).st_mode)
                os.fchmod(folder, 0o700)
                os.unlink(name, dir_fd=folder)
                os.fchmod(folder, mode)

    def _enter(self, name: str, parent: int, mode: int | None) -> None:
        os.mkdir(name, dir_fd=parent)
        self._folders.append((safefs.open_folder(name, parent), mode))

    def _leave(self, depth: int) -> None:
        while len(self._folders) > depth:
            fd, mode = self._folders.pop()
            try:
                if mode is not None:
                    # The owner keeps access, or a later chmod would have to go by name.
                    os.fchmod(fd, mode | 0o500)
            finally:
                os.close(fd)

    def _end_file(self) -> None:
        if self._file >= 0:
            os.ftruncate(self._file, self._size)  # It may end in a hole.
            fd, self._file = self._file, -1
            os.close(fd)

    def _merge(self, new: int, old: int, above: tuple[str, ...]) -> None:
        os.fchmod(new, 0o700)
        for name in os.listdir(new):
            parts = (*above, name)
            is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=new).st_mode)
            try:
                there = stat.S_IFMT(os.lstat(name, dir_fd=old).st_mode)
            except FileNotFoundError:
                there = 0
            if is_folder and there == stat.S_IFDIR:
                with (
                    safefs.folder_at(new, name) as inner_new,
                    safefs.folder_at(old, name) as inner_old,
                ):
                    self._merge(inner_new, inner_old, parts)
                continue
            try:
                if there == stat.S_IFDIR or (is_folder and there not in (0, stat.S_IFLNK)):
                    number = errno.ENOTDIR if is_folder else errno.EISDIR
                    raise OSError(number, os.strerror(number))
                if there not in (0, stat.S_IFREG, stat.S_IFLNK):
                    raise OSError(errno.EINVAL, records.NOT_REGULAR)
                self._moved.append((parts, self._keep(name, old, is_folder) if there else None))
                _move(name, new, old)
            except OSError as error:
                path = os.path.join(self._anchor_path, *parts)
                raise OSError(error.errno, error.strerror, path) from None

    def _keep(self, name: str, old: int, make_way: bool) -> str:
        """Keep what is about to be replaced: in place if possible, so that it is never missing."""
        kept = str(len(self._moved))
        if not make_way:
            with contextlib.suppress(OSError):
                os.link(name, kept, src_dir_fd=old, dst_dir_fd=self._stage, follow_symlinks=False)
                return kept
        os.rename(name, kept, src_dir_fd=old, dst_dir_fd=self._stage)
        return kept

    def _undo(self) -> None:
        for (*above, name), kept in reversed(self._moved):
            with (
                contextlib.suppress(OSError),
                safefs.folder_at(self._anchor, "/".join(above)) as folder,
            ):
                with contextlib.suppress(FileNotFoundError):
                    if kept is None or stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                        safefs.remove(name, folder)
                if kept is not None:
                    os.rename(kept, name, src_dir_fd=self._stage, dst_dir_fd=folder)


def held_back_denial(paths: list[str]) -> Denial:
    from ringfence.workspace.edits import naming

    fix = "it leads out of the download; if you trust where to, name it in `links`"
    return Denial("link", paths[0] if len(paths) == 1 else naming(paths), fix)


def _move(name: str, source: int, target: int) -> None:
    mode = os.lstat(name, dir_fd=source).st_mode
    if not stat.S_ISDIR(mode) or mode & 0o200:
        return os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
    with safefs.folder_at(source, name) as folder:
        os.fchmod(folder, 0o700)  # Moving a folder rewrites its `..`.
        os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
        os.fchmod(folder, mode & 0o777)
