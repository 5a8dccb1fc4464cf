"""Copies a tree on the host, following no link, and records the inode and ctime of each copy.

The source may be a folder that a sandbox can write. Files are reflinked where the file system
allows. Sockets, FIFOs and devices are left out.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import sys
import time
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

from ringfence.safefs import Closing, open_file, open_folder

STAND_IN_NS = 315_791_234 * 10**9
"""The mtime that identifies a stand-in, wherever in the copy it is moved."""

MAX_FILES = 500_000
MAX_BYTES = 8 << 30  # of those that can't be reflinked
MAX_DEPTH = 128

_FICLONE = 0x40049409
_CHUNK = 1 << 20
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_SLOWEST_CLOCK = 3  # seconds

Stamp = tuple[int, int]
"""A copy's inode and ctime. A sandbox can set any mtime, but every change moves the ctime."""

Manifest = dict[str, dict[str, Stamp | None]]
"""By relative folder and name, what was copied. None marks a path that is never a change."""


class TooLarge(Exception):
    def __init__(self, limit: int, unit: str) -> None:
        self.limit, self.unit = limit, unit


class Substitutions(NamedTuple):
    """Where a copy differs from its source. Each path is a real one in the source."""

    omitted: Container[str]
    """These get an empty stand-in."""
    links: Mapping[str, str]
    """These get a link with this text, which counts as a stand-in."""
    texts: Mapping[str, str]
    """These files get this content, and count as stand-ins."""
    contents: Mapping[str, bytes]
    """These files get this content, and count as copies."""
    suspects: Callable[[Iterable[str]], Iterable[str]]
    """Picks, from the names in a folder, those to put to `is_secret`."""
    is_secret: Callable[[str], bool]
    """Whether a path is to get an empty stand-in, though it is not in `omitted`."""


class TreeCopier:
    """The limits hold for all of its copies together. `owner` is the copies' uid and gid."""

    def __init__(self, substitutions: Substitutions, owner: tuple[int, int] | None) -> None:
        self._instead, self._owner = substitutions, owner
        self._files = self._bytes = self._latest = 0
        self._clones = sys.platform == "linux"
        self._top = ""
        self.at = ""
        """The real path that is being copied, for an error message."""
        self.links_out: list[tuple[str, str]] = []
        """The real path and the text of each link that is absolute, or climbs out of its copy."""

    def copy(self, source: str, target: str) -> Manifest:
        """Make the new folder `target` equal to `source`. Raises `TooLarge` or `OSError`."""
        self._top = self.at = source
        manifest: Manifest = {}
        os.makedirs(target, exist_ok=True)
        os.chmod(target, 0o700)  # It may have been a stand-in in another copy.
        with Closing(open_folder(source)) as old, Closing(open_folder(target)) as new:
            self._fill(old, new, "", manifest)
        return manifest

    def settle(self, folder: str) -> int:
        """Wait until any change gets a later ctime than the copies have, and return such a time.

        `folder` is ours and on their file system, whose clock may tick slowly.
        """
        deadline = time.monotonic() + _SLOWEST_CLOCK
        while True:
            os.utime(folder)
            if (now := os.stat(folder).st_ctime_ns) > self._latest or time.monotonic() > deadline:
                return now
            time.sleep(0.001)

    def _fill(self, source: int, target: int, folder: str, manifest: Manifest) -> Stamp:
        if folder.count("/") >= MAX_DEPTH:
            raise TooLarge(MAX_DEPTH, "levels of folders")
        stamps = manifest[folder] = {}
        with os.scandir(source) as scan:
            entries = list(scan)
        suspects = set(self._instead.suspects(entry.name for entry in entries))
        self._files += len(entries)
        if self._files > MAX_FILES:
            raise TooLarge(MAX_FILES, "files")
        for entry in entries:
            path = f"{folder}/{entry.name}" if folder else entry.name
            self.at = f"{self._top}/{path}"
            try:
                if entry.name in suspects and self._instead.is_secret(self.at):
                    stamps[entry.name] = None
                    _stand_in(target, entry)
                else:
                    stamps[entry.name] = self._entry(source, target, entry, path, manifest)
            except PermissionError:
                # The sandbox couldn't have read it either.
                stamps[entry.name] = None
                _stand_in(target, entry)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
        return self.finish(target, os.fstat(source))

    def _entry(
        self, source: int, target: int, entry: os.DirEntry[str], path: str, manifest: Manifest
    ) -> Stamp | None:
        name, real = entry.name, self.at
        if real in self._instead.omitted:
            _stand_in(target, entry)
            return None
        if real in self._instead.links:
            os.symlink(self._instead.links[real], name, dir_fd=target)
            _mark(target, name)
            return None
        if entry.is_symlink():
            return self._link(source, target, name)
        if entry.is_dir(follow_symlinks=False):
            with Closing(open_folder(name, source)) as old:
                os.mkdir(name, 0o700, dir_fd=target)
                with Closing(open_folder(name, target)) as new:
                    return self._fill(old, new, path, manifest)
        if not entry.is_file(follow_symlinks=False):
            return None
        with Closing(open_file(name, source)) as old:
            if not stat.S_ISREG((found := os.fstat(old)).st_mode):
                return None
            with Closing(open_file(name, target, os.O_WRONLY | os.O_CREAT | os.O_EXCL)) as new:
                if real in self._instead.texts:
                    os.write(new, os.fsencode(self._instead.texts[real]))
                elif real in self._instead.contents:
                    with open(new, "wb", closefd=False) as file:
                        file.write(self._instead.contents[real])
                elif found.st_size:
                    self._copy_content(old, new, found.st_size)
                stamp = self.finish(new, found)
        return None if real in self._instead.texts else stamp

    def _link(self, source: int, target: int, name: str) -> Stamp:
        found = os.lstat(name, dir_fd=source)
        os.symlink(text := os.readlink(name, dir_fd=source), name, dir_fd=target)
        if text.startswith("/") or text.count("..") > self.at.count("/", len(self._top) + 1):
            self.links_out.append((self.at, text))
        if self._owner:
            os.chown(name, *self._owner, dir_fd=target, follow_symlinks=False)
        times = found.st_atime_ns, found.st_mtime_ns
        os.utime(name, ns=times, dir_fd=target, follow_symlinks=False)
        return self._stamp(os.lstat(name, dir_fd=target))

    def _copy_content(self, source: int, target: int, size: int) -> None:
        if self._clones:
            try:
                fcntl.ioctl(target, _FICLONE, source)
            except OSError:
                self._clones = False
            else:
                return
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise TooLarge(MAX_BYTES, "bytes")
        # It is missing on some systems, and refused between some file systems.
        with contextlib.suppress(OSError, AttributeError):
            while size and (count := os.copy_file_range(source, target, size)):
                size -= count
        if size:
            with open(target, "wb", closefd=False) as file:
                while size and (data := os.read(source, min(size, _CHUNK))):
                    size -= file.write(data)

    def finish(self, fd: int, like: os.stat_result) -> Stamp:
        """Give a copy its owner, and the mode and times of `like`."""
        if self._owner:
            os.fchown(fd, *self._owner)
        os.fchmod(fd, like.st_mode & 0o777)
        os.utime(fd, ns=(like.st_atime_ns, like.st_mtime_ns))
        return self._stamp(os.fstat(fd))

    def _stamp(self, found: os.stat_result) -> Stamp:
        self._latest = max(self._latest, found.st_ctime_ns)
        return found.st_ino, found.st_ctime_ns


def _stand_in(target: int, entry: os.DirEntry[str]) -> None:
    with contextlib.suppress(FileExistsError):
        if entry.is_dir(follow_symlinks=False):
            os.mkdir(entry.name, 0o555, dir_fd=target)
        else:
            os.close(os.open(entry.name, os.O_CREAT | os.O_EXCL, 0, dir_fd=target))
        _mark(target, entry.name)


def _mark(folder: int, name: str) -> None:
    os.utime(name, ns=(STAND_IN_NS, STAND_IN_NS), dir_fd=folder, follow_symlinks=False)
