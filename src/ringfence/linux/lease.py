"""Folders that show whether their owner still lives, so that a later start can remove them.

The owner holds a `flock` on the folder. Unlike a pid in the name, that is right across pid
namespaces and pid reuse, and it needs no file inside, which a cgroup can't have.
"""

import _thread
import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PREFIX = "ringfence-"
_RANDOM_BYTES = 6
# A folder is born sticky and loses the bit once it is locked. One that is still sticky after
# this many seconds lost its maker between the two steps.
_BIRTH_TIME = 60

_held: set["Lease"] = set()
# Held across fork, so that no child gets a descriptor that is not in `_held` yet.
_guard = _thread.RLock()


class Lease:
    """A new private folder in `parent`, locked until `release` or the end of this process."""

    def __init__(self, parent: str) -> None:
        self.path = os.path.join(parent, _PREFIX + os.urandom(_RANDOM_BYTES).hex())
        self.fd = -1
        """The folder's descriptor; -1 after release, and in a forked child."""
        os.mkdir(self.path, stat.S_ISVTX | 0o700)
        try:
            with _guard:
                self.fd = os.open(self.path, _FOLDER)
                _held.add(self)
            fcntl.flock(self.fd, fcntl.LOCK_EX)
            os.fchmod(self.fd, 0o700)
        except BaseException:
            self._close()
            os.rmdir(self.path)
            raise

    def release(self) -> None:
        """Unlock the folder, and remove it if it is empty; otherwise it is now abandoned."""
        with _guard:
            if self.fd >= 0:
                with contextlib.suppress(OSError):
                    os.rmdir(self.path)
                # A child that is between fork and exec shares the lock; closing isn't enough.
                fcntl.flock(self.fd, fcntl.LOCK_UN)
                self._close()

    def _close(self) -> None:
        with _guard:
            fd, self.fd = self.fd, -1
            _held.discard(self)
            if fd >= 0:
                with contextlib.suppress(OSError):  # A daemonising caller closes everything.
                    os.close(fd)


def abandoned(parent: str) -> Iterator[str]:
    """This user's leased folders in `parent` whose owner is gone.

    Each stays locked until the next is asked for, so two sweepers never work on the same one.
    """
    try:
        names = os.listdir(parent)
    except OSError:
        return
    for name in filter(_is_lease, names):
        path = os.path.join(parent, name)
        try:
            fd = os.open(path, _FOLDER)
        except OSError:
            continue
        try:
            if _claim(fd, path):
                yield path
        finally:
            os.close(fd)


def _is_lease(name: str) -> bool:
    tail = name[len(_PREFIX) :]
    random = len(tail) == 2 * _RANDOM_BYTES and not tail.strip("0123456789abcdef")
    return random and name.startswith(_PREFIX)


def _claim(fd: int, path: str) -> bool:
    found = os.fstat(fd)
    being_made = found.st_mode & stat.S_ISVTX and time.time() - found.st_mtime < _BIRTH_TIME
    if being_made or found.st_uid != os.geteuid():
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(found, os.lstat(path))  # Its last holder may have removed it.
    except OSError:
        return False


def _drop_in_child() -> None:
    global _guard
    _guard = _thread.RLock()
    for lease in list(_held):
        lease._close()


os.register_at_fork(
    before=lambda: _guard.acquire(),
    after_in_parent=lambda: _guard.release(),
    after_in_child=_drop_in_child,
)
