"""Finds the one spelling that macOS's kernel has for a path, of the many that open it."""

import fcntl
import os
import sys
import unicodedata

from ringfence.paths import within

DATA_VOLUME = "/System/Volumes/Data"
"""Where the user's whole disk is mounted a second time."""


def spelling(path: str) -> str:
    """The path as Seatbelt will see it. Most of a Mac's disks ignore case, and accents' forms."""
    if sys.platform == "darwin" and not within(path, "/dev"):
        try:
            fd = os.open(path, os.O_EVTONLY | os.O_SYMLINK | os.O_NONBLOCK)
            try:
                answer = fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024))
            finally:
                os.close(fd)
        except OSError:
            folder, name = os.path.split(path)
            return os.path.join(spelling(folder), name) if name else path
        found = os.fsdecode(answer.partition(b"\0")[0])
        # Any other answer names a second hard link, or a symlink was just planted on the way.
        if _folded(found) in (_folded(path), _folded(path.removeprefix(DATA_VOLUME))):
            return found
    return path


def _folded(path: str) -> str:
    return unicodedata.normalize("NFD", path.casefold())
