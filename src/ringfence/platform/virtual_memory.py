"""Reserves address space, commits pages in it and releases it. `reserve` returns 0 on failure."""

import ctypes
import mmap
import sys
from typing import Any

if sys.platform == "win32":
    _system = ctypes.WinDLL("kernel32")
    _system.VirtualAlloc.restype = ctypes.c_void_p
    _system.VirtualAlloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_uint32] * 2]
    _system.VirtualFree.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32]
    _COMMIT, _RESERVE, _RELEASE, _NO_ACCESS, _READ_WRITE = 0x1000, 0x2000, 0x8000, 1, 4

    def reserve(size: int) -> int:
        return _system.VirtualAlloc(None, size, _RESERVE, _NO_ACCESS) or 0

    def commit(start: int, size: int) -> bool:
        return bool(_system.VirtualAlloc(start, size, _COMMIT, _READ_WRITE))

    def release(start: int, size: int) -> None:
        _system.VirtualFree(start, 0, _RELEASE)

else:
    _system = ctypes.CDLL(None)
    _RANGE: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    _system.mmap.restype = ctypes.c_ssize_t
    _system.mmap.argtypes = [*_RANGE, *[ctypes.c_int] * 3, ctypes.c_int64]
    _system.mprotect.argtypes = [*_RANGE, ctypes.c_int]
    _system.munmap.argtypes = _RANGE

    def reserve(size: int) -> int:
        return max(0, int(_system.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)))

    def commit(start: int, size: int) -> bool:
        return not _system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def release(start: int, size: int) -> None:
        _system.munmap(start, size)
