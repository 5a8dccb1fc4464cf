"""The part of /proc that a sandbox is shown: its own processes, and facts about the machine."""

from __future__ import annotations

import os
import re

from ringfence.guest import process_list
from ringfence.guest.supervisor.call import Call

_FILES = b"cpuinfo filesystems loadavg meminfo stat swaps uptime version vmstat".split()
_FOLDERS = (b"self", b"thread-self", b"sys")
_MOUNTS = re.compile(rb"/etc/mtab|/proc/(?:[\w-]+/)?mount(s|info|stats)")
_PUBLIC = b"cmdline comm stat statm status task".split()
# These describe the host, though they are in a process's folder.
_OF_THE_HOST = {b"net", b"mounts", b"mountinfo", b"mountstats"}


def is_member(pid: int) -> bool:
    """Whether a process or thread descends from the guest."""
    guest = os.getpid()
    while pid > 1 and pid != guest and (status := process_list.status(pid)):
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
    folders = (*_FOLDERS, *(b"%d" % pid for pid in process_list.members()))
    return {**dict.fromkeys(_FILES, False), **dict.fromkeys(folders, True)}


def is_the_guests(real: bytes) -> bool:
    """In a /proc of the sandbox's own: whether only the guest, which is us, could open it."""
    first, *rest = real.split(b"/")[2:]
    is_public = not rest or rest[-1] in _PUBLIC or rest == [b"task", first]
    return first == b"%d" % os.getpid() and not is_public


def own_link(call: Call, path: bytes) -> bytes | None:
    """The caller's text of /proc/self, which for the supervisor leads to somebody else."""
    if path not in (b"/proc/self", b"/proc/thread-self"):
        return None
    return call.status(b"Tgid")[0] + (b"" if path == b"/proc/self" else b"/task/%d" % call.thread)


def is_magic_link(link: bytes) -> bool:
    """Whether a link leads straight to a process's open file, whatever its text says."""
    return link.startswith(b"/proc/") and link[6:7].isdigit()


def stand_in(path: bytes) -> bytes | None:
    if not (match := _MOUNTS.fullmatch(path)):
        return None
    return (
        b"1 1 0:0 / / rw - rootfs none rw\n" if match[1] == b"info" else b"none / rootfs rw 0 0\n"
    )
