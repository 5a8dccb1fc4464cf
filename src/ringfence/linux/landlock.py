"""Landlock: the kernel's path rules, which need no mount and so hold even if a mount is wrong."""

from __future__ import annotations

import errno
import os
import stat
import struct
from collections.abc import Iterable

from ringfence.linux.calls import AT_FDCWD, check, libc, locate

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446

EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
READ = EXECUTE | READ_FILE | 1 << 3
_MAKE_DEVICE = 1 << 6 | 1 << 11
REFER = 1 << 13
_TRUNCATE = 1 << 14
CONNECT = 1 << 16  # to a unix socket that was made outside the sandbox
WRITE = (1 << 15) - 1 & ~_MAKE_DEVICE
_FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | _TRUNCATE | CONNECT

# ABI 1 lacks REFER, and so refuses every rename between folders.
OLDEST_USABLE = 2
FIRST_WITH_CONNECT = 9


def abi() -> int:
    """The running kernel's Landlock version, or 0."""
    return max(0, int(libc.syscall(_CREATE_RULESET, None, 0, 1)))


class Ruleset:
    def __init__(
        self, version: int, *, scoped: bool, tcp: bool = True, handled: int | None = None
    ) -> None:
        """A ruleset that refuses all that this ABI can, until `allow` adds rules.

        `tcp` leaves TCP alone. `scoped` also cuts off other processes' signals and sockets.
        """
        known = (1 << 14) - 1 | _TRUNCATE * (version >= 3)
        known |= CONNECT * (scoped and version >= FIRST_WITH_CONNECT)
        self._handled = known if handled is None else handled
        ports = 0b11 * (not tcp and version >= 4)  # binding and connecting
        scopes = 0b11 * (scoped and version >= 6)  # abstract sockets and signals
        request = struct.pack("QQQ", self._handled, ports, scopes)
        self.fd = check(libc.syscall(_CREATE_RULESET, request, len(request), 0), "Landlock")

    def allow(self, fd: int, access: int, is_folder: bool) -> None:
        if access := access & self._handled & (-1 if is_folder else _FOR_FILES):
            rule = struct.pack("=Qi", access, fd)
            check(libc.syscall(_ADD_RULE, self.fd, 1, rule, 0), "Landlock rule")

    def enter(self, rules: Iterable[tuple[str, int]] = ()) -> None:
        """Restrict this process to what was added and `rules`: paths, and the access beneath."""
        for path, access in rules:
            fd = os.open(path, os.O_PATH)
            self.allow(fd, access, stat.S_ISDIR(os.fstat(fd).st_mode))
            os.close(fd)
        enter(self.fd)


def add_rules(path: bytes, wanted: Iterable[tuple[Ruleset, int]]) -> None:
    """Allow an access at `path` in each ruleset, unless the path is out of reach."""
    try:
        # Another sandbox may have put a link in the way since the path was chosen.
        fd = locate(AT_FDCWD, os.fsdecode(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            return
        raise
    try:
        is_folder = stat.S_ISDIR(os.fstat(fd).st_mode)
        for ruleset, access in wanted:
            ruleset.allow(fd, access, is_folder)
    finally:
        os.close(fd)


def enter(ruleset: int) -> None:
    check(libc.syscall(_RESTRICT_SELF, ruleset, 0), "Landlock")
    os.close(ruleset)


def restrict(version: int, rules: Iterable[tuple[str, int]]) -> None:
    Ruleset(version, scoped=True).enter(rules)


def restrict_execution(paths: Iterable[str]) -> None:
    """Add a layer in which only what is at or beneath `paths` can be executed."""
    # Every layer refuses renames between folders unless it grants them.
    ruleset = Ruleset(OLDEST_USABLE, scoped=False, handled=EXECUTE | REFER)
    ruleset.enter([("/", REFER), *((path, EXECUTE) for path in paths)])
