"""Carries a sandbox's connections in frames, for a box that can't pass descriptors.

`Crossings` is the same on both sides of the channel. `Tunnel` is the guest's.
"""

from __future__ import annotations

import _socket as socket
import contextlib
import os
import select
import struct
from typing import Callable  # noqa: UP035

from ringfence.guest import wire
from ringfence.platform import NO_SIGNAL

MAX_CROSSINGS = 320
WINDOW = 256 << 10  # bytes of one connection that may be unacknowledged
MAX_QUERY = 2048
_MOST_ASKERS = 1024
_CHUNK = 64 << 10
_ABORT = struct.pack("ii", 1, 0)

Send = Callable[[int, int, bytes], None]
Watch = Callable[[int, bool, bool], None]  # a descriptor, and whether to read and to write it


def _on(fd: int, action: Callable[[socket.socket], object]) -> object:
    """No socket object is kept, since each fork of the guest would close it again."""
    borrowed = socket.socket(fileno=fd)
    try:
        borrowed.setblocking(False)  # whatever the default timeout is
        return action(borrowed)
    finally:
        borrowed.detach()


class _Crossing:
    def __init__(self, number: int, fd: int) -> None:
        self.number, self.fd = number, fd
        self.credit = WINDOW
        self.unwritten = bytearray()
        self.owed = 0  # written, and not yet acknowledged
        self.reads = self.writes = True
        self.is_ending = False  # The other side will send no more.


class Crossings:
    def __init__(self, send: Send, watch: Watch) -> None:
        self._send, self._watch = send, watch
        self.by_fd: dict[int, _Crossing] = {}
        self.by_number: dict[int, _Crossing] = {}

    def add(self, number: int, fd: int) -> None:
        os.set_blocking(fd, False)
        self.by_fd[fd] = self.by_number[number] = crossing = _Crossing(number, fd)
        self._update(crossing)

    def serve(self, fd: int) -> None:
        """The descriptor is ready for something."""
        crossing = self.by_fd[fd]
        try:
            self._write(crossing)
            if crossing.reads and crossing.credit > 0:
                with contextlib.suppress(BlockingIOError):
                    data = os.read(fd, min(_CHUNK, crossing.credit))
                    crossing.credit -= len(data)
                    crossing.reads = bool(data)
                    self._send(wire.CARRY, crossing.number, data)
        except OSError:
            return self._abort(crossing)
        self._update(crossing)

    def obey(self, kind: int, number: int, payload: bytes) -> None:
        if not (crossing := self.by_number.get(number)):
            return  # It has just ended here.
        if kind == wire.ABORT:
            return self._close(crossing, abort=True)
        if kind == wire.CARRIED and len(payload) == wire.NUMBER.size:
            crossing.credit += wire.NUMBER.unpack(payload)[0]
        elif kind == wire.CARRY and not crossing.is_ending:
            crossing.unwritten += payload
            crossing.is_ending = not payload
        else:
            raise wire.ProtocolError("a damaged frame for a connection")
        if crossing.credit > WINDOW or len(crossing.unwritten) > WINDOW:
            raise wire.ProtocolError("more of a connection than its window")
        try:
            self._write(crossing)
        except OSError:
            return self._abort(crossing)
        self._update(crossing)

    def close(self) -> None:
        for crossing in list(self.by_fd.values()):
            self._close(crossing, abort=True)

    def _write(self, crossing: _Crossing) -> None:
        if crossing.unwritten:
            with contextlib.suppress(BlockingIOError):
                count = _on(crossing.fd, lambda end: end.send(crossing.unwritten, NO_SIGNAL))
                assert isinstance(count, int)
                del crossing.unwritten[:count]
                crossing.owed += count
        if crossing.owed >= _CHUNK:
            owed, crossing.owed = crossing.owed, 0
            self._send(wire.CARRIED, crossing.number, wire.NUMBER.pack(owed))
        if crossing.is_ending and crossing.writes and not crossing.unwritten:
            crossing.writes = False
            _on(crossing.fd, lambda end: end.shutdown(socket.SHUT_WR))

    def _update(self, crossing: _Crossing) -> None:
        if crossing.fd not in self.by_fd:  # Sending has ended the box.
            return
        if crossing.reads or crossing.writes:
            reads = crossing.reads and crossing.credit > 0
            self._watch(crossing.fd, reads, bool(crossing.unwritten))
        else:
            self._close(crossing, abort=False)

    def _abort(self, crossing: _Crossing) -> None:
        self._close(crossing, abort=True)
        self._send(wire.ABORT, crossing.number, b"")

    def _close(self, crossing: _Crossing, *, abort: bool) -> None:
        if self.by_fd.pop(crossing.fd, None):
            del self.by_number[crossing.number]
            self._watch(crossing.fd, False, False)
            if abort:  # A download that was cut short must not look complete.
                with contextlib.suppress(OSError):
                    _on(
                        crossing.fd,
                        lambda end: end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ABORT),
                    )
            os.close(crossing.fd)


class Tunnel:
    """Takes what arrives at the sockets that a box on the host's kernel would hand to the host."""

    def __init__(self, handles: list[tuple[str, int]]) -> None:
        """`handles` are the sockets named "network", with the resolver's first, and "tools"."""
        self._sources: dict[int, Callable[[socket.socket], None]] = {}
        by_type = {socket.SOCK_DGRAM: self._ask, socket.SOCK_RAW: self._notice_reset}
        for _, fd in handles:
            os.set_blocking(fd, False)
            kind = _on(fd, lambda each: each.type)
            assert isinstance(kind, int)
            self._sources[fd] = by_type.get(kind, self._accept)
        self._resolver = next((fd for name, fd in handles if name == "network"), -1)
        self._askers: dict[int, object] = {}
        self._last = 0
        self._is_full = False

    def attach(self, poll: select.poll, send: Send) -> None:
        self._poll, self._send = poll, send
        self._crossings = Crossings(send, self._watch)
        for fd in self._sources:
            self._watch(fd, True, False)

    def _watch(self, fd: int, reads: bool, writes: bool) -> None:
        if reads or writes:
            self._poll.register(fd, select.POLLIN * reads | select.POLLOUT * writes)
        else:
            with contextlib.suppress(KeyError):
                self._poll.unregister(fd)

    def serve(self, fd: int) -> None:
        if fd in self._crossings.by_fd:
            self._crossings.serve(fd)
        elif fd in self._sources:
            with contextlib.suppress(OSError):
                _on(fd, self._sources[fd])
        self._pace()

    def drain(self) -> None:
        """What a job was refused has to reach the host before its end does."""
        for fd, take in self._sources.items():
            with contextlib.suppress(OSError):
                for _ in range(64 * (take != self._accept)):
                    _on(fd, take)

    def obey(self, kind: int, number: int, payload: bytes) -> None:
        if kind != wire.LOOK_UP:
            self._crossings.obey(kind, number, payload)
            self._pace()
        elif asker := self._askers.pop(number, None):
            with contextlib.suppress(OSError):
                _on(self._resolver, lambda resolver: resolver.sendto(payload, asker))  # type: ignore[call-overload]

    def _pace(self) -> None:
        """At the limit, the kernel's queues hold the rest."""
        if (is_full := len(self._crossings.by_fd) >= MAX_CROSSINGS) != self._is_full:
            self._is_full = is_full
            for fd, take in self._sources.items():
                self._watch(fd, not is_full or take != self._accept, False)

    def _next(self) -> int:
        self._last = self._last % 0xFFFFFFFF + 1
        return self._last

    def _accept(self, listener: socket.socket) -> None:
        fd = listener._accept()[0]  # type: ignore[attr-defined]
        target = b""  # the gate
        if listener.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):
                _on(fd, lambda end: end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1))
            own = _on(fd, lambda end: end.getsockname())
            assert isinstance(own, tuple)
            target = _pack(listener.family, own[0], own[1].to_bytes(2, "big"))
        self._send(wire.CONNECT, number := self._next(), target)
        self._crossings.add(number, fd)

    def _ask(self, resolver: socket.socket) -> None:
        query, asker = resolver.recvfrom(MAX_QUERY)
        if len(self._askers) >= _MOST_ASKERS:
            del self._askers[next(iter(self._askers))]
        number = self._next()
        self._askers[number] = asker
        self._send(wire.LOOK_UP, number, query)

    def _notice_reset(self, watcher: socket.socket) -> None:
        packet, sender = watcher.recvfrom(128)
        start = (packet[0] & 15) * 4 if watcher.family == socket.AF_INET else 0
        if len(packet) >= start + 2:
            self._send(wire.CONNECT, 0, _pack(watcher.family, sender[0], packet[start : start + 2]))


def _pack(family: int, address: str, port: bytes) -> bytes:
    return socket.inet_pton(family, address.partition("%")[0]) + port
