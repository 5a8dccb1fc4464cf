"""Unix sockets: a sandbox reaches those that it made and those that the policy names."""

from __future__ import annotations

import _socket as socket
import errno
import os
import stat
import struct
import time

from ringfence.launcher.supervisor import endpoints
from ringfence.launcher.supervisor.call import Call, failure
from ringfence.launcher.supervisor.changing import Changer
from ringfence.launcher.supervisor.finder import CWD, Finder

MAX_NAMED = 65536
_FAMILY = struct.pack("=H", socket.AF_UNIX)
_MOST_PATH = 108
_CLOCK_SLACK = 20_000_000  # File times come from a coarser clock.


class LocalSockets:
    def __init__(self, finder: Finder, changer: Changer, granted: list[bytes]) -> None:
        self._finder, self._changer, self._granted = finder, changer, granted
        self._own: dict[tuple[int, int, int], None] = {}
        self._prefix = b"\0" + os.urandom(6).hex().encode()

    def bind(self, call: Call, fd: int, address: bytes) -> None:
        if not address[2:3].strip(b"\0"):
            return endpoints.bind(fd, self._abstract(address[3:] or os.urandom(4).hex().encode()))
        path = address[2:].partition(b"\0")[0]
        entry = self._changer.entry(call, CWD, path)
        start = self._finder.descriptor(call, CWD).fd
        # Programs ask a socket for its name, so it is bound by the one given if that is true.
        # Where a folder is split, every rename comes through us, so none can race this.
        if self._finder.spot(call, CWD, path, False).path != path:
            is_short = len(entry.real) < _MOST_PATH
            start, path = entry.folder.fd, entry.real if is_short else entry.name
        call.take_umask()
        began = time.time_ns()
        os.fchdir(start)
        try:
            endpoints.bind(fd, _FAMILY + path)
        finally:
            os.chdir("/")
        made = os.lstat(entry.name, dir_fd=entry.folder.fd)
        # One of the host's may have been moved here meanwhile, but it can't be made to look new.
        if made.st_mtime_ns >= began - _CLOCK_SLACK:
            self._own[_identity(made)] = None
        if len(self._own) > MAX_NAMED:
            del self._own[next(iter(self._own))]

    def target(self, call: Call, address: bytes) -> bytes:
        """What to connect to in place of `address`."""
        if not address[2:3].strip(b"\0"):
            return self._abstract(address[3:])
        finder = self._finder
        found = finder.find(call, finder.spot(call, CWD, address[2:].partition(b"\0")[0]), True)
        status = os.fstat(found.fd)
        if not stat.S_ISSOCK(status.st_mode) and finder.shows(found):
            raise failure(errno.ECONNREFUSED)
        if found.real not in self._granted and _identity(status) not in self._own:
            call.note = b"r" + found.real
            raise failure(errno.EACCES if finder.shows(found) else errno.ENOENT)
        return _FAMILY + found.again

    def _abstract(self, name: bytes) -> bytes:
        """Names with no file are shared by the whole host, so each sandbox's get a prefix."""
        whole = self._prefix + name.removeprefix(self._prefix[1:])
        if len(whole) > _MOST_PATH:
            whole = self._prefix + b"%x" % hash(whole)
        return _FAMILY + whole


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_dev, status.st_ino, status.st_mtime_ns
