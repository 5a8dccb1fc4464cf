"""The host's end of `guest.tunnel`, for connections that start inside. Runs in the caller.

It makes stand-ins for the listening sockets that the guest couldn't hand over, so that the proxy
and the tool broker serve such a box as they serve any other. Connections from the host to a
port inside never come this way: see `sandbox.exposure`.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable

from ringfence import loop, safefs
from ringfence.backends import scratch
from ringfence.guest import wire
from ringfence.guest.tunnel import MAX_CONNECTIONS, MAX_QUERY, Connections
from ringfence.linux import passing, proc

_MOST_WAITING = 1024
_ADDRESS_SIZES = (6, 18)  # with the port
_PAIRING_TIME = 1.0


class Tunnel:
    """Use it with the loop's lock held. All that `obey` is given is hostile."""

    def __init__(self, carried: frozenset[str], send: Callable[[int, int, bytes], None]) -> None:
        """`carried` holds what the sandbox has of "resolver", "proxy" and "tools"."""
        self._send = send
        self._connections = Connections(send, self._watch)
        self._waiting: dict[bytes, int] = {}  # by the query's id
        self._dns_client: socket.socket | None = None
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
        client, resolver = (self._own(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2))
        for end in (client, resolver):
            end.bind(("127.0.0.1", 0))
        # Connected to each other, they hear nobody else.
        client.connect(resolver.getsockname())
        resolver.connect(client.getsockname())
        self._dns_client = client
        self.listeners.append(resolver.fileno())
        loop.watch(client.fileno(), self._reply)

    def _open_tool_broker(self) -> None:
        # It is connected to by name, so it must be where no sandbox can replace it with a link.
        self._folder = place = tempfile.mkdtemp(dir=scratch.parent())
        if sys.platform == "linux":  # The path may be too long for a socket.
            self._owned.callback(os.close, fd := os.open(place, os.O_RDONLY))
            place = proc.fd_path(fd)
        self._tool_broker = f"{place}/tools"
        tool_broker = self._own(socket.socket(socket.AF_UNIX))
        tool_broker.bind(self._tool_broker)
        tool_broker.listen(MAX_CONNECTIONS)
        self.tools = tool_broker.fileno()

    def _watch(self, fd: int, reads: bool, writes: bool) -> None:
        loop.watch(fd, lambda _: self._serve(fd), read=reads, write=writes)

    def _serve(self, fd: int) -> None:
        if fd in self._connections.by_fd:
            self._connections.serve(fd)

    def obey(self, kind: int, number: int, payload: bytes) -> None:
        if kind == wire.LOOK_UP:
            self._forward_query(number, payload)
        elif kind != wire.CONNECT:
            self._connections.obey(kind, number, payload)
        elif number in self._connections.by_number or len(payload) not in (0, *_ADDRESS_SIZES):
            raise wire.ProtocolError("a damaged request to connect")
        else:
            try:
                self._connect(number, payload)
            except OSError:
                self._send(wire.ABORT, number, b"")

    def _connect(self, number: int, target: bytes) -> None:
        # The two sides don't end a connection at the same moment.
        if len(self._connections.by_fd) >= 2 * MAX_CONNECTIONS or not (
            self._proxy if target else self._folder
        ):
            raise ConnectionRefusedError
        if target and self._proxy and not number:
            self._proxy.send(target)  # It was refused inside, and is to be reported.
            return
        with socket.socket(socket.AF_INET if target else socket.AF_UNIX) as ours:
            if target and self._proxy:
                with _other_end(ours) as theirs:
                    passing.send_fds(self._proxy, target, [theirs.fileno()])
            else:
                ours.setblocking(False)
                ours.connect(self._tool_broker)
            self._connections.add(number, ours.detach())

    def _forward_query(self, number: int, query: bytes) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]
        if self._dns_client and len(query) <= MAX_QUERY:
            self._waiting[query[:2]] = number
            with contextlib.suppress(OSError):
                self._dns_client.send(query)

    def _reply(self, events: int) -> None:
        with contextlib.suppress(OSError):
            reply = self._dns_client.recv(65535) if self._dns_client else b""
            if number := self._waiting.pop(reply[:2], 0):
                self._send(wire.LOOK_UP, number, reply)

    def stop(self) -> None:
        self._connections.close()
        if self._dns_client:
            loop.unwatch(self._dns_client.fileno())
        self._dns_client = self._proxy = None
        if folder := self._folder:
            self._folder = ""
            with contextlib.suppress(OSError):
                safefs.remove(folder)

    def close(self) -> None:
        """Once nothing watches `listeners` and `tools`, or in a fork of the caller."""
        while self._connections.by_fd:
            os.close(self._connections.by_fd.popitem()[0])
        self._owned.close()


def _other_end(ours: socket.socket) -> socket.socket:
    """Connect by TCP, which unlike a unix socket can tell a reset from an end."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for end in (ours, listener):
            end.settimeout(_PAIRING_TIME)
        ours.connect(listener.getsockname())
        ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (caller := listener.accept())[1] != ours.getsockname():
            caller[0].close()
        return caller[0]
