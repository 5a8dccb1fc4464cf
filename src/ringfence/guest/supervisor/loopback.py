"""TCP for a `landlock` sandbox, which shares the host's loopback, as the supervisor provides it.

The sandbox reaches its own servers, the proxy and the resolver. Its servers get an address in
127.0.0.0/8 that is theirs alone, so two sandboxes can use one port, and none can pose as a
service on 127.0.0.1. They take only connections that have the sandbox's `TcpKey`.
"""

from __future__ import annotations

import _socket as socket
import contextlib
import ctypes
import errno
import os
import select
import struct
import sys
from collections.abc import Sequence
from typing import Callable  # noqa: UP035

from ringfence.guest.supervisor import socket_calls
from ringfence.guest.supervisor.call import failure
from ringfence.linux import RESOLVER
from ringfence.linux.calls import check, libc

_FIRST_OWN = 0x7F400000  # There are fewer pids than addresses from here to the proxy's stand-ins.
_NOBODYS = socket.inet_aton("127.63.255.254")
_RESOLVER = socket.inet_aton(RESOLVER), 53
_ANY, _LOCALHOST = bytes(4), socket.inet_aton("127.0.0.1")
_LISTENING = b"0A"
_PAIRING_TIME = 1000  # milliseconds

MAX_CLIENTS = 128
_MOST_WAITING = 1024
_MOST_QUERY = 2048

_MD5SIG_EXT, _FOR_PREFIX = 32, 1
_ATTACH_FILTER, _LOCK_FILTER = 26, 44
_IP_HEADER = -0x100000 & 0xFFFFFFFF  # SKF_NET_OFF
_FULL_TIMESTAMPS = bytes([68, 20, 21, 0])  # The kernel passes this option's 16 bytes on unchanged.


def own_address() -> bytes:
    return (_FIRST_OWN + os.getpid()).to_bytes(4, "big")


class Loopback:
    def __init__(
        self, lookups: DnsRelay, proxy: int | None, ports: Sequence[int], local_ports: Sequence[int]
    ) -> None:
        """`proxy` is sent each connection to `ports` anywhere, and to `local_ports` here."""
        self._lookups, self._proxy = lookups, proxy
        self._ports, self._local_ports = ports, local_ports
        self._own = own_address()
        self._served: set[int] = set()
        self._key = TcpKey()

    def bind(self, fd: int, address: bytes) -> None:
        host, port = socket_calls.unpack(address)
        if host != _ANY and host[0] != 127:
            raise failure(errno.EADDRNOTAVAIL)
        socket_calls.bind(fd, socket_calls.pack(self._own, port))

    def claim(self, fd: int) -> None:
        """Prepare a socket for `listen`. One that isn't bound would listen on every address."""
        if socket_calls.unpack(socket_calls.name(fd))[0] != self._own:
            socket_calls.bind(fd, socket_calls.pack(self._own, 0))
        self._key.require(fd)
        self._served.add(socket_calls.unpack(socket_calls.name(fd))[1])

    def connect_own(self, fd: int, port: int) -> int:
        """Begin to connect to the sandbox's own server. Returns an errno, or 0."""
        if not self._is_own(port):
            return errno.ECONNREFUSED
        self._key.present(fd)
        problem = socket_calls.connect(fd, socket_calls.pack(self._own, port))
        if problem == errno.EINPROGRESS:  # On loopback the outcome is nearly always known.
            problem = socket_calls.connect(fd, socket_calls.pack(self._own, port))
        # The kernel refuses no signed packet: a closed port is as silent as a full backlog.
        if problem == errno.EALREADY and not self._is_listening(port):
            self._served.discard(port)
        if not self._is_own(port):  # Or the host began to listen in between.
            socket_calls.disconnect(fd)
            problem = errno.ECONNREFUSED
        if problem not in (0, errno.EALREADY, errno.EISCONN):
            self._key.withdraw(fd)
        return errno.EINPROGRESS if problem == errno.EALREADY else problem

    def _is_listening(self, port: int) -> bool:
        wanted = b"%08X:%04X" % (int.from_bytes(self._own, sys.byteorder), port)
        with open("/proc/self/net/tcp", "rb") as table:
            next(table)
            for line in table:
                _, local, _, state, _ = line.split(None, 4)
                if state != _LISTENING or local == wanted:  # Listeners come first.
                    return state == _LISTENING
        return False

    def _is_own(self, port: int) -> bool:
        """Whether the sandbox serves `port`, and no wildcard listener of the host's would
        answer.
        """
        if port not in self._served:
            return False
        probe = socket_calls.make(socket.AF_INET, socket.SOCK_STREAM)
        try:
            socket_calls.share_address(probe)
            socket_calls.bind(probe, socket_calls.pack(_NOBODYS, port))
        except OSError:
            return False
        finally:
            os.close(probe)
        return True

    def connect(self, fd: int, address: bytes) -> int:
        """Returns an errno, or 0."""
        host, port = socket_calls.unpack(address)
        is_here = host == _ANY or (host[0] == 127 and host[1] < 128)
        if (host, port) == _RESOLVER:
            self._lookups.adopt(self._pair(fd))
            return 0
        if is_here and self._is_own(port):
            return self.connect_own(fd, port)
        if self._proxy is None:
            return errno.ECONNREFUSED if host == _ANY or host[0] == 127 else errno.ENETUNREACH
        target = (_LOCALHOST if is_here else host) + port.to_bytes(2, "big")
        if port not in self._ports and not (is_here and port in self._local_ports):
            socket_calls.send(self._proxy, target)  # to be reported
            return errno.ECONNREFUSED
        other_end = self._pair(fd)
        try:
            socket_calls.send(self._proxy, target, other_end)
        finally:
            os.close(other_end)
        return 0

    def _pair(self, fd: int) -> int:
        """Connect `fd` to a new socket, and return that. Any other connection is dropped."""
        listener = socket_calls.make(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            socket_calls.bind(listener, socket_calls.pack(self._own, 0))
            socket_calls.listen(listener, 8)
            socket_calls.connect(fd, socket_calls.name(listener))
            poll = select.poll()
            poll.register(listener, select.POLLIN)
            while poll.poll(_PAIRING_TIME):
                other_end, peer = socket_calls.accept(listener)
                if peer == socket_calls.name(fd):
                    socket_calls.connect(
                        fd, socket_calls.name(listener)
                    )  # It then knows it is connected.
                    return other_end
                os.close(other_end)
            socket_calls.disconnect(fd)
            raise failure(errno.ECONNREFUSED)
        finally:
            os.close(listener)


class DnsRelay:
    """Carries DNS queries, which come by TCP since the sandbox has no UDP, to the host."""

    def __init__(
        self, address: bytes, watch: Callable[[int, Callable[[int], None] | None], None]
    ) -> None:
        """`watch` sets, or with None removes, what is called when a descriptor can be read."""
        self._watch = watch
        self._ours, self.resolver = ends = [
            socket_calls.make(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            for _ in "ab"
        ]
        for end in ends:
            socket_calls.bind(end, socket_calls.pack(address, 0))
        # Connected to each other, they hear nobody else.
        socket_calls.connect(self._ours, socket_calls.name(self.resolver))
        socket_calls.connect(self.resolver, socket_calls.name(self._ours))
        self._unread: dict[int, bytes] = {}
        self._waiting: dict[bytes, int] = {}  # by the query's id
        watch(self._ours, self._reply)

    def adopt(self, client: int) -> None:
        if len(self._unread) >= MAX_CLIENTS:
            self._drop(next(iter(self._unread)))
        self._unread[client] = b""
        self._watch(client, self._ask)

    def _ask(self, client: int) -> None:
        try:
            more = os.read(client, _MOST_QUERY)
            data = self._unread[client] + more
            while len(data) >= (end := 2 + int.from_bytes(data[:2], "big")):
                self._waiting[data[2:4]] = client
                os.write(self._ours, data[2:end])
                data = data[end:]
        except OSError:
            return self._drop(client)
        self._unread[client] = data
        if not more or len(data) > _MOST_QUERY or len(self._waiting) > _MOST_WAITING:
            self._drop(client)

    def _reply(self, ours: int) -> None:
        try:
            reply = os.read(ours, 65535)
        except OSError:  # The host has stopped answering.
            for client in list(self._unread):
                self._drop(client)
            return
        if (client := self._waiting.pop(reply[:2], -1)) >= 0:
            with contextlib.suppress(OSError):
                socket_calls.send(client, len(reply).to_bytes(2, "big") + reply)

    def _drop(self, client: int) -> None:
        del self._unread[client]
        self._waiting = {key: each for key, each in self._waiting.items() if each != client}
        self._watch(client, None)
        os.close(client)


class TcpKey:
    """A secret that a listener asks of each connection, so the host's other users can't make
    one.

    A locked socket filter wants the secret in an IP option of the first packet. Where only the
    privileged may attach a filter to TCP, the secret is a TCP-MD5 key (RFC 2385), which signs
    every packet and so is slower. Seccomp keeps programs from changing such keys.
    """

    def __init__(self) -> None:
        self._secret = os.urandom(16)
        self._signs: bool | None = None

    def require(self, listener: int) -> None:
        """Call it before `listen`, and before any `present`."""
        if self._signs is None:
            self._signs = not _can_filter()
        (_set_md5 if self._signs else _attach_filter)(listener, self._secret)

    def present(self, client: int) -> None:
        if self._signs:
            _set_md5(client, self._secret)
        else:
            _set(client, socket.IPPROTO_IP, socket.IP_OPTIONS, _FULL_TIMESTAMPS + self._secret)

    def withdraw(self, client: int) -> None:
        """Remove the key after a failed connect, since the socket may next go to the proxy."""
        if self._signs:
            _set_md5(client, b"")


def _can_filter() -> bool:
    """Try a filter on a spare socket, since a program can lock the filter of its listener."""
    trial = socket_calls.make(socket.AF_INET, socket.SOCK_STREAM)
    try:
        _attach_filter(trial, bytes(16))
    except PermissionError:
        return False
    finally:
        os.close(trial)
    return True


def _set(fd: int, level: int, option: int, value: bytes) -> None:
    check(libc.setsockopt(fd, level, option, value, len(value)), "setsockopt")


def _set_md5(fd: int, secret: bytes) -> None:
    """For every peer, which is 0.0.0.0/0. An empty secret removes the key."""
    request = struct.pack("=H126xBBHi80s", socket.AF_INET, _FOR_PREFIX, 0, len(secret), 0, secret)
    _set(fd, socket.IPPROTO_TCP, _MD5SIG_EXT, request)


def _attach_filter(fd: int, secret: bytes) -> None:
    """Drop each SYN without the secret. Accepted sockets inherit this, and get all the rest."""
    steps = [(0x30, 0, 0, 13), (0x45, 0, 8, 0x02)]  # the TCP flags; SYN
    for n, word in enumerate(struct.unpack("!4I", secret)):
        steps += [(0x20, 0, 0, _IP_HEADER + 24 + 4 * n), (0x15, 0, 7 - 2 * n, word)]
    steps += [(0x06, 0, 0, 0xFFFFFFFF), (0x06, 0, 0, 0)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    request = struct.pack("HP", len(steps), ctypes.addressof(program))
    _set(fd, socket.SOL_SOCKET, _ATTACH_FILTER, request)
    _set(fd, socket.SOL_SOCKET, _LOCK_FILTER, struct.pack("i", 1))
