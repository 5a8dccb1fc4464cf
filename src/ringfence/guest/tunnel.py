"""Carries a sandbox's outgoing connections in frames, where descriptors can't reach the host.

On the host's own kernel the guest hands its listening sockets to the host. On gVisor, in a virtual
machine or on another machine it can't, so `GuestTunnel` accepts at them, and `sandbox.tunnel`
makes the matching connections on the host. `Connections` moves the bytes on both sides.

A connection from the host to a port inside is a "dial" job instead: see `sandbox.exposure`.
"""

from __future__ import annotations

import _socket as socket
import contextlib
import os
import select
import struct
from typing import Callable, TypeVar  # noqa: UP035

from ringfence.guest import wire
from ringfence.platform import NO_SIGNAL

MAX_CONNECTIONS = 320
WINDOW = 256 << 10  # bytes of one connection that may be unacknowledged
MAX_QUERY = 2048
_MOST_LOOK_UPS = 1024
_CHUNK = 64 << 10
_LINGER_NONE = struct.pack("ii", 1, 0)

_T = TypeVar("_T")
Send = Callable[[int, int, bytes], None]
Watch = Callable[[int, bool, bool], None]  # a descriptor, and whether to read and to write it


def _with_socket(fd: int, action: Callable[[socket.socket], _T]) -> _T:
    """Apply `action` to `fd` as a socket. None is kept, since each fork would close it again."""
    borrowed = socket.socket(fileno=fd)
    try:
        borrowed.setblocking(False)  # whatever the default timeout is
        return action(borrowed)
    finally:
        borrowed.detach()


class _Connection:
    def __init__(self, number: int, fd: int) -> None:
        self.number, self.fd = number, fd
        self.credit = WINDOW
        self.unwritten = bytearray()
        self.owed = 0  # written, and not yet acknowledged
        self.reads = self.writes = True
        self.is_ending = False  # The other side will send no more.


class Connections:
    """One side's sockets, each known to both sides by a number, and each with a credit window."""

    def __init__(self, send: Send, watch: Watch) -> None:
        self._send, self._watch = send, watch
        self.by_fd: dict[int, _Connection] = {}
        self.by_number: dict[int, _Connection] = {}

    def add(self, number: int, fd: int) -> None:
        os.set_blocking(fd, False)
        self.by_fd[fd] = self.by_number[number] = connection = _Connection(number, fd)
        self._update(connection)

    def serve(self, fd: int) -> None:
        """Read and write what `fd` is ready for."""
        connection = self.by_fd[fd]
        try:
            self._write(connection)
            if connection.reads and connection.credit > 0:
                with contextlib.suppress(BlockingIOError):
                    data = os.read(fd, min(_CHUNK, connection.credit))
                    connection.credit -= len(data)
                    connection.reads = bool(data)
                    self._send(wire.CARRY, connection.number, data)
        except OSError:
            return self._abort(connection)
        self._update(connection)

    def obey(self, kind: int, number: int, payload: bytes) -> None:
        if not (connection := self.by_number.get(number)):
            return  # It has just ended here.
        if kind == wire.ABORT:
            return self._close(connection, abort=True)
        if kind == wire.CARRIED and len(payload) == wire.NUMBER.size:
            connection.credit += wire.NUMBER.unpack(payload)[0]
        elif kind == wire.CARRY and not connection.is_ending:
            connection.unwritten += payload
            connection.is_ending = not payload
        else:
            raise wire.ProtocolError("a damaged frame for a connection")
        if connection.credit > WINDOW or len(connection.unwritten) > WINDOW:
            raise wire.ProtocolError("more of a connection than its window")
        try:
            self._write(connection)
        except OSError:
            return self._abort(connection)
        self._update(connection)

    def close(self) -> None:
        for connection in list(self.by_fd.values()):
            self._close(connection, abort=True)

    def _write(self, connection: _Connection) -> None:
        if connection.unwritten:
            with contextlib.suppress(BlockingIOError):
                count = _with_socket(
                    connection.fd, lambda end: end.send(connection.unwritten, NO_SIGNAL)
                )
                del connection.unwritten[:count]
                connection.owed += count
        if connection.owed >= _CHUNK:
            owed, connection.owed = connection.owed, 0
            self._send(wire.CARRIED, connection.number, wire.NUMBER.pack(owed))
        if connection.is_ending and connection.writes and not connection.unwritten:
            connection.writes = False
            _with_socket(connection.fd, lambda end: end.shutdown(socket.SHUT_WR))

    def _update(self, connection: _Connection) -> None:
        if connection.fd not in self.by_fd:  # Sending has ended the box.
            return
        if connection.reads or connection.writes:
            reads = connection.reads and connection.credit > 0
            self._watch(connection.fd, reads, bool(connection.unwritten))
        else:
            self._close(connection, abort=False)

    def _abort(self, connection: _Connection) -> None:
        self._close(connection, abort=True)
        self._send(wire.ABORT, connection.number, b"")

    def _close(self, connection: _Connection, *, abort: bool) -> None:
        if self.by_fd.pop(connection.fd, None):
            del self.by_number[connection.number]
            self._watch(connection.fd, False, False)
            if abort:  # A download that was cut short must not look complete.
                with contextlib.suppress(OSError):
                    _with_socket(
                        connection.fd,
                        lambda end: end.setsockopt(
                            socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_NONE
                        ),
                    )
            os.close(connection.fd)


class GuestTunnel:
    """Forwards the connections, DNS queries and refused connections that reach its sockets."""

    def __init__(self, handles: list[tuple[str, int]]) -> None:
        """`handles` are the sockets named "network", with the resolver's first, and "tools"."""
        self._sources: dict[int, Callable[[socket.socket], None]] = {}
        by_type = {socket.SOCK_DGRAM: self._forward_query, socket.SOCK_RAW: self._notice_reset}
        for _, fd in handles:
            os.set_blocking(fd, False)
            kind = _with_socket(fd, lambda each: each.type)
            self._sources[fd] = by_type.get(kind, self._accept)
        self._resolver = next((fd for name, fd in handles if name == "network"), -1)
        self._clients: dict[int, object] = {}
        self._last = 0
        self._is_full = False

    def attach(self, poll: select.poll, send: Send) -> None:
        self._poll, self._send = poll, send
        self._connections = Connections(send, self._watch)
        for fd in self._sources:
            self._watch(fd, True, False)

    def _watch(self, fd: int, reads: bool, writes: bool) -> None:
        if reads or writes:
            self._poll.register(fd, select.POLLIN * reads | select.POLLOUT * writes)
        else:
            with contextlib.suppress(KeyError):
                self._poll.unregister(fd)

    def serve(self, fd: int) -> None:
        if fd in self._connections.by_fd:
            self._connections.serve(fd)
        elif fd in self._sources:
            with contextlib.suppress(OSError):
                _with_socket(fd, self._sources[fd])
        self._limit_accepts()

    def drain(self) -> None:
        """Forward the queries and refusals that wait, so that they reach the host before EXIT."""
        for fd, take in self._sources.items():
            with contextlib.suppress(OSError):
                for _ in range(64 * (take != self._accept)):
                    _with_socket(fd, take)

    def obey(self, kind: int, number: int, payload: bytes) -> None:
        if kind != wire.LOOK_UP:
            self._connections.obey(kind, number, payload)
            self._limit_accepts()
        elif client := self._clients.pop(number, None):
            with contextlib.suppress(OSError):
                _with_socket(self._resolver, lambda resolver: resolver.sendto(payload, client))  # type: ignore[call-overload]

    def _limit_accepts(self) -> None:
        """At the limit, the kernel's queues hold the rest."""
        if (is_full := len(self._connections.by_fd) >= MAX_CONNECTIONS) != self._is_full:
            self._is_full = is_full
            for fd, take in self._sources.items():
                self._watch(fd, not is_full or take != self._accept, False)

    def _next(self) -> int:
        self._last = self._last % 0xFFFFFFFF + 1
        return self._last

    def _accept(self, listener: socket.socket) -> None:
        fd = listener._accept()[0]  # type: ignore[attr-defined]
        target = b""  # the tool socket
        if listener.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):
                _with_socket(
                    fd, lambda end: end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                )
            own = _with_socket(fd, lambda end: end.getsockname())
            target = _pack(listener.family, own[0], own[1].to_bytes(2, "big"))
        self._send(wire.CONNECT, number := self._next(), target)
        self._connections.add(number, fd)

    def _forward_query(self, resolver: socket.socket) -> None:
        query, client = resolver.recvfrom(MAX_QUERY)
        if len(self._clients) >= _MOST_LOOK_UPS:
            del self._clients[next(iter(self._clients))]
        number = self._next()
        self._clients[number] = client
        self._send(wire.LOOK_UP, number, query)

    def _notice_reset(self, watcher: socket.socket) -> None:
        packet, sender = watcher.recvfrom(128)
        start = (packet[0] & 15) * 4 if watcher.family == socket.AF_INET else 0
        if len(packet) >= start + 2:
            self._send(wire.CONNECT, 0, _pack(watcher.family, sender[0], packet[start : start + 2]))


def _pack(family: int, address: str, port: bytes) -> bytes:
    return socket.inet_pton(family, address.partition("%")[0]) + port
