"""Drops a process's user, capabilities and system calls, and checks each drop afterwards.

`guest.confine` has the order in which a sandbox uses these.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from ringfence.linux import calls
from ringfence.linux.calls import check, libc

_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
_LISTEN, _WAIT_KILLABLY, _RESTART = 8, 32, 64  # SECCOMP_FILTER_FLAG_*
_Sets = ctypes.c_uint32 * 6
_Program = ctypes.c_char_p * 2


def become(uid: int, gid: int) -> None:
    """Turn from root into an unprivileged user, for good."""
    try:
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    except OSError as error:
        raise OSError(error.errno, f"can't become the user {uid}: {error.strerror}") from None
    _require(os.getresuid() == (uid, uid, uid), "the user id did not change")
    # A change of user hands /proc/self to root, and the id maps are written there.
    calls.prctl(calls.PR_SET_DUMPABLE, 1)


def enter_user_namespace(ids: tuple[int, int], proc: int, flags: int = 0) -> None:
    """Enter a new user namespace (and those in `flags`) in which the caller has these `ids`.

    `proc` is the folder /proc/self, in a /proc that is writable.
    """
    (uid, gid), outer_uid, outer_gid = ids, os.geteuid(), os.getegid()
    calls.unshare(calls.CLONE_NEWUSER | flags)
    calls.write_file("setgroups", b"deny", proc)
    calls.write_file("uid_map", b"%d %d 1" % (uid, outer_uid), proc)
    calls.write_file("gid_map", b"%d %d 1" % (gid, outer_gid), proc)
    _require(os.getuid() == uid, "the id map did not apply")


def id_mapping(owner: tuple[int, int], user: tuple[int, int]) -> int:
    """A namespace descriptor that shows files of `owner` as those of `user`. Needs root."""
    here, there = os.pipe()
    hold, release = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.close(release)
            calls.unshare(calls.CLONE_NEWUSER)
            # Its pid as the host's /proc knows it, which isn't the one that fork returned.
            os.write(there, os.readlink(b"/proc/self"))
            os.read(hold, 1)
        finally:
            os._exit(0)
    os.close(there)
    try:
        seen = os.read(here, 32).decode()
        _require(bool(seen), "can't make a user namespace for its owner")
        folder = f"/proc/{seen}"
        calls.write_file(f"{folder}/uid_map", b"%d %d 1" % (owner[0], user[0]))
        calls.write_file(f"{folder}/gid_map", b"%d %d 1" % (owner[1], user[1]))
        return os.open(f"{folder}/ns/user", os.O_RDONLY)
    finally:
        for fd in (here, hold, release):
            os.close(fd)
        os.waitpid(pid, 0)


def capabilities() -> int:
    """The permitted set, as a bit mask."""
    sets = _Sets()
    check(libc.capget(_CAPABILITY_HEADER, sets), "capget")
    return int(sets[1] | sets[4] << 32)


def empty_bounding_set() -> None:
    prctl, number = libc.prctl, 0
    while prctl(calls.PR_CAPBSET_DROP, number, 0, 0, 0) == 0:
        number += 1
    _require(ctypes.get_errno() == errno.EINVAL and number > 0, "the bounding set is not empty")


def drop_capabilities() -> None:
    check(libc.capset(_CAPABILITY_HEADER, bytes(24)), "capset")
    _require(capabilities() == 0, "capabilities are left")


def drop_cap_fsetid() -> None:
    """Without CAP_FSETID, a write clears a file's setuid and setgid bits, even one by root."""
    sets, fsetid = _Sets(), 1 << 4
    check(libc.capget(_CAPABILITY_HEADER, sets), "capget")
    if sets[1] & fsetid:
        for index in range(3):
            sets[index] &= ~fsetid
        check(libc.capset(_CAPABILITY_HEADER, sets), "capset")
    _require(not capabilities() & fsetid, "CAP_FSETID is left")


def keep_capabilities() -> None:
    """Have the capabilities of this user namespace survive `exec`."""
    held = capabilities()
    sets = struct.pack("6I", *[held & 0xFFFFFFFF] * 3, *[held >> 32] * 3)
    check(libc.capset(_CAPABILITY_HEADER, sets), "capset")
    for number in range(held.bit_length()):
        check(libc.prctl(calls.PR_CAP_AMBIENT, 2, number, 0, 0), "ambient capabilities")


def filter_calls(program: bytes) -> None:
    """Install a seccomp program."""
    check(libc.prctl(calls.PR_SET_SECCOMP, 2, _header(program), 0, 0), "seccomp")


def filter_calls_with_listener(program: bytes) -> int:
    """Install a seccomp program that hands some calls to whoever holds the descriptor returned."""
    # A kernel refuses the flags that it doesn't know.
    for flags in (_LISTEN | _WAIT_KILLABLY | _RESTART, _LISTEN | _WAIT_KILLABLY, _LISTEN):
        if (fd := libc.syscall(calls.SECCOMP[os.uname().machine], 1, flags, _header(program))) >= 0:
            break
    return check(fd, "seccomp")


def restarts_supervised_calls() -> bool:
    """Whether a call is made again after a signal has ended its wait for a listener (Linux 7.4)."""
    libc.syscall(calls.SECCOMP.get(os.uname().machine, -1), 1, _LISTEN | _RESTART, None)
    return ctypes.get_errno() == errno.EFAULT  # It took the flags, and went on to the program.


def become_traceable() -> None:
    """Make this process dumpable, so that it owns its files in /proc again.

    Call it only after seccomp, or another job could ptrace a process that has no filter yet. If
    a user's profile refuses the call, `exec` has the same effect.
    """
    libc.prctl(calls.PR_SET_DUMPABLE, 1, 0, 0, 0)


def _header(program: bytes) -> object:
    # struct sock_fprog is a length, padded to a word, and a pointer.
    return _Program(ctypes.c_char_p(len(program) // 8), ctypes.c_char_p(program))


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise OSError(errno.EPERM, problem)
