"""Answers socket calls on `landlock`, which has no network namespace.

The supervisor makes every socket, and so can bind and connect it to its own copy of an address.
Only `pidfd_getfd` could fetch a socket that the caller had made, and Docker refuses that. The
supervisor closes its copy once the socket listens or is connected, after which the socket can't
be aimed anywhere else.
"""

from __future__ import annotations

import _socket as socket
import contextlib
import errno
import os
import stat
import struct
import time

from ringfence.guest import process_list
from ringfence.guest.supervisor import socket_calls
from ringfence.guest.supervisor.call import Call, RetryLater, failure, signed
from ringfence.guest.supervisor.changes import Changes
from ringfence.guest.supervisor.loopback import Loopback
from ringfence.guest.supervisor.paths import CWD, FolderEntry
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.linux import notify, proc

MAX_IDLE = 1024  # sockets that are neither connected nor listening
_KIND = 0xF
_DATAGRAMS = (socket.SOCK_DGRAM, socket.SOCK_RAW)
_MOST_ADDRESS = 128

_FAMILY = struct.pack("=H", socket.AF_UNIX)
_MOST_PATH = 108


class Sockets:
    def __init__(self, local: UnixSockets, loopback: Loopback | None, datagrams: bool) -> None:
        """With no `loopback`, the sandbox has the host's network.

        `datagrams` says that the kernel keeps a unix datagram from the host's sockets.
        """
        self._local, self._loopback, self._datagrams = local, loopback, datagrams
        self._held: dict[int, tuple[int, int, int]] = {}  # by inode: descriptor, family, kind
        self._close_at = 64

    def make(self, call: Call, family: int, flags: int, protocol: int) -> int:
        family, flags, protocol = signed(family), signed(flags), signed(protocol)
        kind = flags & _KIND
        if self._loopback and family == socket.AF_INET6:
            return -errno.EAFNOSUPPORT
        is_confined = self._loopback and family == socket.AF_INET
        if is_confined and kind == socket.SOCK_DGRAM:
            # A real UDP socket could send anywhere. This can't, but still answers about interfaces.
            fd = socket_calls.make(socket.AF_UNIX, flags & ~_KIND | socket.SOCK_SEQPACKET)
        elif is_confined and (
            kind != socket.SOCK_STREAM or protocol not in (0, socket.IPPROTO_TCP)
        ):
            return -errno.EPROTONOSUPPORT
        else:
            fd = socket_calls.make(
                family, self._safe(flags) if family == socket.AF_UNIX else flags, protocol
            )
        call.hold(fd)
        if is_confined and kind == socket.SOCK_STREAM:
            socket_calls.keep_to_loopback(fd)
        if len(self._held) >= self._close_at:
            self._close_unused()
        if len(self._held) >= MAX_IDLE:
            return -errno.ENFILE
        self._held[os.fstat(fd).st_ino] = os.dup(fd), family, kind
        return call.give(fd, flags)

    def _safe(self, flags: int) -> int:
        """Turn SOCK_DGRAM into SOCK_SEQPACKET, since each datagram could name any destination."""
        if flags & _KIND in _DATAGRAMS and not self._datagrams:
            return flags & ~_KIND | socket.SOCK_SEQPACKET
        return flags

    def make_pair(self, call: Call, flags: int, result: int) -> int:
        flags = signed(flags)
        if self._safe(flags) == flags:
            return notify.CONTINUE
        ends = [
            call.hold(end.detach()) for end in socket.socketpair(socket.AF_UNIX, self._safe(flags))
        ]
        theirs = [notify.give(call.listener, call.ticket, end, flags) for end in ends]
        call.write(result, struct.pack("2i", *theirs))
        return 0

    def bind(self, call: Call, number: int, address: int, size: int) -> int:
        if (inode := self._inode(call, number)) not in self._held:
            return -errno.EINVAL
        # A port or name stays taken while we hold a socket that its caller has closed.
        try:
            return self._bind(call, *self._held[inode], read_address(call, address, size))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        self._close_unused()
        return self._bind(call, *self._held[inode], read_address(call, address, size))

    def _bind(self, call: Call, fd: int, family: int, kind: int, address: bytes) -> int:
        if family == socket.AF_UNIX:
            self._local.bind(call, fd, kind, address)
        elif family == socket.AF_INET and self._loopback:
            if kind != socket.SOCK_STREAM:
                return -errno.EACCES
            self._loopback.bind(fd, address)
        else:
            socket_calls.bind(fd, address)
        return 0

    def listen(self, call: Call, number: int, backlog: int) -> int:
        if (inode := self._inode(call, number)) not in self._held:
            return 0  # It listens already, or is connected and never will.
        fd, family, kind = self._held[inode]
        if family == socket.AF_INET and self._loopback:
            if kind != socket.SOCK_STREAM:
                return -errno.EOPNOTSUPP
            self._loopback.claim(fd)
        elif family == socket.AF_UNIX and not socket_calls.name(fd)[2]:
            return -errno.EINVAL  # With SO_PASSCRED, a failed connect gives it an abstract name.
        socket_calls.listen(fd, signed(backlog))
        os.close(self._held.pop(inode)[0])
        return 0

    def connect(self, call: Call, number: int, address: int, size: int) -> int:
        if (inode := self._inode(call, number)) not in self._held:
            return -errno.EISCONN
        fd, family, kind = self._held[inode]
        target, waits = read_address(call, address, size), os.get_blocking(fd)
        if family == socket.AF_UNIX:
            problem = socket_calls.connect(fd, self._local.target(call, kind, target))
        elif family == socket.AF_INET and self._loopback:
            is_tcp = kind == socket.SOCK_STREAM
            problem = self._loopback.connect(fd, target) if is_tcp else errno.ENETUNREACH
        else:
            problem = socket_calls.connect(fd, target)
        if waits and problem in (errno.EINPROGRESS, errno.EALREADY, errno.EAGAIN):
            raise RetryLater
        if problem in (0, errno.EINPROGRESS) and kind not in _DATAGRAMS:
            os.close(self._held.pop(inode)[0])
        return -problem

    def _inode(self, call: Call, number: int) -> int:
        try:
            target = os.readlink(call.link(number))
        except FileNotFoundError:
            raise failure(errno.EBADF) from None
        if not target.startswith(b"socket:["):
            raise failure(errno.ENOTSOCK)
        return int(target[8:-1])

    def _close_unused(self) -> None:
        """Close the held sockets that no process of the sandbox has any more."""
        theirs = set()
        for pid in process_list.members():
            for name in proc.listdir(f"{pid}/fd"):
                with contextlib.suppress(OSError):
                    theirs.add(os.readlink(f"/proc/{pid}/fd/{name}"))
        for inode in [inode for inode in self._held if f"socket:[{inode}]" not in theirs]:
            os.close(self._held.pop(inode)[0])
        self._close_at = min(MAX_IDLE, len(self._held) + 64)


def read_address(call: Call, address: int, size: int) -> bytes:
    if not 2 <= signed(size) <= _MOST_ADDRESS:
        raise failure(errno.EINVAL)
    return call.read(address, signed(size))


class UnixSockets:
    """Lets a sandbox reach the unix sockets that it made, and those that the policy names.

    Any user of the host can reach an abstract name, so each becomes a file in a private folder.
    """

    def __init__(
        self, resolver: PathResolver, changes: Changes, granted: list[bytes], private: bytes
    ) -> None:
        """`private` is a folder of the sandbox's own."""
        self._resolver, self._changes, self._granted = resolver, changes, granted
        self._private, self._prefix = private, b"@" + os.urandom(4).hex().encode()

    def bind(self, call: Call, fd: int, kind: int, address: bytes) -> None:
        path = self._path(kind, address[2:] or b"\0" + os.urandom(8))
        entry = self._changes.entry(call, CWD, path)
        if entry.folder.real == self._private and entry.name.startswith(self._prefix):
            self._free_if_closed(call, entry)
        start = self._resolver.descriptor(call, CWD).fd
        # Programs ask a socket for its name, so it is bound by the one given if that is true.
        # Where a folder is split, every rename comes through us, so none can race this.
        if self._resolver.resolve(call, CWD, path, False).path != path or len(path) >= _MOST_PATH:
            is_short = len(entry.real) < _MOST_PATH
            start, path = entry.folder.fd, entry.real if is_short else entry.name
        call.take_umask()
        began = time.time_ns()
        os.fchdir(start)
        try:
            socket_calls.bind(fd, _FAMILY + path)
        finally:
            os.chdir("/")
        self._resolver.ownership.record(entry, began)

    def target(self, call: Call, kind: int, address: bytes) -> bytes:
        """What to connect to in place of `address`."""
        resolver, path = self._resolver, self._path(kind, address[2:])
        try:
            found = resolver.find(call, resolver.resolve(call, CWD, path), True)
        except FileNotFoundError:
            if self._prefix not in path:
                raise
            call.missed = None
            raise failure(errno.ECONNREFUSED) from None
        status = os.fstat(found.fd)
        if not stat.S_ISSOCK(status.st_mode) and resolver.shows(found):
            raise failure(errno.ECONNREFUSED)
        if found.real not in self._granted and not resolver.ownership.was_made(found):
            call.note = b"r" + found.real
            raise failure(errno.EACCES if resolver.shows(found) else errno.ENOENT)
        return _FAMILY + found.fd_path

    def _path(self, kind: int, name: bytes) -> bytes:
        """The file for an address. Each kind of socket has abstract names of its own."""
        if not name[:1].strip(b"\0"):
            name = b"%s%x" % (self._prefix, hash((kind, name)) % (1 << 64))
        path = name.partition(b"\0")[0]
        # Where the whole path was too long to bind, the socket gives the bare name as its own.
        return self._private + b"/" + path if path.startswith(self._prefix) else path

    def _free_if_closed(self, call: Call, entry: FolderEntry) -> None:
        """Free the file of an abstract name whose socket is closed.

        A datagram socket's `connect` tells whether it is, and the owner sees nothing of that.
        """
        probe = call.hold(socket_calls.make(socket.AF_UNIX, socket.SOCK_DGRAM))
        address = _FAMILY + entry.folder.fd_path + b"/" + entry.name
        if socket_calls.connect(probe, address) == errno.ECONNREFUSED:
            os.unlink(entry.name, dir_fd=entry.folder.fd)
