"""Unix sockets: a sandbox reaches those that it made and those that the policy names.

Any user of the host can reach an abstract name, so each becomes a file in a private folder.
"""

from __future__ import annotations

import _socket as socket
import errno
import os
import stat
import struct
import time

from ringfence.guest.supervisor import endpoints
from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.changing import Changer
from ringfence.guest.supervisor.finder import CWD, Entry, Finder

_FAMILY = struct.pack("=H", socket.AF_UNIX)
_MOST_PATH = 108


class LocalSockets:
    def __init__(
        self, finder: Finder, changer: Changer, granted: list[bytes], private: bytes
    ) -> None:
        """`private` is a folder of the sandbox's own."""
        self._finder, self._changer, self._granted = finder, changer, granted
        self._private, self._prefix = private, b"@" + os.urandom(4).hex().encode()

    def bind(self, call: Call, fd: int, kind: int, address: bytes) -> None:
        path = self._path(kind, address[2:] or b"\0" + os.urandom(8))
        entry = self._changer.entry(call, CWD, path)
        if entry.folder.real == self._private and entry.name.startswith(self._prefix):
            self._free_if_closed(call, entry)
        start = self._finder.descriptor(call, CWD).fd
        # Programs ask a socket for its name, so it is bound by the one given if that is true.
        # Where a folder is split, every rename comes through us, so none can race this.
        if self._finder.spot(call, CWD, path, False).path != path or len(path) >= _MOST_PATH:
            is_short = len(entry.real) < _MOST_PATH
            start, path = entry.folder.fd, entry.real if is_short else entry.name
        call.take_umask()
        began = time.time_ns()
        os.fchdir(start)
        try:
            endpoints.bind(fd, _FAMILY + path)
        finally:
            os.chdir("/")
        self._finder.ownership.record(entry, began)

    def target(self, call: Call, kind: int, address: bytes) -> bytes:
        """What to connect to in place of `address`."""
        finder, path = self._finder, self._path(kind, address[2:])
        try:
            found = finder.find(call, finder.spot(call, CWD, path), True)
        except FileNotFoundError:
            if self._prefix not in path:
                raise
            call.missed = None
            raise failure(errno.ECONNREFUSED) from None
        status = os.fstat(found.fd)
        if not stat.S_ISSOCK(status.st_mode) and finder.shows(found):
            raise failure(errno.ECONNREFUSED)
        if found.real not in self._granted and not finder.ownership.was_made(found):
            call.note = b"r" + found.real
            raise failure(errno.EACCES if finder.shows(found) else errno.ENOENT)
        return _FAMILY + found.again

    def _path(self, kind: int, name: bytes) -> bytes:
        """The file for an address. Each kind of socket has abstract names of its own."""
        if not name[:1].strip(b"\0"):
            name = b"%s%x" % (self._prefix, hash((kind, name)) % (1 << 64))
        path = name.partition(b"\0")[0]
        # Where the whole path was too long to bind, the socket gives the bare name as its own.
        return self._private + b"/" + path if path.startswith(self._prefix) else path

    def _free_if_closed(self, call: Call, entry: Entry) -> None:
        """An abstract name goes with its socket. A datagram's `connect` tells, and isn't seen."""
        probe = call.hold(endpoints.make(socket.AF_UNIX, socket.SOCK_DGRAM))
        address = _FAMILY + entry.folder.again + b"/" + entry.name
        if endpoints.connect(probe, address) == errno.ECONNREFUSED:
            os.unlink(entry.name, dir_fd=entry.folder.fd)
