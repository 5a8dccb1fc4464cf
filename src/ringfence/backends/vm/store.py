"""The cache of kernels, initramfs files and snapshots, in the state folder. No sandbox can see it.

Each kind of entry has a folder, and each entry is a folder in that, named by a digest.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable

from ringfence import state

VERSION = 1
"""Of the store's layout. Another version's folder is left alone."""
KEPT = 6  # entries of each kind
_UNFINISHED = ".unfinished"


def folder_of(kind: str) -> str:
    return os.path.realpath(state.state_folder(f"vm/v{VERSION}/{kind}"))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def stamp(path: str) -> tuple[int, int] | None:
    """Changes when the file does."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


def entries(kind: str) -> list[str]:
    """The entries of one kind, with the last one used first."""
    found = (entry.path for entry in os.scandir(folder_of(kind)) if entry.name != _UNFINISHED)
    return sorted(found, key=lambda path: (stamp(path) or (0, 0))[1], reverse=True)


def find(kind: str, key: str) -> str | None:
    try:
        os.utime(folder := f"{folder_of(kind)}/{key}")
    except FileNotFoundError:
        return None
    return folder


def obtain(kind: str, key: str, fill: Callable[[str], object]) -> str:
    """The entry's folder. If it is missing, one caller fills a new one, and the others wait."""
    if folder := find(kind, key):
        return folder
    top = folder_of(kind)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(top, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX)
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A fork may share the descriptor.
        if folder := find(kind, key):
            return folder
        for old in (*entries(kind)[KEPT - 1 :], work := f"{top}/{_UNFINISHED}"):
            shutil.rmtree(old, ignore_errors=True)
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        os.mkdir(work)
        fill(work)
        # A root caller's monitor is another user. The folder above stays private.
        for entry in os.scandir(work):
            os.chmod(entry.path, 0o444)
        os.chmod(work, 0o755)
        os.rename(work, folder := f"{top}/{key}")
    return folder
