"""Reading, writing and removing in a cgroup file system, with as few system calls as it takes."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterator

_CHUNK = 16384
_SIGKILL = 9  # Importing `signal` costs more than making a cgroup.


def read(path: str, dir_fd: int | None = None) -> str:
    """The whole of a file that may hold many records."""
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(fd, _CHUNK), b"")))
    finally:
        os.close(fd)


def read_record(path: str, dir_fd: int) -> bytes:
    """A counter's file, which the kernel hands over in one read."""
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        return os.read(fd, _CHUNK)
    finally:
        os.close(fd)


def write(path: str, value: object, dir_fd: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=dir_fd)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def attempts(patience: float) -> Iterator[None]:
    """Yield at once, then ever more slowly for `patience` seconds: v1 has nothing to wait on."""
    deadline = time.monotonic() + patience
    pause = 0.0002
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 0.02)
        yield


def remove(path: str, patience: float) -> None:
    """Remove a sandbox's group, ending what is left in it. One that stays is for a later sweep."""
    for _ in attempts(patience):
        try:
            os.rmdir(path)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:
                return
        _kill_members(path)


def _kill_members(path: str) -> None:
    with contextlib.suppress(OSError):
        write(f"{path}/cgroup.kill", 1)
        return
    with contextlib.suppress(OSError):
        for pid in map(int, read(f"{path}/cgroup.procs").split()):
            if pid:  # Zero stands for a process in a pid namespace that we can't see.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, _SIGKILL)


def clear(folder: str, patience: float) -> None:
    """Remove a leased folder with all the sandboxes' groups in it."""
    with contextlib.suppress(OSError):
        with os.scandir(folder) as entries:
            groups = [entry.path for entry in entries if entry.is_dir()]
        for group in groups:
            remove(group, patience)
        os.rmdir(folder)
