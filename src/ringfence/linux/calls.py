"""The kernel calls that Python's standard library lacks. Each raises `OSError` on failure."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REC = 0x4000
MS_PRIVATE = 0x40000

ATTR_RDONLY = 1
ATTR_NOSUID = 2
ATTR_NODEV = 4
ATTR_NOEXEC = 8
_ATTR_IDMAP = 0x100000

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
PR_CAP_AMBIENT = 47

AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000
_BTIME = 0x800

# Calls added since Linux 5.1 have one number everywhere; pivot_root is older.
_OPEN_TREE, _MOVE_MOUNT, OPENAT2, _MOUNT_SETATTR = 428, 429, 437, 442
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_SIGACTION = {"x86_64": 13, "aarch64": 134}
SECCOMP = {"x86_64": 317, "aarch64": 277}
PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}

# PyDLL keeps the interpreter's lock, which `fork` needs and which saves time on short calls.
libc = ctypes.PyDLL(None, use_errno=True)
_NO_LINKS = 0x04


def check(result: int, what: str | bytes) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)
    return result


def unshare(flags: int) -> None:
    check(libc.unshare(flags), "unshare")


def setns(fd: int, kind: int) -> None:
    check(libc.setns(fd, kind), "setns")


# Python has these three only if it was built against new headers, which conda's and uv's are not.
def pidfd_open(pid: int) -> int:
    return check(libc.syscall(_PIDFD_OPEN, pid, 0), "pidfd_open")


def pidfd_send_signal(pidfd: int, number: int) -> None:
    check(libc.syscall(_PIDFD_SEND_SIGNAL, pidfd, int(number), None, 0), "pidfd_send_signal")


def memfd_create(name: str) -> int:
    return check(libc.syscall(_MEMFD_CREATE[os.uname().machine], name.encode(), 1), "memfd_create")


def prctl(option: int, first: int = 0, second: int | bytes = 0) -> int:
    return check(libc.prctl(option, first, second, 0, 0), f"prctl {option}")


def mount(kind: str | None, target: str, flags: int = 0, options: str = "") -> None:
    name = kind.encode() if kind else None
    result = libc.mount(name, os.fsencode(target), name, flags, os.fsencode(options))
    check(result, f"mount {kind or ''} on {target}")


def clone_tree(folder: int, path: str = "") -> int:
    """A detached copy of the mounts at `path` beneath `folder`."""
    flags = 1 | os.O_CLOEXEC | _AT_RECURSIVE | _AT_EMPTY_PATH
    return check(libc.syscall(_OPEN_TREE, folder, os.fsencode(path), flags), f"open_tree {path}")


def attach_tree(tree: int, target: int) -> None:
    check(libc.syscall(_MOVE_MOUNT, tree, b"", target, b"", 0x44), "move_mount")


def restrict_tree(tree: int, attributes: int, *, deep: bool = True, idmap: int = 0) -> None:
    """Add attributes to a mount. None is ever cleared, so locked flags stay."""
    request = struct.pack("QQQQ", attributes | (_ATTR_IDMAP if idmap else 0), 0, 0, idmap)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if deep else 0)
    check(libc.syscall(_MOUNT_SETATTR, tree, b"", flags, request, len(request)), "mount_setattr")


def locate(folder: int, path: str | bytes, *, may_be_link: bool = False) -> int:
    """An O_PATH descriptor for `path`, refusing to follow a link in any part of it."""
    how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC | os.O_NOFOLLOW * may_be_link, 0, _NO_LINKS)
    return check(libc.syscall(OPENAT2, folder, os.fsencode(path), how, len(how)), path)


def birth_time(folder: int | None, name: str) -> int | None:
    """When a file was made, in nanoseconds, if its file system says. With no name: `folder`."""
    if sys.platform == "darwin":
        try:
            return int(os.lstat(name, dir_fd=folder).st_birthtime * 1e9)
        except OSError:
            return None
    found = ctypes.create_string_buffer(256)
    at = AT_FDCWD if folder is None else folder
    if not hasattr(libc, "statx") or libc.statx(at, os.fsencode(name), 0x1100, _BTIME, found) < 0:
        return None
    mask, seconds, nanoseconds = struct.unpack_from("I76xqI", found)
    return seconds * 10**9 + nanoseconds if mask & _BTIME else None


def pivot_root(new: str) -> None:
    """Make the mount at `new` the root, with the old one mounted on the current folder."""
    check(libc.syscall(PIVOT_ROOT[os.uname().machine], os.fsencode(new), b"."), "pivot_root")


def pivot_here() -> None:
    """Make the current folder the root, and detach the old one."""
    pivot_root(".")
    check(libc.umount2(b".", 2), "umount")
    os.chdir("/")


def restore_hidden_signals() -> None:
    """glibc's posix_spawn leaves its two private signals ignored, and won't let us undo that."""
    for number in (32, 33):
        check(libc.syscall(_SIGACTION[os.uname().machine], number, bytes(32), None, 8), "sigaction")


def write_file(path: str, data: bytes, folder: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(fd, data)
    finally:
        os.close(fd)
