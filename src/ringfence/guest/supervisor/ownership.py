"""Tells the host's FIFOs and unix sockets from the sandbox's own.

One of the host's leads to a running program, so a grant of its folder doesn't open it. Neither
mounts nor, before ABI 9, Landlock can tell such a file from the others there.
"""

from __future__ import annotations

import os
import stat
import time
from typing import TYPE_CHECKING

from ringfence.guest.supervisor.view import upwards
from ringfence.linux.calls import birth_time

if TYPE_CHECKING:
    from ringfence.guest.supervisor.finder import Entry, Found

MAX_OWN = 65536  # that are remembered; the oldest then counts as the host's
_CLOCK_SLACK = 20_000_000  # File times come from a coarser clock.


class Ownership:
    def __init__(self, named: dict[bytes, bool], private: dict[bytes, bool]) -> None:
        """`named` has the files that the policy names, and whether for writing.

        The nearest of `private` says if a folder can hold nothing of the host's; b"" is the root.
        """
        self._named, self._private = named, private
        self._made: dict[tuple[int, int, int], None] = {}

    def record(self, entry: Entry, began_ns: int) -> None:
        """The supervisor has made `entry`, since that time."""
        status = os.lstat(entry.name, dir_fd=entry.folder.fd)
        born = birth_time(entry.folder.fd, os.fsdecode(entry.name))
        # One of the host's may have been moved here meanwhile, but it can't be made to look new.
        if began_ns - _CLOCK_SLACK <= (born or status.st_mtime_ns) <= time.time_ns():
            self._made[_identity(status, born)] = None
        if len(self._made) > MAX_OWN:
            del self._made[next(iter(self._made))]

    def is_private(self, real: bytes) -> bool:
        nearest = next((path for path in upwards(real) if path in self._private), b"")
        return self._private.get(nearest, False)

    def allows(self, found: Found, *, writing: bool = False) -> bool:
        if found.real in self._named:
            return self._named[found.real] or not writing
        return self.is_private(found.real) or self.was_made(found)

    def was_made(self, found: Found) -> bool:
        return _identity(os.fstat(found.fd), birth_time(found.fd, "")) in self._made


def _identity(status: os.stat_result, born: int | None) -> tuple[int, int, int]:
    """Inode numbers are used again. With no birth time, a socket's mtime is as steady."""
    return status.st_dev, status.st_ino, born or status.st_mtime_ns * stat.S_ISSOCK(status.st_mode)
