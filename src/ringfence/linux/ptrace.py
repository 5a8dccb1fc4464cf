"""The requests of ptrace that the supervisor makes."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

from ringfence.linux.calls import check, libc

TRACE_ME, POKE, CONTINUE, ATTACH, DETACH = 0, 5, 7, 16, 17
SEIZE, INTERRUPT, LISTEN = 0x4206, 0x4207, 0x4208
FOLLOW_THREADS = 8  # PTRACE_O_TRACECLONE
ANY_THREAD = 0x40000000  # __WALL

RESTART_IF_ASKED, RESTART = 512, 513
"""ERESTARTSYS and ERESTARTNOINTR, by which a call that a signal ended says what is to follow."""

_GET_REGISTERS, _SET_REGISTERS = 0x4204, 0x4205
_REGISTER_COUNT = {"x86_64": 27, "aarch64": 34}


def request(kind: int, thread: int, data: int = 0, address: int = 0) -> bool:
    """Whether the kernel did it."""
    return bool(libc.ptrace(kind, thread, ctypes.c_void_p(address), ctypes.c_void_p(data)) >= 0)


@contextlib.contextmanager
def registers(thread: int) -> Iterator[ctypes.Array[ctypes.c_uint64]]:
    """A stopped thread's general registers, which are written back at the end."""
    values = (ctypes.c_uint64 * _REGISTER_COUNT[os.uname().machine])()
    span = (ctypes.c_uint64 * 2)(ctypes.addressof(values), ctypes.sizeof(values))
    check(libc.ptrace(_GET_REGISTERS, thread, ctypes.c_void_p(1), span), "")
    yield values
    check(libc.ptrace(_SET_REGISTERS, thread, ctypes.c_void_p(1), span), "")
