"""A box's folders with the plan and rulesets that go with them, which the next box can take over.

Making these costs as much as all the rest of a start. They pass on only when every process of the
last box is gone, and they are again exactly as they were made.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time

from ringfence.backends import scratch
from ringfence.backends.box import close_all
from ringfence.backends.directories import Directories

MAX_AGE = 30.0  # seconds; rules are on inodes, which an upgrade of the host replaces
MAX_VACANT = 16

Fingerprint = dict[str, tuple[object, ...]]


class Plot:
    def __init__(self, directories: Directories, plan: int, *, reusable: bool) -> None:
        self.directories = directories
        self.fds = [plan]
        """The plan as a file, and then the rulesets that the first guest built."""
        self._made = time.monotonic()
        linked = {top for top, _ in directories.links}  # These hold nothing else.
        own = directories.own if reusable else []
        self._emptied = [path for path in own if path in linked or not os.listdir(path)]
        self._fresh = self._fingerprint(None) if reusable else None

    @property
    def is_young(self) -> bool:
        return time.monotonic() - self._made < MAX_AGE

    def restore(self) -> bool:
        """Empty it, and say whether no trace of the last box is left."""
        if self._fresh is None or not self.is_young:
            return False
        try:
            for folder in (*self._emptied, f"{self.directories.root}/listings"):
                for entry in list(os.scandir(folder)):
                    if entry.is_dir(follow_symlinks=False):
                        os.chmod(entry.path, 0o700)
                        scratch.remove(entry.path)
                    else:
                        os.unlink(entry.path)
                os.utime(folder)
            self.directories.link_grants()
            return self._fingerprint(self._fresh) == self._fresh
        except OSError:
            return False

    def remove(self) -> None:
        close_all(self.fds)
        self.directories.remove()

    def _fingerprint(self, known: Fingerprint | None) -> Fingerprint:
        """It stops at the first difference from `known`, so a box can't make it long."""
        found: Fingerprint = {}
        pending = list(self.directories.own)
        while pending:
            status = os.lstat(path := pending.pop())
            mark = (status.st_ino, status.st_mode, status.st_gid, status.st_size, status.st_nlink)
            times = () if path in self._emptied else (status.st_mtime_ns, status.st_ctime_ns)
            found[path] = (*mark, *times)
            if known and known.get(path, ())[:-2] != found[path]:
                break
            found[path] += (_content(path, status), os.listxattr(path, follow_symlinks=False))
            if stat.S_ISDIR(status.st_mode) and path not in self._emptied:
                pending += (f"{path}/{name}" for name in os.listdir(path))
        return found


def _content(path: str, status: os.stat_result) -> bytes | str | None:
    """Times alone would miss a change in the tick in which the file was made."""
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(path)
    if not stat.S_ISREG(status.st_mode):
        return None
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, status.st_size)
    finally:
        os.close(fd)


class Vacancies:
    """The plots of one blueprint that no box is using. It keeps them only while it is open."""

    def __init__(self) -> None:
        self.is_open = False
        self._plots: list[Plot] = []
        self._guard = threading.Lock()

    def take(self) -> Plot | None:
        with contextlib.suppress(IndexError):
            while not (plot := self._plots.pop()).is_young or not os.path.isdir(
                plot.directories.root
            ):
                plot.remove()
            return plot
        return None

    def give_back(self, plot: Plot) -> None:
        if self.is_open and len(self._plots) < MAX_VACANT and plot.restore():
            with self._guard:
                if self.is_open:
                    return self._plots.append(plot)
        plot.remove()

    def close(self) -> None:
        with self._guard:
            self.is_open, plots, self._plots = False, self._plots, []
        for plot in plots:
            plot.remove()
