"""Has a caller make its call again with another path. Landlock judges that like any other."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from ringfence.launcher.supervisor.call import ANSWERED, Call
from ringfence.linux import notify
from ringfence.linux.calls import check, libc

_SEIZE, _INTERRUPT, _DETACH, _GET_REGISTERS, _SET_REGISTERS = 0x4206, 0x4207, 17, 0x4204, 0x4205
_POKE = 5
_RESTART = 513  # ERESTARTNOINTR
_ANY_THREAD = 0x40000000
_RED_ZONE = 128
# The number of registers, and the places of the stack pointer and of the first two arguments.
_REGISTERS = {"x86_64": (27, 19, (14, 13)), "aarch64": (34, 31, (0, 1))}


def repeat(call: Call, place: int, path: bytes) -> int:
    thread = call.thread
    call.confirm()
    if libc.ptrace(_SEIZE, thread, None, None) < 0:
        return -errno.EACCES  # A debugger has it.
    libc.ptrace(_INTERRUPT, thread, None, None)
    try:
        notify.answer(call.listener, call.ticket, -_RESTART)
    finally:
        # If it has died instead, it is left for the guest to reap.
        stop = os.waitid(os.P_PID, thread, os.WEXITED | os.WSTOPPED | os.WNOWAIT | _ANY_THREAD)
    signal = stop.si_status if stop and stop.si_status < 256 else 0
    try:
        _replace(thread, place, path)
    finally:
        libc.ptrace(_DETACH, thread, None, ctypes.c_void_p(signal))
    return ANSWERED


def _replace(thread: int, place: int, path: bytes) -> None:
    count, stack, arguments = _REGISTERS[os.uname().machine]
    registers, general = (ctypes.c_uint64 * count)(), ctypes.c_void_p(1)
    span = (ctypes.c_uint64 * 2)(ctypes.addressof(registers), 8 * count)
    check(libc.ptrace(_GET_REGISTERS, thread, general, span), "")
    padded = path + bytes(8 - len(path) % 8)
    address = registers[stack] - _RED_ZONE - len(padded)
    for n, (word,) in enumerate(struct.iter_unpack("Q", padded)):
        libc.ptrace(_POKE, thread, ctypes.c_void_p(address + 8 * n), ctypes.c_void_p(word))
    registers[arguments[place]] = address
    check(libc.ptrace(_SET_REGISTERS, thread, general, span), "")
