"""The host's folders as a sandbox sees them, for the work that a worker does on its behalf.

A path is walked a name at a time beneath a preopened folder, as wasmtime does it: a link is
followed by reading it, and one that is absolute or climbs out is refused.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ringfence import safefs
from ringfence.backends.wasm.messages import Mount
from ringfence.linux import proc

if sys.platform == "win32":
    from ringfence.platform import windows_dir_fd as os
else:
    import os

_MAX_LINKS = 40
_FOLDER = safefs.LOCATE | os.O_DIRECTORY


class Spot(NamedTuple):
    """A name in an open folder. Use it only with calls that follow no link."""

    folder: int
    name: str
    path: str  # inside, with no link left in it
    mount: Mount


class View:
    def __init__(self, mounts: list[Mount], cwd: str) -> None:
        self.mounts, self.cwd = mounts, cwd
        self._held = contextlib.ExitStack()
        self._tops: dict[Mount, int] = {}

    def close(self) -> None:
        self._held.close()

    def host_path(self, mount: Mount) -> str:
        """A path for wasmtime to open, which leads to the folder that the policy named."""
        return self._pin(self._top(mount)) if mount.identity else mount.host

    def enter(self, path: str) -> Mount:
        """The folder at `path`, to be preopened on its own."""
        with self.locate(path) as spot:
            fd = os.open(spot.name, _FOLDER, dir_fd=spot.folder)
        self._held.callback(os.close, fd)
        return Mount(self._pin(fd), spot.path, spot.mount.writable)

    def read(self, path: str, most: int, *, noexec: bool) -> bytes:
        with self.locate(path) as spot:
            if noexec and spot.mount.writable:
                os.lstat(spot.name, dir_fd=spot.folder)
                raise _error(errno.EACCES, path)
            fd = os.open(spot.name, os.O_RDONLY | safefs.FILE, dir_fd=spot.folder)
        try:
            if not stat.S_ISREG((found := os.fstat(fd)).st_mode):
                raise _error(errno.EISDIR if stat.S_ISDIR(found.st_mode) else errno.EINVAL, path)
            if found.st_size > most:
                raise _error(errno.EFBIG, path)
            with open(fd, "rb", closefd=False) as file:
                return file.read(found.st_size)
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def locate(self, path: str, *, follow: bool = True, writes: bool = False) -> Iterator[Spot]:
        """An `OSError` in the block is given `path` as its file's name."""
        opened: list[tuple[int, str]] = []
        try:
            spot = self._walk(path, follow or path.endswith("/"), opened)
            if writes and not spot.mount.writable:
                raise _error(errno.EROFS, path)
            yield spot
        except OSError as error:
            raise _error(error.errno or errno.EIO, path) from None
        finally:
            for fd, _ in opened:
                os.close(fd)

    def _walk(self, path: str, follow: bool, opened: list[tuple[int, str]]) -> Spot:
        mount, left = self._mount_of(_names(posixpath.join(self.cwd, path)))
        top, links, name = self._top(mount), 0, "."
        left.reverse()
        while left:
            name, folder = left.pop(), opened[-1][0] if opened else top
            if name == "..":
                if not opened:
                    raise _error(errno.EPERM, path)
                os.close(opened.pop()[0])
            elif (left or follow) and (text := _link_text(name, folder)):
                if (links := links + 1) > _MAX_LINKS or text.startswith("/"):
                    raise _error(errno.ELOOP if links > _MAX_LINKS else errno.EPERM, path)
                left += reversed(_names(text))
            elif left:
                opened.append((os.open(name, _FOLDER, dir_fd=folder), name))
            else:
                break
            name = "."
        real = posixpath.normpath(posixpath.join(mount.inside, *(n for _, n in opened), name))
        return Spot(opened[-1][0] if opened else top, name, real, mount)

    def _mount_of(self, names: list[str]) -> tuple[Mount, list[str]]:
        fitting = [(m, n) for m in self.mounts if names[: len(n := _names(m.inside))] == n]
        if not fitting:
            raise _error(errno.ENOENT, "")
        mount, prefix = max(fitting, key=lambda each: len(each[1]))
        return mount, names[len(prefix) :]

    def _top(self, mount: Mount) -> int:
        if mount not in self._tops:
            self._held.callback(os.close, fd := os.open(mount.host, _FOLDER))
            found = os.fstat(fd)
            if mount.identity not in (None, (found.st_dev, found.st_ino)):
                raise OSError(errno.ESTALE, "It was replaced since the sandbox opened", mount.host)
            self._tops[mount] = fd
        return self._tops[mount]

    @staticmethod
    def _pin(fd: int) -> str:
        """A path to the open folder that a link planted later can't redirect."""
        if sys.platform == "win32":
            return os.path_of(fd)
        if sys.platform == "darwin":
            found = os.fstat(fd)
            return f"/.vol/{found.st_dev}/{found.st_ino}"
        return proc.fd_path(fd)


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _link_text(name: str, folder: int) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:
        return ""


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
