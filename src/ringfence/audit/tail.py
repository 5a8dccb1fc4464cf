"""Finds where the chain in a file ends."""

import errno
import os

from ringfence.audit.chain import LONGEST, OPENING, ORIGIN, Link, claimed

_WINDOWS = (4096, 4 * LONGEST)


def read_tail(descriptor: int, size: int) -> tuple[Link | None, bytes]:
    """The last record that has its newline, and the unfinished line at the end."""
    for window in _WINDOWS:
        start = max(0, size - window)
        *lines, unfinished = os.pread(descriptor, size - start, start).split(b"\n")
        for line in reversed(lines[1:] if start else lines):
            if link := claimed(line):
                return link, unfinished
        if not start:
            break
    # A mistyped path must not cost the user a file. After a power cut, data can read as zeros.
    if not OPENING.startswith(os.pread(descriptor, len(OPENING), 0).rstrip(b"\0")) or (
        start and not lines
    ):
        raise OSError(errno.EINVAL, "it holds something other than an audit log")
    return None, unfinished


def last_in(path: str) -> Link:
    """Where a rotated file ends; the origin if there is no such file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return ORIGIN
    try:
        return read_tail(descriptor, os.fstat(descriptor).st_size)[0] or ORIGIN
    finally:
        os.close(descriptor)
