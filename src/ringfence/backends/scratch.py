"""Scratch folders on the host's disk, and the measuring of what a sandbox wrote there."""

import atexit
import contextlib
import errno
import itertools
import os
import stat
import threading
import time
from collections.abc import Iterable

from ringfence import state
from ringfence.linux.lease import Lease, abandoned

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_DEPTH = 128
_ENTRY_COST = 256  # An empty file isn't free.

_lease: Lease | None = None
_guard = threading.Lock()
_serial = itertools.count()


def parent() -> str:
    """The folder that holds this process's scratch folders."""
    global _lease
    with _guard:
        if _lease is None or not os.path.isdir(_lease.path):
            _lease = Lease(state.state_folder("scratch"))
        return _lease.path


def make(folder: str) -> str:
    name = str(next(_serial))
    os.mkdir(f"{folder}/{name}", 0o755)
    return name


def sweep() -> None:
    """Remove the scratch folders of callers that were killed."""
    for root in (state.state_root(), state.fallback_root()):
        for folder in abandoned(f"{root}/scratch"):
            with contextlib.suppress(OSError):
                remove(folder)


def remove(path: str) -> None:
    """Remove a tree that a sandbox made: of any depth, with any modes, following no link."""
    top = os.open(path, _FOLDER)
    try:
        # Folders are moved up to the top before they are emptied, so depth costs nothing.
        names = (f".{os.getpid()}.{number}" for number in _serial)
        pending = ["."]
        while pending:
            name = pending.pop()
            folder = os.open(name, _FOLDER, dir_fd=top)
            try:
                for entry in list(os.scandir(folder)):
                    if not entry.is_dir(follow_symlinks=False):
                        os.unlink(entry.name, dir_fd=folder)
                    elif not _remove_if_empty(entry.name, folder):
                        os.chmod(entry.name, 0o700, dir_fd=folder)
                        pending.append(next(names))
                        os.rename(entry.name, pending[-1], src_dir_fd=folder, dst_dir_fd=top)
            finally:
                os.close(folder)
            if name != ".":
                os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)
    os.rmdir(path)


def _remove_if_empty(name: str, folder: int) -> bool:
    try:
        os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        return False
    return True


class DiskGauge:
    """How much a sandbox has added to folders on the host's disks.

    Walking them is slow, and the free space of a disk moves with everybody's writes. So the free
    space says when a walk is needed, and the walk says how much of the growth is the sandbox's.
    """

    def __init__(self, folders: list[str], scratch: str | None) -> None:
        self._folders = folders
        self._scratch = scratch
        self._disks = {os.stat(path).st_dev: path for path in filter(None, [*folders, scratch])}
        self._since = 0
        self._level = self._grown = self._grown_at_walk = 0
        self._next_walk = self._next_routine_walk = 0.0
        self.used = 0
        """As of the last walk."""

    def begin(self) -> None:
        self._since = time.time_ns() - 20_000_000  # File times come from a coarser clock.
        self._level = self._read_level()
        self._next_routine_walk = time.monotonic() + 1

    def ceiling(self) -> int:
        """The most that can be in use now."""
        level = self._read_level()
        self._grown += max(0, level - self._level)
        self._level = level
        return self.used + self._grown - self._grown_at_walk

    def due(self, room: int, *, final: bool) -> bool:
        if not self._since:
            return False
        ceiling, now = self.ceiling(), time.monotonic()
        if final:
            return ceiling >= 0.8 * room
        threshold = room if self.used >= 0.8 * room else 0.8 * room
        grown = ceiling > self.used and ceiling >= threshold
        # Somebody's deletions can hide the growth, so now and then there is a walk anyway.
        return now >= self._next_walk and (grown or now >= self._next_routine_walk)

    def walk(self, nameless: Iterable[os.stat_result]) -> None:
        started, ceiling, grown = time.monotonic(), self.ceiling(), self._grown
        new = 0
        seen: set[tuple[int, int]] = set()
        try:
            tops = [*self._folders, *_reachable(self._scratch)]
            changed = (found for top in tops for found in _stats(top, None, 0))
            unlinked = (found for found in nameless if found.st_dev in self._disks)
            for found in itertools.chain(changed, unlinked):
                if found.st_ctime_ns >= self._since and (found.st_dev, found.st_ino) not in seen:
                    seen.add((found.st_dev, found.st_ino))
                    new += max(found.st_blocks * 512, _ENTRY_COST)
            # A big old file that was only touched is no growth.
            self.ceiling()
            self.used = min(new, self._grown)
        except OSError:
            # It has put something out of our sight, so all of the growth is taken to be its own.
            self.used = ceiling
        self._grown_at_walk = grown
        now = time.monotonic()
        self._next_walk = now + (now - started)
        self._next_routine_walk = now + max(1.0, 100 * (now - started))

    def _read_level(self) -> int:
        level = 0
        for folder in self._disks.values():
            with contextlib.suppress(OSError):
                disk = os.statvfs(folder)
                level += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
                level += (disk.f_files - disk.f_ffree) * _ENTRY_COST
        return level


def _reachable(scratch: str | None) -> list[str]:
    """The parts of a scratch folder that the sandbox fills, which an overlay's work folder isn't."""
    names = os.listdir(scratch) if scratch else []
    return [f"{scratch}/{name}" for name in names if not name.endswith(".work")]


def _stats(name: str, parent: int | None, depth: int) -> Iterable[os.stat_result]:
    try:
        found = os.lstat(name, dir_fd=parent)
        yield found
        if not stat.S_ISDIR(found.st_mode):
            return
        folder = os.open(name, _FOLDER, dir_fd=parent)
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:
        if os.lstat(name, dir_fd=parent).st_uid != os.geteuid():
            return  # Somebody else's folder is closed to the sandbox too.
        raise
    try:
        if depth > _MAX_DEPTH:
            raise OSError(errno.ELOOP, "too deep")
        for entry in os.listdir(folder):
            yield from _stats(entry, folder, depth + 1)
    finally:
        os.close(folder)


@atexit.register
def _remove_at_exit() -> None:
    if _lease is not None and _lease.fd >= 0:
        with contextlib.suppress(OSError):
            remove(_lease.path)
        _lease.release()


def _forget_in_child() -> None:
    global _lease, _guard
    _lease, _guard = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
