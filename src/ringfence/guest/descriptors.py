"""Closing descriptors that we don't know of."""

from __future__ import annotations

import ctypes
import os
import sys

_CLOSE_RANGE = 436
_syscall = ctypes.PyDLL(None).syscall if sys.platform == "linux" else None


def close_from(first: int) -> None:
    """Not `os.closerange`: a Python that was built without the system call tries every number."""
    if not _syscall or _syscall(_CLOSE_RANGE, first, 0x7FFFFFFF, 0) != 0:
        os.closerange(first, max(map(int, os.listdir("/dev/fd"))) + 1)
