"""The part of /proc that a sandbox is shown: its own processes, and facts about the machine."""

from __future__ import annotations

import os
import re

from ringfence.guest import census
from ringfence.launcher.supervisor.call import Call

_FILES = b"cpuinfo filesystems loadavg meminfo stat swaps uptime version vmstat".split()
_FOLDERS = (b"self", b"thread-self", b"sys")
_MOUNTS = re.compile(rb"/etc/mtab|/proc/(?:[\w-]+/)?mount(s|info|stats)")
_SELF = re.compile(rb"/proc/(thread-)?self(/.*)?", re.DOTALL)
# These describe the host, though they are in a process's folder.
_OF_THE_HOST = {b"net", b"mounts", b"mountinfo", b"mountstats"}


def is_member(pid: int) -> bool:
    """Whether a process or thread descends from the guest."""
    guest = os.getpid()
    while pid > 1 and pid != guest and (status := census.status(pid)):
        if (pid := status.parent) == guest:
            return True
    return False


def shows(real: bytes) -> bool:
    first, *rest = real.split(b"/")[2:]
    if first.isdigit():
        return _OF_THE_HOST.isdisjoint(rest) and is_member(int(first))
    return first in _FILES or first in _FOLDERS


def entries() -> dict[bytes, bool]:
    """Each name, and whether it is a folder."""
    folders = (*_FOLDERS, *(b"%d" % pid for pid in census.members()))
    return {**dict.fromkeys(_FILES, False), **dict.fromkeys(folders, True)}


def as_callers(call: Call, path: bytes) -> bytes | None:
    """For the supervisor, /proc/self is somebody else."""
    if path == b"/dev/fd":
        path = b"/proc/self/fd"
    if not (match := _SELF.fullmatch(path)):
        return None
    thread = b"/task/%d" % call.thread if match[1] else b""
    return b"/proc/%s%s%s" % (call.status(b"Tgid")[0], thread, match[2] or b"")


def stand_in(path: bytes) -> bytes | None:
    if not (match := _MOUNTS.fullmatch(path)):
        return None
    return (
        b"1 1 0:0 / / rw - rootfs none rw\n" if match[1] == b"info" else b"none / rootfs rw 0 0\n"
    )
