"""Closes the descriptors that a process of ours has inherited, and opens a guest's I/O counters."""

from __future__ import annotations

import ctypes
import os

from ringfence.platform import HAS_CLOSE_RANGE

_CLOSE_RANGE = 436
_syscall = ctypes.PyDLL(None).syscall if HAS_CLOSE_RANGE else None


def close_from(first: int) -> None:
    """Not `os.closerange`: a Python that was built without the system call tries every number."""
    if not _syscall or _syscall(_CLOSE_RANGE, first, 0x7FFFFFFF, 0) != 0:
        os.closerange(first, max(map(int, os.listdir("/dev/fd"))) + 1)


def close_all_but(kept: list[int]) -> None:
    """Standard input, output and error stay open too."""
    start = 3
    for fd in sorted(kept):
        if start < fd:
            os.closerange(start, fd)
        start = fd + 1
    close_from(start)


def open_own_io() -> int:
    """For `Setup.io`. It is empty where the kernel doesn't count."""
    return os.open("/proc/self/io" if os.path.exists("/proc/self/io") else os.devnull, os.O_RDONLY)
