"""Appends to the audit log and rotates it, under a lock shared with other threads and processes.

Every failure is an `OSError`.
"""

import errno
import fcntl
import os
import resource
import stat
import threading
from contextlib import suppress
from itertools import pairwise

from ringfence import safefs
from ringfence.audit import chain
from ringfence.audit.chain import LONGEST, OPENING, ORIGIN, Link, claimed
from ringfence.audit.place import PATIENCE, generations, lock
from ringfence.errors import PolicyError
from ringfence.platform import HAS_FALLOCATE
from ringfence.policy import kinds

_WINDOW_SIZES = (4096, 4 * LONGEST)


def read_tail(descriptor: int, size: int) -> tuple[Link | None, bytes]:
    """The last record that has its newline, and the unfinished line at the end."""
    for window in _WINDOW_SIZES:
        start = max(0, size - window)
        *lines, unfinished = os.pread(descriptor, size - start, start).split(b"\n")
        for line in reversed(lines[1:] if start else lines):
            if link := claimed(line):
                return link, unfinished
        if not start:
            break
    # A mistyped path must not cost the user a file. After a power cut, data can read as zeros.
    if not OPENING.startswith(os.pread(descriptor, len(OPENING), 0).rstrip(b"\0")) or (
        start and not lines
    ):
        raise OSError(errno.EINVAL, "it holds something other than an audit log")
    return None, unfinished


def last_in(path: str) -> Link:
    """The last link in a rotated file, or the chain's origin if there is no such file."""
    try:
        descriptor = safefs.open_file(path)
    except FileNotFoundError:
        return ORIGIN
    try:
        return read_tail(descriptor, os.fstat(descriptor).st_size)[0] or ORIGIN
    finally:
        os.close(descriptor)


FILE_SIZE = 32 * 2**20
_MOST_OPEN = 16
_LOW, _RESERVE = chain.LONGEST + 64 * 1024, chain.LONGEST + 96 * 1024
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | safefs.FILE


class Writer:
    """One process's handle on a log. The lock on the file at `path` guards all its files."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._limit = _file_size()
        self._turn = threading.Lock()
        self._descriptor = -1
        self._identity = (0, 0, 0)
        self._end = -1, chain.ORIGIN  # The size of the file, and its last record at that size.
        self._reserved = 0  # The file has blocks up to this size.
        self._failed = False
        self._retired = False

    def ready(self) -> None:
        """Raise unless the longest record could be written now."""
        with self._turn:
            size = self._size()
            if self._failed or not 0 <= size < self._limit or not self._has_room(size):
                self._locked(None)
            self._reserve(max(size, self._end[0]))

    def append(self, members: str) -> int:
        """Add a record with these members. Returns its number."""
        with self._turn:
            return self._locked(members)

    def retire(self) -> None:
        """Close the file."""
        with self._turn:
            self._retired = True
            self._close()

    def _locked(self, members: str | None) -> int:
        """Write a record under the lock. With no record, only test whether one would fit."""
        try:
            self._acquire()
            while self._end[0] >= self._limit and self._rotate(required=members is None):
                self._acquire()
            if members is not None:
                self._write(members)
            elif self._failed or not self._has_room(self._end[0]):
                # Only a write knows about quotas, and about space that is kept for root.
                self._put(bytes(chain.LONGEST))
                os.ftruncate(self._descriptor, self._end[0])
                self._reserved = 0
            self._failed = False
            return self._end[1].number
        except OSError:
            self._failed = True
            self._close()
            raise
        finally:
            if self._retired:
                self._close()
            elif self._descriptor >= 0:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _acquire(self) -> None:
        """Lock the file that is at the path now, and learn what others have added."""
        while True:
            if self._descriptor < 0:
                self._open()
            lock(self._descriptor, fcntl.LOCK_EX, PATIENCE / 10 if self._failed else PATIENCE)
            if (size := self._size()) >= 0:
                break
            self._close()
        if size != self._end[0]:
            self._catch_up(size)

    def _size(self) -> int:
        """The size of the open file; -1 if the path no longer leads to it as it was."""
        try:
            found = os.lstat(self._path)
        except OSError:
            return -1
        return (
            found.st_size if self._identity == (found.st_ino, found.st_dev, found.st_mode) else -1
        )

    def _has_room(self, size: int) -> bool:
        space = os.fstatvfs(self._descriptor)
        largest = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        return space.f_bavail * space.f_frsize >= chain.LONGEST and (
            largest == resource.RLIM_INFINITY or size + chain.LONGEST <= largest
        )

    def _reserve(self, size: int) -> None:
        """Preallocate blocks, or a run that fills the disk would end its sandbox, unreviewed."""
        if HAS_FALLOCATE and self._descriptor >= 0 and self._reserved < size + _LOW:
            import ctypes

            from ringfence.linux.calls import libc

            # After a failure there is no reserve, which `ready` detects by writing.
            start, length = ctypes.c_int64(size), ctypes.c_int64(_RESERVE)
            libc.fallocate(self._descriptor, _KEEP_SIZE, start, length)
            self._reserved = size + _RESERVE

    def _open(self) -> None:
        try:
            self._descriptor = os.open(self._path, _FLAGS, 0o600)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            self._descriptor = os.open(self._path, _FLAGS, 0o600)
        found = os.fstat(self._descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "it is not a plain file")
        if found.st_nlink > 1:
            raise OSError(errno.ELOOP, "it is a link")
        if found.st_uid != os.geteuid():
            raise OSError(errno.EPERM, "it belongs to another user")
        self._identity = found.st_ino, found.st_dev, found.st_mode

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        self._identity, self._end, self._reserved = (0, 0, 0), (-1, chain.ORIGIN), 0
        if descriptor >= 0:
            os.close(descriptor)

    def _catch_up(self, size: int) -> None:
        last, unfinished = read_tail(self._descriptor, size)
        if stat.S_IMODE(self._identity[2]) != 0o600:  # Only now is it known to be a log.
            os.fchmod(self._descriptor, 0o600)
            self._identity = *self._identity[:2], os.fstat(self._descriptor).st_mode
        if whole := chain.checked(unfinished):
            os.write(self._descriptor, b"\n")
            self._end = size + 1, whole
            return
        if unfinished:
            size -= len(unfinished)
            os.ftruncate(self._descriptor, size)
        # Whoever first finds the new file carries the chain over, so a crash can't break it.
        self._end = size, last or last_in(f"{self._path}.1")
        if not size and self._end[1].number:
            self._write('"kind":"rotation"')
        if unfinished:
            self._write(f'"kind":"repair","data":{{"dropped_bytes":{len(unfinished)}}}')

    def _rotate(self, *, required: bool) -> bool:
        names = generations(self._path)
        try:
            # A gap, as a crash halfway leaves, is filled before any file is dropped.
            gap = max((i for i, name in enumerate(names) if not os.path.lexists(name)), default=0)
            for older, newer in pairwise(names[gap:]):
                os.rename(newer, older)
        except OSError as error:
            # What has already run is still recorded; `ready` keeps more from starting.
            if required or self._end[0] >= 2 * self._limit:
                raise OSError(error.errno, f"it can't be rotated ({error.strerror})") from None
            return False
        self._close()
        return True

    def _write(self, members: str) -> None:
        size, last = self._end
        line, link = chain.append_to(members, last)
        self._put(line)
        self._end = size + len(line), link

    def _put(self, data: bytes) -> None:
        """Write all of the data, or none of it."""
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._end[0])
            raise


def _file_size() -> int:
    try:
        size = kinds.size(least=4096).parse(os.environ.get("RINGFENCE_AUDIT_SIZE") or FILE_SIZE, "")
    except PolicyError as error:
        raise PolicyError(f"RINGFENCE_AUDIT_SIZE: {error}") from None
    return int(size or 2**62)


_writers: dict[str, Writer] = {}
_changing = threading.Lock()


def writer_for(path: str) -> Writer:
    """The writer that this whole process shares."""
    if writer := _writers.get(path):
        return writer
    with _changing:
        if len(_writers) >= _MOST_OPEN:
            _writers.pop(next(iter(_writers))).retire()
        return _writers.setdefault(path, Writer(path))


def _after_fork() -> None:
    # An inherited descriptor shares its lock with the parent's, so it would keep nobody out.
    global _changing
    _changing = threading.Lock()
    for writer in _writers.values():
        writer._close()
    _writers.clear()


os.register_at_fork(after_in_child=_after_fork)
