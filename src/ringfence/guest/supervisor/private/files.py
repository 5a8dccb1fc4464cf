"""File operations for the private layer, which run in the supervisor.

They work by path. The supervisor has one thread, and itself makes every change that the
sandbox's programs ask for in these folders, so no such program can swap a path meanwhile.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringfence import safefs
from ringfence.guest.supervisor.call import failure
from ringfence.guest.supervisor.paths import upwards

if TYPE_CHECKING:
    pass

MAX_BYTES = 64 << 20


def is_real_folder(path: bytes) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def make_folders(path: bytes) -> None:
    """As `os.makedirs`, whose recursion a deep tree would overflow."""
    for folder in reversed(list(itertools.takewhile(_is_absent, upwards(path)))):
        os.mkdir(folder)


def _is_absent(path: bytes) -> bool:
    return not os.path.lexists(path)


def walk(top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    """`top` and all beneath it, each folder before its content, following no link."""
    pending = [top]
    while pending:
        found = os.lstat(path := pending.pop())
        yield path, found
        if stat.S_ISDIR(found.st_mode):
            pending += (path + b"/" + name for name in os.listdir(path))


def remove(top: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        for path, found in reversed(list(walk(top))):
            (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(path)


def read_file(path: bytes, follow: bool = False) -> bytes:
    """A regular file's content, or nothing if there is no file."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK if follow else safefs.FILE)
    except FileNotFoundError:
        return b""
    with open(fd, "rb") as file:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_BYTES:
            raise failure(errno.EINVAL)
        return file.read(found.st_size)


def update(path: bytes, data: bytes) -> None:
    """Replace one of the host's files, which keeps its mode."""
    save(path, data, os.stat(path).st_mode if os.path.exists(path) else 0o644, sync=True)


def save(path: bytes, data: bytes, mode: int = 0o644, *, sync: bool = False) -> None:
    """Put a whole new file at `path`, which no program has open."""
    draft = b"%s/.ringfence-%s" % (os.path.dirname(path), os.urandom(6).hex().encode())
    try:
        with open(draft, "xb") as file:
            os.fchmod(file.fileno(), mode & 0o777)
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.rename(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
