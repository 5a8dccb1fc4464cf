"""Copies a host's folder for a back end that has no overlay, and notes what it copied."""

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

from ringfence import credential_names
from ringfence.errors import PolicyError, SandboxError
from ringfence.git.shown import ShownFile
from ringfence.policy import format_size
from ringfence.safefs.listing import STAND_IN_NS

MAX_FILES = 500_000
MAX_BYTES = 8 << 30  # of those that can't be reflinked
MAX_DEPTH = 128

_FICLONE = 0x40049409
_CHUNK = 1 << 20
_SOURCE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_FOLDER = os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_SLOWEST_CLOCK = 3  # seconds
COPY_LESS = "name a smaller folder, or `hide` what is not needed"
OTHER_WAYS = 'name a smaller folder, `hide` what is not needed, or use workspace_mode="write"'

Stamp = tuple[int, int]
"""A copy's inode and ctime. A sandbox can set any mtime, but every change moves the ctime."""

Manifest = dict[str, dict[str, Stamp | None]]
"""By relative folder and name, what was copied. None marks a path that is never a change."""


class Replica(NamedTuple):
    """A whole copy of a workspace. Whoever gets it closes `fd`."""

    fd: int
    manifest: Manifest
    git_files: tuple[ShownFile, ...] = ()

    def stand_ins(self) -> list[str]:
        """The relative paths that aren't copies of the host's."""
        return [
            os.path.join(folder, name)
            for folder, stamps in self.manifest.items()
            for name, stamp in stamps.items()
            if stamp is None
        ]


class Copier:
    """Each path here is a real one on the host.

    Those in `omitted` get an empty stand-in, or git would take them to be deleted. In place of the
    keys of `links` come links, and the files in `texts` get that content. `advice` ends an error.
    `git_files` take the place of the host's, and count as copies. `is_secret` judges what is named
    like a credential, since the user may have made it after `omitted` was worked out.
    """

    def __init__(
        self,
        omitted: Container[str],
        links: Mapping[str, str],
        texts: Mapping[str, str],
        owner: tuple[int, int] | None,
        advice: str,
        git_files: Iterable[ShownFile] = (),
        is_secret: Callable[[str], bool] = lambda path: False,
    ) -> None:
        self._is_secret = is_secret
        self._git_files = {file.path: file.data for file in git_files}
        self._omitted, self._links, self._texts, self._owner = omitted, links, texts, owner
        self._advice = advice
        self._files = self._bytes = self._latest = 0
        self._clones = sys.platform == "linux"
        self._top = self._at = ""
        self.links_out: list[tuple[str, str]] = []
        """The real path and the text of each link that is absolute, or climbs out of its copy."""

    def copy(self, source: str, target: str) -> Manifest:
        """Make the new folder `target` equal to `source`."""
        self._top = self._at = source
        manifest: Manifest = {}
        try:
            os.makedirs(target, exist_ok=True)
            os.chmod(target, 0o700)  # It may have been a stand-in in another copy.
            with _Opened(source, _FOLDER) as old, _Opened(target, _FOLDER) as new:
                self._fill(old, new, "", manifest)
        except OSError as error:
            fix = "make room in the state folder, or set XDG_STATE_HOME"
            raise SandboxError(
                f"workspace: this back end works on a copy, and could not copy {self._at!r} "
                f"({error.strerror}); {fix if error.errno == errno.ENOSPC else self._advice}"
            ) from None
        return manifest

    def refresh_index(self, checkout: tuple[str, str], copy: str) -> Stamp | None:
        """Make the index at `copy` vouch for the copied files, and return its new stamp.

        `checkout` is the host's folder and its copy. Git would take each file to be changed, and
        some commands, such as `sparse-checkout`, don't look again.
        """
        from ringfence.git import index

        tops = [os.fsencode(f"{top}/") for top in checkout]

        def look(name: bytes) -> tuple[os.stat_result, os.stat_result] | None:
            try:
                return (
                    None if b"../" in name else (os.lstat(tops[0] + name), os.lstat(tops[1] + name))
                )
            except OSError:
                return None

        with contextlib.suppress(OSError, ValueError), _Opened(copy, _SOURCE | os.O_RDWR) as fd:
            found = os.fstat(fd)
            data = index.restat(os.pread(fd, min(found.st_size, index.MAX_SIZE + 1), 0), look)
            with open(fd, "wb", closefd=False) as file:
                file.write(data)
            return self._finish(fd, found)
        return None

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
            raise self._too_big(f"{MAX_DEPTH} levels of folders")
        stamps = manifest[folder] = {}
        with os.scandir(source) as scan:
            entries = list(scan)
        suspects = set(credential_names.candidates(entry.name for entry in entries))
        self._files += len(entries)
        if self._files > MAX_FILES:
            raise self._too_big(f"{MAX_FILES:,} files")
        for entry in entries:
            path = f"{folder}/{entry.name}" if folder else entry.name
            self._at = f"{self._top}/{path}"
            try:
                if entry.name in suspects and self._is_secret(self._at):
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
        return self._finish(target, os.fstat(source))

    def _entry(
        self, source: int, target: int, entry: os.DirEntry[str], path: str, manifest: Manifest
    ) -> Stamp | None:
        name, real = entry.name, self._at
        if real in self._omitted:
            _stand_in(target, entry)
            return None
        if real in self._links:
            os.symlink(self._links[real], name, dir_fd=target)
            _mark(target, name)
            return None
        if entry.is_symlink():
            return self._link(source, target, name)
        if entry.is_dir(follow_symlinks=False):
            with _Opened(name, _FOLDER, source) as old:
                os.mkdir(name, 0o700, dir_fd=target)
                with _Opened(name, _FOLDER, target) as new:
                    return self._fill(old, new, path, manifest)
        if not entry.is_file(follow_symlinks=False):
            return None
        with _Opened(name, _SOURCE, source) as old:
            if not stat.S_ISREG((found := os.fstat(old)).st_mode):
                return None
            with _Opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, target) as new:
                if real in self._texts:
                    os.write(new, os.fsencode(self._texts[real]))
                elif real in self._git_files:
                    with open(new, "wb", closefd=False) as file:
                        file.write(self._git_files[real])
                elif found.st_size:
                    self._pour(old, new, found.st_size)
                stamp = self._finish(new, found)
        return None if real in self._texts else stamp

    def _link(self, source: int, target: int, name: str) -> Stamp:
        found = os.lstat(name, dir_fd=source)
        os.symlink(text := os.readlink(name, dir_fd=source), name, dir_fd=target)
        if text.startswith("/") or text.count("..") > self._at.count("/", len(self._top) + 1):
            self.links_out.append((self._at, text))
        if self._owner:
            os.chown(name, *self._owner, dir_fd=target, follow_symlinks=False)
        times = found.st_atime_ns, found.st_mtime_ns
        os.utime(name, ns=times, dir_fd=target, follow_symlinks=False)
        return self._stamp(os.lstat(name, dir_fd=target))

    def _pour(self, source: int, target: int, size: int) -> None:
        if self._clones:
            try:
                fcntl.ioctl(target, _FICLONE, source)
            except OSError:
                self._clones = False
            else:
                return
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise self._too_big(format_size(MAX_BYTES))
        # It is missing on some systems, and refused between some file systems.
        with contextlib.suppress(OSError, AttributeError):
            while size and (count := os.copy_file_range(source, target, size)):
                size -= count
        if size:
            with open(target, "wb", closefd=False) as file:
                while size and (data := os.read(source, min(size, _CHUNK))):
                    size -= file.write(data)

    def _finish(self, fd: int, like: os.stat_result) -> Stamp:
        if self._owner:
            os.fchown(fd, *self._owner)
        os.fchmod(fd, like.st_mode & 0o777)
        os.utime(fd, ns=(like.st_atime_ns, like.st_mtime_ns))
        return self._stamp(os.fstat(fd))

    def _stamp(self, found: os.stat_result) -> Stamp:
        self._latest = max(self._latest, found.st_ctime_ns)
        return found.st_ino, found.st_ctime_ns

    def _too_big(self, limit: str) -> PolicyError:
        return PolicyError(
            f"workspace: this back end works on a copy, and {self._top!r} has more than {limit}; "
            f"{self._advice}"
        )


def _stand_in(target: int, entry: os.DirEntry[str]) -> None:
    with contextlib.suppress(FileExistsError):
        if entry.is_dir(follow_symlinks=False):
            os.mkdir(entry.name, 0o555, dir_fd=target)
        else:
            os.close(os.open(entry.name, os.O_CREAT | os.O_EXCL, 0, dir_fd=target))
        _mark(target, entry.name)


def _mark(folder: int, name: str) -> None:
    os.utime(name, ns=(STAND_IN_NS, STAND_IN_NS), dir_fd=folder, follow_symlinks=False)


class _Opened:
    """A descriptor for a `with` block. A generator would cost more than the system call."""

    def __init__(self, name: str, flags: int, folder: int | None = None) -> None:
        self._fd = os.open(name, flags, 0o600, dir_fd=folder)

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)
