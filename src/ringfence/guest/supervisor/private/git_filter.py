"""What the supervisor shows of git's files in a folder of the host's that is used directly.

Programs read configs and logs with their tokens masked, and an index that skips the hidden
files.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from typing import TYPE_CHECKING

from ringfence.git import config, shown
from ringfence.guest.supervisor.call import failure
from ringfence.guest.supervisor.paths import below
from ringfence.guest.supervisor.private.files import (
    read_file,
)
from ringfence.linux import calls

if TYPE_CHECKING:
    from ringfence.guest.supervisor.paths import FoundFile
    from ringfence.guest.supervisor.spec import PrivateLayerPlan

_MOST_COPIES = 64
_MOST_LOGS = 20_000
_NAMES = (b"/config", b"/config.worktree")
_IN_GIT = re.compile(rb"/\.git/(?:modules/.+/|worktrees/[^/]+/)?[^/]+\Z", re.I | re.S)
_ELSEWHERE = re.compile(rb"/(?:refs|logs|rr-cache)/")  # A branch may be called "config".


class GitFilter:
    def __init__(self, plan: PrivateLayerPlan) -> None:
        self._layer_files = plan["folder"] + b"/files"
        self._known, self._named = set(plan["configs"]), plan["grants"]
        self.skipped = plan["skipped"]  # hidden paths, by index
        self._copies: dict[bytes, tuple[bytes, int]] = {}  # the host's content, and the copy
        self._logs = set(plan["logs"])  # with a token in them
        others = (*self._known, *self.skipped, *self._logs)
        self.names = {b"config", b"config.worktree", *map(os.path.basename, others)}

    def is_config(self, path: bytes) -> bool:
        if not (path.lower().endswith(_NAMES) or path in self._known) or path in self._named:
            return False
        match = _IN_GIT.search(path)
        return path in self._known or bool(match and not _ELSEWHERE.search(match[0]))

    def is_masked_log(self, real: bytes) -> bool:
        return real.removesuffix(b" (deleted)") in self._logs

    def follow(self, old: bytes, new: bytes) -> None:
        """Keep masking the logs that a rename moves, as `git branch -m` does.

        No later sandbox would know one outside its `logs` folder, so `mv` has to copy it there.
        """
        for log in [log for log in self._logs if below(log, old)]:
            top, logs, _ = log.rpartition(b"/logs/refs/")
            moved = new + log[len(old) :]
            if not (logs and moved.startswith(top + logs)) or len(self._logs) >= _MOST_LOGS:
                raise failure(errno.EXDEV)
            self._logs.add(moved)
            self.names.add(os.path.basename(moved))

    def read(self, path: bytes) -> bytes:
        """One of the host's files, as programs may see it."""
        data = read_file(path)
        if self.is_config(path):
            return config.mask(data)
        return shown.as_shown(shown.LOG, data) if path in self._logs else data

    def stand_in(self, found: FoundFile) -> FoundFile:
        """The file that programs get for `found`: itself, or a filtered copy in memory.

        The copy is kept while the file is unchanged, since `cp` checks that it opens what it saw.
        """
        real = found.real.removesuffix(b" (deleted)")
        is_config = self.is_config(real) and not below(real, self._layer_files)
        if not (is_config or real in self.skipped or real in self._logs):
            return found
        status = os.fstat(found.fd)
        if not stat.S_ISREG(status.st_mode):
            return found
        data = read_file(found.fd_path, follow=True)
        known, fd = self._copies.pop(real, (b"", -1))
        if fd < 0 or known != data:
            _close(fd)
            kind = shown.CONFIG if is_config else shown.LOG if real in self._logs else shown.INDEX
            fd = _copy(shown.as_shown(kind, data, tuple(self.skipped.get(real, ()))), data)
        if fd < 0:
            return found
        if len(self._copies) >= _MOST_COPIES:
            _close(self._copies.pop(next(iter(self._copies)))[1])
        self._copies[real] = data, fd
        os.fchmod(fd, status.st_mode & 0o777)
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))  # Git goes by an index's time.
        return found._replace(fd=fd)


def _copy(data: bytes, original: bytes) -> int:
    """A file in memory, or -1 if the original will do."""
    if data == original:
        return -1
    with open(fd := calls.memfd_create("git"), "wb", closefd=False) as file:
        file.write(data)
    return fd


def _close(fd: int) -> None:
    if fd >= 0:
        os.close(fd)
