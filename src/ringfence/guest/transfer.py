"""File operations, done in a worker so that they see exactly what the sandbox sees.

Records come on standard input or go to standard output. A failure is exit status 1, with the
error number, a NUL and the path on standard error.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import Any, NoReturn

from ringfence.guest import globs, records
from ringfence.guest.records import Entry
from ringfence.guest.streams import write_all

MAX_SEARCHED = 500_000


def perform(order: dict[str, Any], workspace: int, cwd: str) -> NoReturn:
    try:
        if order.get("seed"):
            os.fchdir(workspace)
        else:
            os.chdir(cwd)
        os.close(workspace)
        _OPERATIONS[order["operation"]](*order["arguments"])
    except OSError as error:
        name = error.filename if isinstance(error.filename, (str, bytes)) else ""
        os.write(2, b"%d\0%s" % (error.errno or errno.EIO, os.fsencode(name)))
        os._exit(1)
    except BaseException as error:
        os.write(2, os.fsencode(repr(error)))
        os._exit(2)
    os._exit(0)


def _put() -> None:
    reader, fd, name = records.Reader(), -1, ""
    while data := os.read(0, records.CHUNK):
        for item in reader.feed(data):
            if isinstance(item, Entry):
                if fd >= 0:
                    os.close(fd)
                fd, name = _make(item), item.name
                continue
            try:
                write_all(fd, item)
            except OSError as error:
                raise OSError(error.errno, "", name) from None


def _make(entry: Entry) -> int:
    """Make what `entry` describes. For a file, return it open; a mode of 0 keeps the old one."""
    if parent := os.path.dirname(entry.name):
        try:
            os.makedirs(parent, exist_ok=True)
        except FileExistsError:
            raise OSError(errno.ENOTDIR, "", entry.name) from None
    if entry.kind == records.FOLDER:
        os.makedirs(entry.name, entry.mode | 0o700, exist_ok=True)
        return -1
    if entry.kind == records.LINK:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(entry.name)
        os.symlink(entry.link, entry.name)
        return -1
    fd = _open_regular(entry.name, os.O_WRONLY | os.O_CREAT)
    os.ftruncate(fd, 0)
    if entry.mode:
        os.fchmod(fd, entry.mode)
    return fd


def _collect(patterns: list[str], budget: int) -> None:
    """Send the regular files that match, passing over each that doesn't fit in `budget`."""
    seen, searched = set(), iter(range(MAX_SEARCHED))
    left_out = False
    for pattern in patterns:
        for name in globs.expand("", pattern, searched):
            if name in seen:
                continue
            seen.add(name)
            try:
                fd = _open_regular(name, os.O_RDONLY | os.O_NOFOLLOW)
            except OSError:
                continue
            found = os.fstat(fd)
            cost = found.st_size + len(os.fsencode(name))
            if cost <= budget:
                budget -= cost
                _send_file(fd, name, found)
            else:
                left_out = True
            os.close(fd)
    if left_out:
        raise OSError(errno.EFBIG, "")


def _send_file(fd: int, name: str, found: os.stat_result) -> None:
    left = found.st_size
    write_all(1, Entry(records.FILE, name, found.st_mode, left, found.st_mtime_ns).pack())
    while left:
        # A file that shrinks meanwhile is padded, since its size has been promised.
        data = os.read(fd, min(left, records.CHUNK)) or bytes(min(left, records.CHUNK))
        write_all(1, data)
        left -= len(data)


def _open_regular(name: str, flags: int) -> int:
    try:
        fd = os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    except OSError as error:
        # What a socket, or a FIFO with no reader, answers.
        raise OSError(
            errno.EINVAL if error.errno == errno.ENXIO else error.errno, "", name
        ) from None
    mode = os.fstat(fd).st_mode
    if not stat.S_ISREG(mode):
        os.close(fd)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "", name)
    return fd


_OPERATIONS: dict[str, Any] = {"put": _put, "collect": _collect}
