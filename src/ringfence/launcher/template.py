"""Shapes the spawner's memory so that its forks take few page faults.

Faults are most of what a sandbox costs: a fork pays one for each page that it first writes, and
Python writes to nearly every object that it looks at.
"""

from __future__ import annotations

import contextlib
import ctypes
import os

from ringfence.linux.calls import libc

_SIZE_CLASSES = range(48, 513, 16)
_POOL = 1 << 14
_MOST_PLUGS = 20_000
_PROT_WRITE = 2
_PROTECTIONS = {"r--p": 1, "r-xp": 5}
_HOT_FILES = ("python", "libc.so", "ld-linux", "libffi", "_ctypes")

_plugs: list[object] = []


def plug_holes() -> None:
    """Fill the allocator's free blocks, which lie all over, so that new objects share new pages."""
    for size in _SIZE_CLASSES:
        in_a_row = last = 0
        for _ in range(_MOST_PLUGS):
            plug = bytes(size - 33)
            _plugs.append(plug)
            in_a_row = in_a_row + 1 if id(plug) == last + size else 0
            last = id(plug)
            if in_a_row > _POOL // size // 2:
                break


def pass_on_code_pages() -> None:
    """Have forks inherit the page tables of the interpreter's code, and not fault it in again.

    The kernel copies them only for a mapping with a private page, so each is given one.
    """
    with open("/proc/self/maps") as maps:
        rows = [line.split() for line in maps]
    for span, flags, *rest in rows:
        name = os.path.basename(rest[-1])
        if flags in _PROTECTIONS and any(part in name for part in _HOT_FILES):
            start, end = (int(edge, 16) for edge in span.split("-"))
            where, size = ctypes.c_void_p(start), end - start
            with contextlib.suppress(OSError):
                if libc.mprotect(where, size, _PROTECTIONS[flags] | _PROT_WRITE) == 0:
                    ctypes.memmove(start, ctypes.string_at(start, 1), 1)
                    libc.mprotect(where, size, _PROTECTIONS[flags])
