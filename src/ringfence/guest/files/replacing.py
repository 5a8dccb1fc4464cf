"""Writes a file whole or not at all, in a file job.

The content goes to a draft beside the file, which then takes its name. Where the file system
allows, the draft has no name until it is whole, so a job that is killed leaves nothing. A file that
a rename can't replace, such as a mount point, is overwritten once all of its content has come.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator

from ringfence.guest.files import records
from ringfence.guest.streams import write_all
from ringfence.linux import proc
from ringfence.safefs import folders

DRAFT = ".ringfence-draft-"
FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
_MOST_LINKS = 40
_HELD = 64 << 20  # A draft with a name is made only once this much has come, or all of it.

Pieces = Iterable["bytes | memoryview"]


def write(name: str, size: int, content: Pieces, mode: int | None, fits_beside: bool) -> None:
    """Write `name`. With no `mode` it keeps its own. `fits_beside`: old and new fit together."""
    old, path = _writable(name), _followed(name)
    folder = os.path.dirname(path) or "."
    first_mode = 0o666 if old is None and mode is None else 0o600
    with contextlib.ExitStack() as stack:
        fd, draft = _nameless(folder, first_mode) if fits_beside else None, None
        if fd is None and fits_beside:
            content = list(content) if size <= _HELD else content
            fd = _created(draft := _draft_name(folder), first_mode, stack)
        if fd is None:
            if old is None:  # Fail now, and with the file's own error.
                os.close(folders.open_regular(name, os.O_WRONLY | os.O_CREAT))
                os.unlink(path)
            return _overwrite(name, size, list(content), mode)
        stack.callback(os.close, fd)
        for piece in content:
            write_all(fd, piece)
        try:
            if old is None or _inherit(fd, path, old):
                if mode is not None:
                    os.fchmod(fd, mode)
                return _publish(fd, draft, path, old is None, stack)
        except OSError as error:
            if error.errno in FULL:
                raise
        _overwrite(name, size, _read_back(fd, size), mode)


def _writable(name: str) -> os.stat_result | None:
    """The file that is there, if any. Raises what opening it to write would."""
    try:
        found = os.stat(name)
    except FileNotFoundError:
        return None
    # An overlay copies up a file that is opened for writing, and a large one may not fit.
    if found.st_size > records.CHUNK and stat.S_ISREG(found.st_mode) and os.access(name, os.W_OK):
        return found
    os.close(folders.open_regular(name, os.O_WRONLY))
    return os.stat(name)


def _followed(name: str) -> str:
    """Where the links in the last place lead, even if nothing is there."""
    with contextlib.suppress(OSError):
        for _ in range(_MOST_LINKS):
            name = os.path.join(os.path.dirname(name), os.readlink(name))
    return name


def _draft_name(folder: str) -> str:
    return os.path.join(folder, DRAFT + os.urandom(6).hex())


def _nameless(folder: str, mode: int) -> int | None:
    with contextlib.suppress(OSError, AttributeError):  # Not all hosts have these calls.
        if callable(os.link):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _created(draft: str, mode: int, stack: contextlib.ExitStack) -> int | None:
    try:
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    except OSError:
        return None
    stack.callback(_remove, draft)
    return fd


def _remove(draft: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(draft)


def _inherit(fd: int, path: str, old: os.stat_result) -> bool:
    """Give the draft the old file's owner, mode and attributes. False if it can't replace it."""
    if old.st_nlink > 1:
        return False
    new = os.fstat(fd)
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        if not hasattr(os, "fchown"):
            return False
        os.fchown(fd, old.st_uid, old.st_gid)
    names: list[str] = []
    with contextlib.suppress(OSError, AttributeError):
        names = os.listxattr(path)
    for name in names:
        if name.startswith(("user.", "system.posix_acl")):
            os.setxattr(fd, name, os.getxattr(path, name))
    os.fchmod(fd, old.st_mode & 0o777)
    return True


def _publish(
    fd: int, draft: str | None, path: str, is_new: bool, stack: contextlib.ExitStack
) -> None:
    if draft is None:
        if is_new:
            with contextlib.suppress(FileExistsError):
                return _link(fd, path)
        _link(fd, draft := _draft_name(os.path.dirname(path)))  # A link replaces nothing.
        stack.callback(_remove, draft)
    os.rename(draft, path)


def _link(fd: int, path: str) -> None:
    # Only with a descriptor, which an absolute path leaves unused, does Python call `linkat`.
    os.link(proc.fd_path(fd), path, src_dir_fd=fd, follow_symlinks=True)


def _read_back(fd: int, size: int) -> Iterator[bytes]:
    done = 0
    while done < size and (data := os.pread(fd, records.CHUNK, done)):
        done += len(data)
        yield data


def _overwrite(name: str, size: int, content: Pieces, mode: int | None) -> None:
    can_reserve = hasattr(os, "posix_fallocate")
    fd = folders.open_regular(name, os.O_WRONLY | os.O_CREAT | (0 if can_reserve else os.O_TRUNC))
    try:
        if mode is not None:
            os.fchmod(fd, mode)
        before = os.fstat(fd).st_size
        if can_reserve and size:
            _reserve(fd, size, before)
        for piece in content:
            write_all(fd, piece)
        if before > size:
            os.ftruncate(fd, size)
    finally:
        os.close(fd)


def _reserve(fd: int, size: int, before: int) -> None:
    """A full disk must show before the first byte is changed."""
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        if error.errno in FULL:
            os.ftruncate(fd, before)
            raise
