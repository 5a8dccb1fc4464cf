"""The sandbox's own ptys, among all those of the user's in /dev/pts."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct

from ringfence.guest import process_list
from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.finder import Found

MAX_TERMINALS = 64
_PTY_MAJOR = 136
_GET_NUMBER = 0x80045430
_MASTERS = (b"/dev/ptmx", b"/dev/pts/ptmx")
_KEPT_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_NONBLOCK


class Terminals:
    def __init__(self) -> None:
        # Numbers are used again, so each is known by its inode, which loses its name with it.
        self._own: list[int] = []

    def open(self, found: Found, flags: int) -> int | None:
        """A new pty, or the other end of one of the sandbox's; None for anything else."""
        if found.real in _MASTERS:
            return self._make(found, flags)
        if self.is_own(found):
            return os.open(found.again, flags & _KEPT_FLAGS | os.O_NOCTTY)
        return None

    def is_own(self, found: Found) -> bool:
        if not found.real.startswith(b"/dev/pts/"):
            return False
        status = os.fstat(found.fd)
        living = (each for each in map(os.fstat, self._own) if each.st_nlink)
        return bool(status.st_nlink) and (
            any(os.path.samestat(status, each) for each in living) or found.real in _of_the_guest()
        )

    def _make(self, found: Found, flags: int) -> int:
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
    fields = process_list.read(f"/proc/{call.thread}/stat").rpartition(b")")[2].split()
    if os.major(number := int(fields[4])) != _PTY_MAJOR:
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
