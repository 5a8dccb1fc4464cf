"""Answers the supervisor's most common calls in a few steps, without resolving their paths.

A call is *plain* if nothing about its paths is special, so that the kernel can be left to make
it. A program can change a path after the check, so a call is never plain where the supervisor
alone enforces a rule: `Level` says where that is. Every file call passes through here, so keep
it quick.
"""

from __future__ import annotations

import ctypes
import enum
import errno
import fcntl
import os
import re
import stat
import struct
from typing import TYPE_CHECKING

from ringfence.guest.supervisor.host_files import Immovable
from ringfence.guest.supervisor.opens import WRITING
from ringfence.guest.supervisor.paths import below
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.guest.supervisor.view import READ, WRITE, View
from ringfence.linux import notify
from ringfence.linux.calls import OPENAT2, libc
from ringfence.linux.memory import peek

if TYPE_CHECKING:
    from ringfence.guest.supervisor.spec import SupervisorPlan

_TOP = b"/usr"
_PLAIN_FLAGS = os.O_CLOEXEC | os.O_NOCTTY | getattr(os, "O_LARGEFILE", 0)
_NO_MOUNTS, _NO_MAGIC_LINKS, _BENEATH = 0x01, 0x02, 0x08
# With O_NONBLOCK, the holder of a lease on the file can't block the supervisor.
_HOW = struct.pack("QQQ", os.O_NONBLOCK | os.O_NOCTTY, 0, _NO_MOUNTS | _NO_MAGIC_LINKS | _BENEATH)


READS, OPENS, WRITES, LISTS, RUNS = range(5)
# The calls that may be plain: each one's kind, and which of its arguments are paths.
USUALLY_PLAIN = {
    name: (kind, places)
    for kind, places, names in (
        (READS, (0,), "stat lstat access readlink chdir statfs"),
        (READS, (1,), "newfstatat statx faccessat faccessat2 readlinkat"),
        (LISTS, (), "getdents64"),
        (RUNS, (0,), "execve"),
        (OPENS, (0,), "open"),
        (OPENS, (1,), "openat"),
        (WRITES, (0,), "creat mkdir mknod unlink rmdir"),
        (WRITES, (1,), "mkdirat mknodat unlinkat"),
        (WRITES, (0, 1), "rename link"),
        (WRITES, (1, 3), "renameat renameat2 linkat"),
    )
    for name in names.split()
}
_MAKING = WRITING | os.O_CREAT
_NO_DATA = os.O_DIRECTORY | os.O_PATH
_DOT_NAME = re.compile(rb"(?:\A|/)\.[^/]")


class Level(enum.IntEnum):
    """How much of the policy on files the supervisor enforces, because the kernel can't."""

    ASSIST = 0
    """None. Mounts or Landlock refuse all that is to be refused."""
    OPENS = 1
    """It makes every open of a file's data, since one of the host's FIFOs could be at the path."""
    GUARD = 2
    """It also makes every change, since only it knows some hidden and protected paths."""

    @classmethod
    def of(cls, plan: SupervisorPlan) -> Level:
        return cls.GUARD if plan["guards"] else cls.OPENS if plan["opens_all"] else cls.ASSIST


class FastPath:
    def __init__(
        self, plan: SupervisorPlan, level: Level, resolver: PathResolver, immovable: Immovable
    ) -> None:
        view = resolver.view
        self._resolver, self._private, self._immovable_names = (
            resolver,
            resolver.private,
            immovable.names,
        )
        self._hidden_names = {os.path.basename(path) for path in plan["hidden"]}
        self._hidden_names |= {b"index"} if plan["indexes"] else set()

        makes_changes = level is Level.GUARD or bool(view.split)
        never_plain = WRITES if makes_changes or view.has_mounts else None
        usual = {} if plan["explain"] else plan["usually_plain"]
        self._calls = {number: row for number, row in usual.items() if row[0] != never_plain}
        self._changing_flags = _MAKING if makes_changes else 0
        self._system = SystemFiles(view, plan["grants"]) if level >= Level.OPENS else None

        self._splits_reads = bool(view.split & READ)
        self._prefixes = view.plain
        self._system_prefixes = tuple(
            prefix
            for prefix in view.plain
            if not prefix.startswith(plan["own"])
            and not (view.path_rules.get(prefix[:-1]) or view.rights(prefix[:-1])) & WRITE
        )
        allowed = {path for path, rights in view.path_rules.items() if rights}
        self._plain_files = set() if self._splits_reads else allowed

    def answer(self, listener: int, notice: tuple[int, ...]) -> bool:
        """Answer the call if that is quick. `notice` is as `notify.receive` returns it."""
        if not (row := self._calls.get(notice[2])):
            return False
        kind, places = row
        if kind == LISTS:
            is_plain = not (self._private and self._private.store.roots)
        elif kind == RUNS:  # A script's interpreter may be in a copy.
            path = None if self._resolver.view.copy else peek(notice[1], notice[3])
            is_plain = bool(path and b".." not in path and path.startswith(self._system_prefixes))
        elif kind == OPENS and self._system and not notice[places[0] + 4] & _NO_DATA:
            return self._system.answer(listener, notice, places[0])
        elif kind == OPENS and notice[places[0] + 4] & self._changing_flags:
            is_plain = False
        else:
            is_plain = self._has_plain_paths(notice, kind, places)
        if is_plain:
            notify.answer(listener, notice[0], notify.CONTINUE)
        return is_plain

    def _has_plain_paths(self, notice: tuple[int, ...], kind: int, places: tuple[int, ...]) -> bool:
        """Whether the kernel would find the same files as the supervisor, and none is special."""
        resolver, private = self._resolver, self._private
        for place in places:
            path = peek(notice[1], notice[place + 3])
            if path is None or b".." in path:
                return False
            if private and not private.store.names.isdisjoint(path.split(b"/")):
                return False
            if self._hidden_names and not self._hidden_names.isdisjoint(path.split(b"/")):
                return False
            if kind == WRITES and os.path.basename(path.rstrip(b"/")) in self._immovable_names:
                return False
            if resolver.view.dotted and _DOT_NAME.search(path):  # The host may have made it since.
                return False
            if path[:1] != b"/":
                if resolver.may_start_outside or resolver.has_far_links or self._splits_reads:
                    return False
            elif resolver.has_far_links:
                if not path.startswith(self._system_prefixes):
                    return False
            elif not (path.startswith(self._prefixes) or path in self._plain_files):
                return False
        return True


class SystemFiles:
    """Opens files in /usr for reading, which is what most of a program's opens do.

    The kernel keeps each look-up within /usr, so only the file's type is left to check.
    """

    def __init__(self, view: View, grants: list[bytes]) -> None:
        """It answers nothing if the policy or the view has a rule for a path in /usr."""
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
            return False  # The usual handler then gives the caller the error, such as EMFILE.
        finally:
            os.close(fd)
        return True
