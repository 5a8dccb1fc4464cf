"""Scratch folders on the host's disk, and the leftover mount points in them.

Each caller's process has one leased folder in the state folder, with a subfolder for each box.
It is removed at exit, or swept by a later process if the caller is killed.
"""

import atexit
import contextlib
import errno
import itertools
import os
import stat
import threading
import time
from collections.abc import Iterable

from ringfence import safefs, state
from ringfence.linux import calls
from ringfence.linux.lease import Lease, abandoned
from ringfence.linux.mounts import Mount
from ringfence.paths import within

_EXIT_TRIES = 50

_exiting = False
_lease: Lease | None = None
_guard = threading.Lock()
_serial = itertools.count()
_overdue: list[str] = []


def parent() -> str:
    """The folder that holds this process's scratch folders."""
    global _lease
    with _guard:
        # The caller's exit handlers may still want a sandbox, but a new folder made by the pool's
        # threads would be left behind.
        if _exiting and _lease and threading.current_thread() is not threading.main_thread():
            return _lease.path
        if _lease is None or not os.path.isdir(_lease.path):
            _lease = Lease(state.state_folder("scratch"))
        return _lease.path


def make(folder: str) -> str:
    name = str(next(_serial))
    os.mkdir(f"{folder}/{name}", 0o755)
    return name


def open_each(paths: dict[str, str], folder: int | None = None) -> dict[str, int]:
    """A descriptor in place of each path that can be opened."""
    opened = {}
    for key, path in paths.items():
        with contextlib.suppress(OSError):
            opened[key] = safefs.open_folder(path, folder)
    return opened


def sweep() -> None:
    """Remove the scratch folders of callers that were killed."""
    for root in (state.state_root(), state.fallback_root()):
        for folder in abandoned(f"{root}/scratch"):
            with contextlib.suppress(OSError):
                safefs.remove(folder)


def discard(path: str) -> None:
    """Remove a box's folder. What stays is swept with the folder that holds it."""
    _overdue.append(path)
    with contextlib.suppress(IndexError):
        while path := _overdue.pop():
            try:
                safefs.remove(path)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):  # The next call tries again.
                    return _overdue.append(path)


def remove_at_exit(lease: Lease) -> None:
    """Remove a leased folder. It retries, since other threads may be making or removing boxes."""
    global _exiting
    if lease.fd < 0:  # A fork inherits the exit handlers, and the folder is its parent's.
        return
    _exiting = True
    for _ in range(_EXIT_TRIES):
        with contextlib.suppress(OSError):
            safefs.remove(lease.path)
        if not os.path.exists(lease.path):
            break
        time.sleep(0.005)
    lease.release()


@atexit.register
def _remove_at_exit() -> None:
    if _lease is not None:
        remove_at_exit(_lease)


def _forget_in_child() -> None:
    global _lease, _guard, _exiting
    _lease, _guard, _exiting = None, threading.Lock(), False
    _overdue.clear()


os.register_at_fork(after_in_child=_forget_in_child)


class MountPoints:
    def __init__(self, scratch: int, shared: dict[str, str], mounts: Iterable[Mount]) -> None:
        """Note the mount points that a second box will have to create in the folders that it
        shares.

        `shared` gives each shared folder's name in `scratch`, by its path inside.
        """
        self._scratch = os.dup(scratch)
        self._paths: set[str] = set()
        for step in mounts:
            for target, name in shared.items():
                if step.ours and within(step.target, target):
                    path = name + step.target[len(target) :]
                    while path != name and not os.access(
                        path, os.F_OK, dir_fd=scratch, follow_symlinks=False
                    ):
                        self._paths.add(path)
                        path = os.path.dirname(path)

    def erase(self) -> None:
        """Remove the mount points that are still empty. The folders around them are hostile."""
        scratch, self._scratch = self._scratch, -1
        if scratch < 0:
            return
        for path in sorted(self._paths, reverse=True):
            with contextlib.suppress(OSError):
                above, name = os.path.split(path)
                folder = calls.locate(scratch, above)
                try:
                    found = os.lstat(name, dir_fd=folder)
                    if stat.S_ISDIR(found.st_mode):
                        os.rmdir(name, dir_fd=folder)
                    elif stat.S_ISLNK(found.st_mode) or not found.st_size:
                        os.unlink(name, dir_fd=folder)
                finally:
                    os.close(folder)
        os.close(scratch)
