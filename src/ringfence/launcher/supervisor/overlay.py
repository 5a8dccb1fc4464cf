"""Lets a folder of an overlay's lower layer be renamed, which an unprivileged overlay refuses."""

from __future__ import annotations

import errno
import os

from ringfence.launcher.supervisor.finder import Entry

MAX_ENTRIES = 100_000  # The sandbox's other calls wait meanwhile.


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
    except OSError:
        for name in os.listdir(target):
            os.rename(target + b"/" + name, source + b"/" + name)
        os.rmdir(target)
        raise
    os.chmod(target, found.st_mode & 0o1777)
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
