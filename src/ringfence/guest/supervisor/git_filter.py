"""Stands between programs and git's `config` and `index` in a folder that is written directly.

Programs read a config with its tokens masked, and an index that skips the hidden files. Git
replaces both by renaming a lock file, and that is when the host's own is brought up to date: with
the harmless settings, and without the skipping. Other settings stay in the private layer, and
so do the steps of a rebase if one of them runs a command.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from typing import TYPE_CHECKING, Any

from ringfence.git import config, index, shown, steps
from ringfence.guest.supervisor.call import failure
from ringfence.guest.supervisor.paths import below
from ringfence.linux import calls

if TYPE_CHECKING:
    from ringfence.guest.supervisor.paths import Entry, Found
    from ringfence.guest.supervisor.private import PrivateLayer

MAX_BYTES = 64 << 20
_MOST_COPIES = 64
_MOST_LOGS = 20_000
_NAMES = (b"/config", b"/config.worktree")
_IN_GIT = re.compile(rb"/\.git/(?:modules/.+/|worktrees/[^/]+/)?[^/]+\Z", re.I | re.S)
_ELSEWHERE = re.compile(rb"/(?:refs|logs|rr-cache)/")  # A branch may be called "config".


class GitFilter:
    def __init__(self, plan: dict[str, Any], layer: PrivateLayer) -> None:
        self._layer = layer
        self._known, self._named = set(plan["configs"]), plan["grants"]
        self._skipped: dict[bytes, list[bytes]] = plan["skipped"]  # hidden paths, by index
        self._copies: dict[bytes, tuple[bytes, int]] = {}  # the host's content, and the copy
        self._logs = set(plan["logs"])  # with a token in them
        others = (*self._known, *self._skipped, *self._logs)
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
            self._layer.names.add(os.path.basename(moved))

    def read(self, path: bytes) -> bytes:
        """One of the host's files, as programs may see it."""
        data = _read(path)
        if self.is_config(path):
            return config.mask(data)
        return shown.as_shown(shown.LOG, data) if path in self._logs else data

    def stand_in(self, found: Found) -> Found:
        """The file that programs get for `found`: itself, or a filtered copy in memory.

        The copy is kept while the file is unchanged, since `cp` checks that it opens what it saw.
        """
        real = found.real.removesuffix(b" (deleted)")
        is_config = self.is_config(real) and self._layer.original(real) == real
        if not (is_config or real in self._skipped or real in self._logs):
            return found
        status = os.fstat(found.fd)
        if not stat.S_ISREG(status.st_mode):
            return found
        data = _read(found.again, follow=True)
        known, fd = self._copies.pop(real, (b"", -1))
        if fd < 0 or known != data:
            _close(fd)
            kind = shown.CONFIG if is_config else shown.LOG if real in self._logs else shown.INDEX
            fd = _copy(shown.as_shown(kind, data, tuple(self._skipped.get(real, ()))), data)
        if fd < 0:
            return found
        if len(self._copies) >= _MOST_COPIES:
            _close(self._copies.pop(next(iter(self._copies)))[1])
        self._copies[real] = data, fd
        os.fchmod(fd, status.st_mode & 0o777)
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))  # Git goes by an index's time.
        return found._replace(fd=fd)

    def replace(self, lock: Entry, path: bytes) -> bool:
        """Do what renaming `lock` to `path` stands for, if that is a file that is filtered."""
        layer = self._layer
        tree = layer.written_around(path)
        is_config = self.is_config(path) and layer.root_of(path, False) == path
        name = os.fsdecode(b"/".join(path.split(b"/")[-2:]))
        is_steps = name in steps.HARMLESS_LINES and layer.root_of(path, False) == path
        if not tree or not (is_config or is_steps or path in self._skipped):
            return False
        if layer.locate(os.path.dirname(path)) or any(map(os.path.islink, (lock.real, path))):
            return False
        try:
            if is_config:
                self._merge(path, _read(lock.real), tree)
            elif is_steps:
                if not steps.runs_nothing(name, data := _read(lock.real)):
                    return False
                _update(path, data)
                layer.release(path)
            else:
                shown_ns = os.stat(path).st_mtime_ns if os.path.exists(path) else 0
                data = index.unskip(_read(lock.real), self._skipped[path], _read(path), shown_ns)
                _update(path, data)
        except ValueError:
            return False
        os.unlink(lock.name, dir_fd=lock.folder.fd)
        return True

    def _merge(self, path: bytes, theirs: bytes, tree: bytes) -> None:
        layer, host = self._layer, _read(path)
        base = _read(layer.bases + path) if path in layer.roots else config.mask(host)
        folder = os.fsdecode(os.path.dirname(path))
        safe, whole, *_ = config.merge(base, theirs, host, folder=folder, tree=os.fsdecode(tree))
        if safe != host or not os.path.exists(path):
            _update(path, safe)
        if safe == whole:
            return layer.release(path)
        save(layer.hold(path), config.mask(whole))
        save(layer.bases + path, config.mask(safe))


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


def _read(path: bytes, follow: bool = False) -> bytes:
    """A regular file's content, or nothing if there is no file."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW * (not follow))
    except FileNotFoundError:
        return b""
    with open(fd, "rb") as file:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_BYTES:
            raise failure(errno.EINVAL)
        return file.read(found.st_size)


def _update(path: bytes, data: bytes) -> None:
    """Replace one of the host's files, which keeps its mode."""
    save(path, data, os.stat(path).st_mode if os.path.exists(path) else 0o644, sync=True)


def save(path: bytes, data: bytes, mode: int = 0o644, *, sync: bool = False) -> None:
    """Put a whole new file at `path`, which no program has open."""
    draft = b"%s/.ringfence-%s" % (os.path.dirname(path), os.urandom(6).hex().encode())
    try:
        with open(draft, "xb") as file:
            os.fchmod(file.fileno(), mode & 0o777)
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.rename(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
