"""Makes up for what an unprivileged overlay can't do with the entries of its lower layer."""

from __future__ import annotations

import ctypes
import errno
import os

from ringfence.guest.supervisor.finder import Entry, Found
from ringfence.linux.calls import libc

MAX_ENTRIES = 100_000  # The sandbox's other calls wait meanwhile.
_OVERLAY = 0x794C7630


def is_git_object(source: Found) -> bool:
    """Whether `git clone` would refuse a link to it, whose inode changes as it is copied up.

    Git copies a file that can't be linked. It links its own new objects by their temporary names.
    """
    if b"/objects/" not in source.real or os.path.basename(source.real).startswith(b"tmp_"):
        return False
    status = (ctypes.c_long * 16)()  # struct statfs, which starts with the type
    return not libc.fstatfs(source.fd, status) and status[0] == _OVERLAY


def copy_up(old: Entry, new: Entry) -> bool:
    """Rebuild the folder `old` in the upper layer. False if that isn't why a rename failed."""
    if os.fstat(old.folder.fd).st_dev != os.fstat(new.folder.fd).st_dev:
        return False
    path = b"%s/%s" % (old.folder.again, old.name.rstrip(b"/"))
    if os.path.islink(path) or not os.path.isdir(path):
        return False
    count = 0
    for _, folders, files in os.walk(path):
        if (count := count + len(folders) + len(files)) > MAX_ENTRIES:
            return False
    spare = b"%s/.ringfence-%s" % (old.folder.again, os.urandom(6).hex().encode())
    _move(path, spare)
    os.rename(spare, path)
    return True


def _move(source: bytes, target: bytes) -> None:
    """Rename, entry by entry if need be. If that fails, all is as it was."""
    try:
        return os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    found = os.lstat(source)
    os.mkdir(target, 0o700)
    try:
        for name in os.listdir(source):
            _move(source + b"/" + name, target + b"/" + name)
        os.rmdir(source)
    except (OSError, RecursionError):
        for name in os.listdir(target):
            os.rename(target + b"/" + name, source + b"/" + name)
        os.rmdir(target)
        raise
    os.chmod(target, found.st_mode & 0o1777)
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
