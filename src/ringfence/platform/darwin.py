"""What macOS tells of processes. The layouts are those of XNU's proc_info.h and resource.h."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

_BY_USER = 4  # PROC_UID_ONLY
_DESCRIPTORS, _TASK, _IDENTITY = 1, 4, 18  # PROC_PIDLISTFDS, TASKINFO, T_BSDINFOWITHUNIQID
_VNODE = 1  # PROX_FDTYPE_VNODE, and PROC_PIDFDVNODEINFO
_STOPPED, _ZOMBIE = 4, 5
_BY_SERVICE_NAME, _UNLOGGED = 2, 1 << 30
_MOST_ENTRIES = 1 << 17  # Pids end at 99,999.

# proc_bsdinfowithuniqid: status, parent, process group, unique id.
_IDENTITY_INFO = struct.Struct("=4xI8xI80xI32x16xQ32x")
# proc_taskinfo: threads.
_TASK_INFO = struct.Struct("=84xi8x")
# rusage_info_v2: user and system time, footprint, the same times of reaped children, bytes written.
_USAGE_INFO = struct.Struct("=16xQQ40xQ16xQQ40xQ")
# vnode_fdinfo: device, mode, links, inode, size, blocks.
_FILE_INFO = struct.Struct("=24xIHHQ72xqq48x")


class Process(NamedTuple):
    pid: int
    serial: int  # It grows with each fork and, unlike a pid, is never used again.
    parent: int
    group: int
    stopped: bool
    ended: bool


class Usage(NamedTuple):
    cpu_time: float = 0.0
    children_cpu_time: float = 0.0  # of those that it has waited for
    memory: int = 0  # dirty and compressed pages: the "Memory" of Activity Monitor
    written: int = 0


@functools.cache
def _system() -> ctypes.CDLL:
    system = ctypes.CDLL(None)
    system.proc_listpids.argtypes = [c_uint32, c_uint32, c_void_p, c_int]
    system.proc_pidinfo.argtypes = [c_int, c_int, c_uint64, c_void_p, c_int]
    system.proc_pidfdinfo.argtypes = [c_int, c_int, c_int, c_void_p, c_int]
    system.proc_pid_rusage.argtypes = [c_int, c_int, c_void_p]
    # Only the fixed arguments: Apple's arm64 passes variadic ones differently.
    system.sandbox_check.argtypes = [c_int, c_char_p, c_int]
    return system


@functools.cache
def _tick() -> float:
    """Seconds in one of Mach's time units, which are nanoseconds only on Intel."""
    ratio = (c_uint32 * 2)()
    _system().mach_timebase_info(ratio)
    return float(ratio[0] / ratio[1] / 1e9)


def processes() -> list[Process]:
    """This user's processes that may be looked at, oldest first."""
    room = 1024
    while True:
        pids = (c_int * room)()
        count = _system().proc_listpids(_BY_USER, os.geteuid(), pids, 4 * room) // 4
        if count <= 0:
            raise OSError("macOS would not list the processes")
        if count < room or room >= _MOST_ENTRIES:
            return sorted(filter(None, map(process, pids[:count])), key=lambda each: each.serial)
        room *= 4


def process(pid: int) -> Process | None:
    if not (found := _ask(pid, _IDENTITY, _IDENTITY_INFO, argument=1)):  # 1 finds zombies too.
        return None
    status, parent, group, serial = found
    return Process(pid, serial, parent, group, status == _STOPPED, status == _ZOMBIE)


def threads(pid: int) -> int:
    return (_ask(pid, _TASK, _TASK_INFO) or (0,))[0]


def usage(pid: int) -> Usage:
    answer = ctypes.create_string_buffer(_USAGE_INFO.size)
    if _system().proc_pid_rusage(pid, 2, answer) != 0:
        return Usage()
    user, kernel, memory, their_user, their_kernel, written = _USAGE_INFO.unpack(answer.raw)
    return Usage((user + kernel) * _tick(), (their_user + their_kernel) * _tick(), memory, written)


def nameless_files(pid: int) -> Iterator[os.stat_result]:
    """The deleted files that it holds open."""
    system = _system()
    size = min(system.proc_pidinfo(pid, _DESCRIPTORS, 0, None, 0), 8 * _MOST_ENTRIES)
    table = ctypes.create_string_buffer(max(size, 0))
    size = max(system.proc_pidinfo(pid, _DESCRIPTORS, 0, table, len(table)), 0)
    answer = ctypes.create_string_buffer(_FILE_INFO.size)
    for fd, kind in struct.iter_unpack("=iI", table.raw[:size]):
        if kind == _VNODE and system.proc_pidfdinfo(pid, fd, _VNODE, answer, len(answer)) > 0:
            device, mode, links, inode, length, blocks = _FILE_INFO.unpack(answer.raw)
            if not links:
                fields = (mode, inode, device, 0, 0, 0, length, 0, 0, 0)
                yield os.stat_result(fields, {"st_blocks": blocks})


def has_mark(pid: int, mark: str) -> bool:
    """Whether its Seatbelt profile is the one that allows the made-up service `mark`.

    A process with no profile is allowed every service, so a second name must be refused.
    """
    check, how = _system().sandbox_check, _BY_SERVICE_NAME | _UNLOGGED
    return bool(
        check(pid, b"mach-lookup", how, c_char_p(mark.encode())) == 0
        and check(pid, b"mach-lookup", how, c_char_p(f"{mark}.not".encode())) == 1
        # Asked about a process that has gone meanwhile, it may say anything.
        and check(pid, b"mach-lookup", how, c_char_p(mark.encode())) == 0
    )


def _ask(pid: int, what: int, layout: struct.Struct, argument: int = 0) -> tuple[int, ...]:
    answer = ctypes.create_string_buffer(layout.size)
    whole = _system().proc_pidinfo(pid, what, argument, answer, layout.size) == layout.size
    return layout.unpack(answer.raw) if whole else ()
