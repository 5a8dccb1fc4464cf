"""File ownership and locks, which Windows does its own way."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterator


def is_ours(found: os.stat_result) -> bool:
    """Whether this user owns the file. On Windows, `st_uid` can't tell."""
    return sys.platform == "win32" or found.st_uid == os.geteuid()


def is_private(folder: str) -> bool:
    """Whether it is a real folder that only this user can write."""
    found = os.lstat(folder)
    shared = sys.platform != "win32" and found.st_mode & 0o022
    return stat.S_ISDIR(found.st_mode) and is_ours(found) and not shared


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold an exclusive lock on the file. The system releases it if the holder dies."""
    with open(path, "ab") as file:
        if sys.platform == "win32":
            import msvcrt

            while True:
                try:
                    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                    break
                except PermissionError:  # A blocking call gives up after ten seconds.
                    time.sleep(0.1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield
