"""Opens the system's files for reading in few steps. Most of a program's opens are such."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
import struct

from ringfence.guest.supervisor.paths import below
from ringfence.guest.supervisor.view import READ, View
from ringfence.linux import notify
from ringfence.linux.calls import OPENAT2, libc
from ringfence.linux.memory import peek

_TOP = b"/usr"
_PLAIN_FLAGS = os.O_CLOEXEC | os.O_NOCTTY | getattr(os, "O_LARGEFILE", 0)
_NO_MOUNTS, _NO_MAGIC_LINKS, _BENEATH = 0x01, 0x02, 0x08
# With O_NONBLOCK, the holder of a lease on the file can't keep us waiting.
_HOW = struct.pack("QQQ", os.O_NONBLOCK | os.O_NOCTTY, 0, _NO_MOUNTS | _NO_MAGIC_LINKS | _BENEATH)


class SystemFiles:
    """The kernel keeps each lookup within /usr, so only a file's type is left to judge."""

    def __init__(self, view: View, grants: list[bytes]) -> None:
        """It does nothing if the policy or the view says anything of a path there."""
        inner = (*(path for path in view.path_rules if path != _TOP), *view.aliases, *grants)
        is_plain = view.rights(_TOP) & READ and not any(below(path, _TOP) for path in inner)
        self._top = os.open(_TOP, os.O_PATH) if is_plain and os.path.isdir(_TOP) else -1
        self._has_lib = os.path.realpath(b"/lib") == _TOP + b"/lib"

    def answer(self, listener: int, notice: tuple[int, ...], place: int) -> bool:
        """Answer an open whose path is argument number `place`, if it is one of these."""
        flags = notice[place + 4] & 0xFFFFFFFF
        if (
            self._top < 0
            or flags & ~_PLAIN_FLAGS
            or not (path := peek(notice[1], notice[place + 3]))
        ):
            return False
        if path.startswith(b"/usr/"):
            path = path[5:]
        elif self._has_lib and path.startswith(b"/lib/"):
            path = path[1:]
        else:
            return False
        if (fd := libc.syscall(OPENAT2, self._top, path, _HOW, len(_HOW))) < 0:
            if not (path and ctypes.get_errno() == errno.ENOENT):
                return False
            notify.answer(listener, notice[0], -errno.ENOENT)
            return True
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                return False
            fcntl.fcntl(fd, fcntl.F_SETFL, 0)
            notify.answer_with(listener, notice[0], fd, flags)
        except OSError:
            return False  # The usual way then gives the caller the error, such as EMFILE.
        finally:
            os.close(fd)
        return True
