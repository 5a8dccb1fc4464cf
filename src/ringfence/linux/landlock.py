"""Landlock: path rules that hold even if a mount is wrong."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable

from ringfence.linux.calls import check, libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446

EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ = EXECUTE | 1 << 2 | 1 << 3
_MAKE_DEVICE = 1 << 6 | 1 << 11
_REFER = 1 << 13
_TRUNCATE = 1 << 14
CONNECT = 1 << 16  # to a unix socket that was made outside the sandbox
WRITE = (1 << 15) - 1 & ~_MAKE_DEVICE
_FOR_FILES = EXECUTE | WRITE_FILE | 1 << 2 | _TRUNCATE | CONNECT

# ABI 1 lacks REFER, and so refuses every rename between folders.
OLDEST_USABLE = 2
FIRST_WITH_CONNECT = 9


def abi() -> int:
    """The running kernel's Landlock version, or 0."""
    return max(0, int(libc.syscall(_CREATE_RULESET, None, 0, 1)))


def restrict(version: int, rules: Iterable[tuple[str, int]]) -> None:
    """From now on, allow only `rules`: each a path and the access beneath it."""
    handled = (1 << 14) - 1
    handled |= _TRUNCATE if version >= 3 else 0
    handled |= CONNECT if version >= FIRST_WITH_CONNECT else 0
    scopes = 0b11 if version >= 6 else 0  # abstract sockets and signals
    _enter(handled, scopes, rules)


def restrict_execution(paths: Iterable[str]) -> None:
    """Add a layer in which only what is at or beneath `paths` can be executed."""
    # Every layer refuses renames between folders unless it grants them.
    _enter(EXECUTE | _REFER, 0, [("/", _REFER), *((path, EXECUTE) for path in paths)])


def _enter(handled: int, scopes: int, rules: Iterable[tuple[str, int]]) -> None:
    request = struct.pack("QQQ", handled, 0, scopes)
    ruleset = check(libc.syscall(_CREATE_RULESET, request, len(request), 0), "Landlock")
    for path, access in rules:
        fd = os.open(path, os.O_PATH)
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            access &= _FOR_FILES
        rule = struct.pack("=Qi", access & handled, fd)
        check(libc.syscall(_ADD_RULE, ruleset, 1, rule, 0), f"Landlock rule for {path}")
        os.close(fd)
    check(libc.syscall(_RESTRICT_SELF, ruleset, 0), "Landlock")
    os.close(ruleset)
