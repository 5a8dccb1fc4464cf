"""The host's end of `guest.tunnel`. It gives a box the listeners that it couldn't hand over."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable

from ringfence.backends import scratch
from ringfence.guest import wire
from ringfence.guest.tunnel import MAX_CROSSINGS, MAX_QUERY, Crossings
from ringfence.sandbox.runtime import loop

_MOST_WAITING = 1024
_ADDRESS_SIZES = (6, 18)  # with the port
_PAIRING_TIME = 1.0


class Tunnel:
    """Use it with the loop's lock held. All that `obey` is given is hostile."""

    def __init__(self, carried: frozenset[str], send: Callable[[int, int, bytes], None]) -> None:
        """`carried` is `Box.carried`."""
        self._send = send
        self._crossings = Crossings(send, self._watch)
        self._waiting: dict[bytes, int] = {}  # by the query's id
        self._asker: socket.socket | None = None
        self._proxy: socket.socket | None = None
        self._folder = ""
        self.listeners: list[int] = []
        self.tools: int | None = None
        with contextlib.ExitStack() as self._owned:
            if "resolver" in carried:
                self._open_resolver()
            if "proxy" in carried:
                self._proxy, theirs = map(self._own, socket.socketpair(type=socket.SOCK_DGRAM))
                self.listeners.append(theirs.fileno())
            if "tools" in carried:
                self._open_tool_broker()
            self._owned = self._owned.pop_all()

    def _own(self, end: socket.socket) -> socket.socket:
        end.setblocking(False)
        return self._owned.enter_context(end)

    def _open_resolver(self) -> None:
        asker, resolver = (self._own(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2))
        for end in (asker, resolver):
            end.bind(("127.0.0.1", 0))
        # Connected to each other, they hear nobody else.
        asker.connect(resolver.getsockname())
        resolver.connect(asker.getsockname())
        self._asker = asker
        self.listeners.append(resolver.fileno())
        loop.watch(asker.fileno(), self._reply)

    def _open_tool_broker(self) -> None:
        # We connect by name, so it has to be where no sandbox can put a link in its place.
        self._folder = place = tempfile.mkdtemp(dir=scratch.parent())
        if sys.platform == "linux":  # The path may be too long for a socket.
            self._owned.callback(os.close, fd := os.open(place, os.O_RDONLY))
            place = f"/proc/self/fd/{fd}"
        self._tool_broker = f"{place}/tools"
        tool_broker = self._own(socket.socket(socket.AF_UNIX))
        tool_broker.bind(self._tool_broker)
        tool_broker.listen(MAX_CROSSINGS)
        self.tools = tool_broker.fileno()

    def _watch(self, fd: int, reads: bool, writes: bool) -> None:
        loop.watch(fd, lambda _: self._serve(fd), read=reads, write=writes)

    def _serve(self, fd: int) -> None:
        if fd in self._crossings.by_fd:
            self._crossings.serve(fd)

    def obey(self, kind: int, number: int, payload: bytes) -> None:
        if kind == wire.LOOK_UP:
            self._ask(number, payload)
        elif kind != wire.CONNECT:
            self._crossings.obey(kind, number, payload)
        elif number in self._crossings.by_number or len(payload) not in (0, *_ADDRESS_SIZES):
            raise wire.ProtocolError("a damaged request to connect")
        else:
            try:
                self._connect(number, payload)
            except OSError:
                self._send(wire.ABORT, number, b"")

    def _connect(self, number: int, target: bytes) -> None:
        # The two sides don't end a connection at the same moment.
        if len(self._crossings.by_fd) >= 2 * MAX_CROSSINGS or not (
            self._proxy if target else self._folder
        ):
            raise ConnectionRefusedError
        if target and self._proxy and not number:
            self._proxy.send(target)  # It was refused inside, and is to be reported.
            return
        with socket.socket(socket.AF_INET if target else socket.AF_UNIX) as ours:
            if target and self._proxy:
                with _other_end(ours) as theirs:
                    socket.send_fds(self._proxy, [target], [theirs.fileno()])
            else:
                ours.setblocking(False)
                ours.connect(self._tool_broker)
            self._crossings.add(number, ours.detach())

    def _ask(self, number: int, query: bytes) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]
        if self._asker and len(query) <= MAX_QUERY:
            self._waiting[query[:2]] = number
            with contextlib.suppress(OSError):
                self._asker.send(query)

    def _reply(self, events: int) -> None:
        with contextlib.suppress(OSError):
            reply = self._asker.recv(65535) if self._asker else b""
            if number := self._waiting.pop(reply[:2], 0):
                self._send(wire.LOOK_UP, number, reply)

    def stop(self) -> None:
        self._crossings.close()
        if self._asker:
            loop.unwatch(self._asker.fileno())
        self._asker = self._proxy = None
        if folder := self._folder:
            self._folder = ""
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        """Once nothing watches `listeners` and `tools`, or in a fork of the caller."""
        while self._crossings.by_fd:
            os.close(self._crossings.by_fd.popitem()[0])
        self._owned.close()


def _other_end(ours: socket.socket) -> socket.socket:
    """Connect by TCP, which unlike a unix socket can tell a reset from an end."""
    with socket.create_server(("127.0.0.1", 0)) as door:
        for end in (ours, door):
            end.settimeout(_PAIRING_TIME)
        ours.connect(door.getsockname())
        ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (caller := door.accept())[1] != ours.getsockname():
            caller[0].close()
        return caller[0]
