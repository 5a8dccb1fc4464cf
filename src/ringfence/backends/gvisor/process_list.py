"""`tree.ProcessTable` for gVisor, which can't set RLIMIT_LOCKS and doesn't tell its last pid.

A job's tag is in RLIMIT_RSS, which no kernel enforces, and which `filters.for_jobs` freezes.
"""

from __future__ import annotations

import ctypes
import os
import resource

from ringfence.guest import process_list

adopt, is_empty, members, status = (
    process_list.adopt,
    process_list.is_empty,
    process_list.members,
    process_list.status,
)

_NO_LIMIT = 1 << 60  # Tags are added to it, for the programs that size themselves by that limit.
_CLONE_VM_FILES_VFORK = 0x100 | 0x400 | 0x4000
_WAIT_FOR_ALL = 0x40000000

_libc = ctypes.PyDLL(None)
_stack = ctypes.create_string_buffer(1 << 16)
_probe = _last = 0


def mark(tag: int) -> None:
    resource.setrlimit(resource.RLIMIT_RSS, (_NO_LIMIT + tag, _NO_LIMIT + tag))


def tag_of(pid: int) -> int:
    try:
        return max(-1, resource.prlimit(pid, resource.RLIMIT_RSS)[1] - _NO_LIMIT)
    except OSError:
        return -1


def last_pid() -> int:
    """Found by starting a process that exits at once. Such probes don't themselves move it."""
    global _probe, _last
    top = ctypes.c_void_p((ctypes.addressof(_stack) + len(_stack)) & ~15)
    pid = _libc.clone(_libc._exit, top, _CLONE_VM_FILES_VFORK, None)
    if pid > 0:
        os.waitpid(pid, _WAIT_FOR_ALL)
        _probe, _last = pid, _last if pid == _probe + 1 else pid - 1
    return _last


def reap(flags: int) -> tuple[int, int, int, float, int] | None:
    return process_list.reap(flags, tag_of)
