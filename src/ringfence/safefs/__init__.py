"""Opens, walks, copies and removes trees that a sandbox could write.

Any name in such a tree may be a link, or become one at any moment, so nothing here follows a link.
A folder may have any mode, and a tree may be deeper than PATH_MAX.

This module has the basic calls, which work beneath a folder's descriptor. Each takes a `name` and a
`parent` descriptor. Only the last part of `name` is guarded, so give a longer path only if no
sandbox can write the folders above it; otherwise, reach the parent with `folder_at`, or use
`real_paths`.

Guests import this module, so it needs only Python 3.9's standard library. Windows can import it,
but has none of the system calls: `platform` has the equivalents.
"""

from __future__ import annotations

import errno
import itertools
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

# The limits on one operation, and the messages of its errors.
MAX_DEPTH = 128
MAX_ENTRIES = 1_000_000
MAX_LISTING = 64 << 20  # bytes of names held at once
NOT_REGULAR = "Not a regular file"
TOO_DEEP = f"Folders are nested more than {MAX_DEPTH} deep"
TOO_MANY = "Too many files for one operation"

NO_LINK = getattr(os, "O_NOFOLLOW", 0)
FOLDER = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0) | NO_LINK
"""Flags that open a folder for listing."""
LOCATE = getattr(os, "O_PATH", os.O_RDONLY) | NO_LINK
"""Flags that pin a name. On Linux they need no permission to read, and open a link itself."""
FILE = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOCTTY", 0) | NO_LINK
"""Flags for a file. Without O_NONBLOCK, a FIFO put in its place would hold the caller for good."""


class Closing:
    """Closes a descriptor after a `with` block. A generator would cost more than the opening."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


def open_folder(name: str, parent: int | None = None, *, locate: bool = False) -> int:
    """With `locate`, the folder needn't be readable, and the descriptor serves only as a parent."""
    return os.open(name, FOLDER | LOCATE if locate else FOLDER, dir_fd=parent)


def open_file(
    name: str, parent: int | None = None, flags: int = os.O_RDONLY, mode: int = 0o600
) -> int:
    """Never blocks. The result may still be a folder, FIFO or device, which `fstat` tells."""
    return os.open(name, flags | FILE, mode, dir_fd=parent)


def folder_at(
    top: int, path: str, *, locate: bool = False, make: Callable[[str, int], object] | None = None
) -> Closing:
    """Open the folder at a relative `path` a name at a time, for a `with` block. "" gives `top`.

    `make(name, parent)` is called before each step, and may raise `FileExistsError`.
    """
    fd = os.dup(top)
    for name in filter(None, path.split("/")):
        with Closing(fd) as parent:
            if name == "..":
                raise OSError(errno.EXDEV, "The path leads out of its folder", path)
            try:
                if make:
                    make(name, parent)
            except FileExistsError:
                pass
            fd = open_folder(name, parent, locate=locate)
    return Closing(fd)


def walk(
    name: str, parent: int | None = None, depth: int = 0
) -> Iterator[tuple[int | None, str, os.stat_result]]:
    """Yield the parent's descriptor, the name and the `lstat` of `name` and of all beneath it.

    Entries that vanish are passed over, as are other users' unreadable folders. Raises `OSError`
    past `MAX_DEPTH`, which bounds the open descriptors, and at an unreadable folder of this user's.
    """
    try:
        found = os.lstat(name, dir_fd=parent)
        yield parent, name, found
        if not stat.S_ISDIR(found.st_mode):
            return
        folder = open_folder(name, parent)
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:
        if os.lstat(name, dir_fd=parent).st_uid != os.geteuid():
            return  # Another user's folder is closed to the sandbox too.
        raise
    with Closing(folder):
        if depth > MAX_DEPTH:
            raise OSError(errno.ELOOP, TOO_DEEP)
        for inner in os.listdir(folder):
            yield from walk(inner, folder, depth + 1)


def remove(name: str, parent: int | None = None) -> None:
    """Remove a file, a link, or a tree of any depth and with any modes.

    Each folder is moved up to the top before it is emptied, so three descriptors are enough. After
    an error, what remains of the tree has therefore lost its shape.
    """
    if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
        return os.unlink(name, dir_fd=parent)
    with Closing(open_unlocked(name, parent)) as top:
        prefix = os.urandom(6).hex()
        spare_names = (f".{prefix}.{number}" for number in itertools.count())
        pending = _empty(top, top, spare_names)
        while pending:
            moved = pending.pop()
            with Closing(open_folder(moved, top)) as folder:
                pending += _empty(folder, top, spare_names)
            os.rmdir(moved, dir_fd=top)
    os.rmdir(name, dir_fd=parent)


def open_unlocked(name: str, parent: int | None = None) -> int:
    """Open a folder, and give its owner full access to it for good."""
    try:
        fd = open_folder(name, parent)
    except PermissionError:
        if sys.platform == "linux":  # Its `chmod` can't be told not to follow a link.
            with Closing(open_folder(name, parent, locate=True)) as pinned:
                os.chmod(f"/proc/self/fd/{pinned}", 0o700)
        else:
            os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
        return open_folder(name, parent)
    try:
        if (mode := os.fstat(fd).st_mode) & 0o700 != 0o700:
            os.fchmod(fd, mode & 0o777 | 0o700)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _empty(folder: int, top: int, spare_names: Iterator[str]) -> list[str]:
    """Empty `folder`, moving the folders that hold something to `top`. Returns their new names."""
    moved = []
    for entry in list(os.scandir(folder)):
        if not entry.is_dir(follow_symlinks=False):
            os.unlink(entry.name, dir_fd=folder)
        elif not _remove_if_empty(entry.name, folder):
            os.close(open_unlocked(entry.name, folder))  # Moving a folder rewrites its `..`.
            moved.append(next(spare_names))
            os.rename(entry.name, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
    return moved


def _remove_if_empty(name: str, folder: int) -> bool:
    try:
        os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        return False
    return True
