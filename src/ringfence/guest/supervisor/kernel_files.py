"""The supervisor's view of /proc and /dev/pts, which `landlock` shares with the host.

A sandbox is shown its own processes and ptys, and general facts about the machine.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import struct

from ringfence.guest import process_list
from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.paths import FoundFile
from ringfence.linux import proc

_FILES = b"cpuinfo filesystems loadavg meminfo stat swaps uptime version vmstat".split()
_FOLDERS = (b"self", b"thread-self", b"sys")
_MOUNTS = re.compile(rb"/etc/mtab|/proc/(?:[\w-]+/)?mount(s|info|stats)")
_PUBLIC = b"cmdline comm stat statm status task".split()
# These describe the host, though they are in a process's folder.
_OF_THE_HOST = {b"net", b"mounts", b"mountinfo", b"mountstats"}

MAX_TERMINALS = 64
_PTY_MAJOR = 136
_GET_NUMBER = 0x80045430
_MASTERS = (b"/dev/ptmx", b"/dev/pts/ptmx")
_KEPT_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_NONBLOCK


def is_member(pid: int) -> bool:
    """Whether a process or thread descends from the guest."""
    guest = os.getpid()
    while pid > 1 and pid != guest and (status := proc.stat(pid)):
        if (pid := status.parent) == guest:
            return True
    return False


def proc_shows(real: bytes) -> bool:
    first, *rest = real.split(b"/")[2:]
    if first.isdigit():
        return _OF_THE_HOST.isdisjoint(rest) and is_member(int(first))
    return first in _FILES or first in _FOLDERS


def proc_entries() -> dict[bytes, bool]:
    """Each name shown in /proc, and whether it is a folder."""
    folders = (*_FOLDERS, *(b"%d" % pid for pid in process_list.members()))
    return {**dict.fromkeys(_FILES, False), **dict.fromkeys(folders, True)}


def is_guest_only(real: bytes) -> bool:
    """In a /proc of the sandbox's own: whether only the guest itself could open `real`."""
    first, *rest = real.split(b"/")[2:]
    is_public = not rest or rest[-1] in _PUBLIC or rest == [b"task", first]
    return first == b"%d" % os.getpid() and not is_public


def proc_self_target(call: Call, path: bytes) -> bytes | None:
    """What /proc/self means to the caller. For the supervisor it would lead to the guest."""
    if path not in (b"/proc/self", b"/proc/thread-self"):
        return None
    return call.status(b"Tgid")[0] + (b"" if path == b"/proc/self" else b"/task/%d" % call.thread)


def is_magic_link(link: bytes) -> bool:
    """Whether a link leads straight to a process's open file, whatever its text says."""
    return link.startswith(b"/proc/") and link[6:7].isdigit()


def fake_mount_table(path: bytes) -> bytes | None:
    """The text to show if `path` is a mount table, which would describe the host."""
    if not (match := _MOUNTS.fullmatch(path)):
        return None
    return (
        b"1 1 0:0 / / rw - rootfs none rw\n" if match[1] == b"info" else b"none / rootfs rw 0 0\n"
    )


class Terminals:
    """The sandbox's own ptys, among all those of the user's in /dev/pts."""

    def __init__(self) -> None:
        # A pty's number is reused, so each is known by its inode, which is unlinked with it.
        self._own: list[int] = []

    def open(self, found: FoundFile, flags: int) -> int | None:
        """A new pty, or the other end of one of the sandbox's; None for anything else."""
        if found.real in _MASTERS:
            return self._make(found, flags)
        if self.is_own(found):
            return os.open(found.fd_path, flags & _KEPT_FLAGS | os.O_NOCTTY)
        return None

    def is_own(self, found: FoundFile) -> bool:
        if not found.real.startswith(b"/dev/pts/"):
            return False
        status = os.fstat(found.fd)
        living = (each for each in map(os.fstat, self._own) if each.st_nlink)
        return bool(status.st_nlink) and (
            any(os.path.samestat(status, each) for each in living) or found.real in _of_the_guest()
        )

    def _make(self, found: FoundFile, flags: int) -> int:
        for fd in [fd for fd in self._own if not os.fstat(fd).st_nlink]:
            self._own.remove(fd)
            os.close(fd)
        if len(self._own) >= MAX_TERMINALS:
            raise failure(errno.ENOSPC)
        master = os.open(found.real, flags & _KEPT_FLAGS | os.O_NOCTTY)
        self._own.append(os.open(_other_end(master), os.O_PATH))
        return master


def controlling(call: Call) -> bytes:
    """The path of the pty that /dev/tty means to the caller."""
    if not (status := proc.stat(call.thread)):
        raise failure(errno.ESRCH)
    if os.major(number := status.terminal) != _PTY_MAJOR:
        raise failure(errno.ENXIO)
    return b"/dev/pts/%d" % os.minor(number)


def _other_end(master: int) -> bytes:
    return b"/dev/pts/%d" % struct.unpack("I", fcntl.ioctl(master, _GET_NUMBER, bytes(4)))[0]


def _of_the_guest() -> list[bytes]:
    """The ptys that the guest made for its jobs."""
    found = []
    for name in os.listdir(b"/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(b"/proc/self/fd/" + name) in _MASTERS:
                found.append(_other_end(int(name)))
    return found
