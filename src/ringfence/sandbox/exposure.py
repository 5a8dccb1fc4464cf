"""Carries connections from the host's loopback to a port inside the sandbox. Runs in the caller.

Each connection is a "dial" job, so its two directions are a job's ordinary input and output. Every
guest has those, and they end apart: a server's early answer, such as a 413, arrives although the
server has stopped reading.

`sandbox.tunnel` is for the other way, from inside out. Only some guests have a tunnel, and there a
failed write resets both directions.

Everything here is called with the loop's lock held.
"""

from __future__ import annotations

import contextlib
import socket

from ringfence import loop
from ringfence.errors import PolicyError, SandboxError
from ringfence.guest import wire
from ringfence.platform import NO_SIGNAL
from ringfence.sandbox.connection import Connection, Ending

HOST = "127.0.0.1"
MAX_CONNECTIONS = 64  # at once, for each port; more wait in the kernel's queue
_REST_TIME = 0.05


def check_port(name: str, port: object) -> int:
    if not isinstance(port, int) or isinstance(port, bool) or not 0 < port < 65536:
        raise PolicyError(f"{name}: {port!r} is not a port; give a number from 1 to 65535")
    return port


class Exposure:
    """One listening port on the host."""

    def __init__(self, connection: Connection, port: int, host_port: int | None) -> None:
        try:
            self._listener = socket.create_server((HOST, host_port or 0))
        except OSError as error:
            raise PolicyError(
                f"host_port: {host_port} can't be used ({error.strerror}); pick another, or none"
            ) from None
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()
        self.connection, self.port = connection, port
        self._clients: set[_Client] = set()
        self._listen()

    def close(self) -> None:
        loop.unwatch(self._listener.fileno())
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for client in list(self._clients):
            client.close()

    def _accept(self, events: int) -> None:
        try:
            client = self._listener.accept()[0]
        except OSError:
            # Out of descriptors, most likely. It stays readable, so to watch it would be to spin.
            loop.unwatch(self._listener.fileno())
            loop.later(_REST_TIME, self._listen)
            return
        try:
            self._clients.add(_Client(self, client))
        except (OSError, SandboxError):
            client.close()
        if len(self._clients) >= MAX_CONNECTIONS:
            loop.unwatch(self._listener.fileno())

    def forget(self, client: _Client) -> None:
        self._clients.discard(client)
        self._listen()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            loop.watch(self._listener.fileno(), self._accept)


class _Client:
    """One accepted connection, and the receiver of its job's output."""

    def __init__(self, exposure: Exposure, client: socket.socket) -> None:
        client.setblocking(False)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._exposure = exposure
        self._client = client
        self._unsent = bytearray()
        self._server_done = False
        self._job = exposure.connection.start({"kind": "dial", "port": exposure.port}, self)
        self._job.on_sent = self._step
        self._step()

    def output(self, kind: int, data: bytes) -> None:
        if self._client.fileno() < 0:
            return
        self._unsent += data
        self._server_done |= not data
        self._step()

    def measured(self, ending: Ending) -> None:
        raise wire.ProtocolError("a report that nobody asked for")

    def ended(self, ending: Ending | None, problem: str) -> None:
        self._server_done = True
        self._step()

    def close(self) -> None:
        if self._client.fileno() >= 0:
            loop.unwatch(self._client.fileno())
            self._client.close()
            self._unsent.clear()
            self._job.send(wire.KILL)
            self._exposure.forget(self)

    def _step(self, events: int = 0) -> None:
        """Move what can be moved in each direction, then wait for whatever holds the rest up."""
        job, client = self._job, self._client
        if client.fileno() < 0:
            return
        try:
            with contextlib.suppress(BlockingIOError):
                if self._unsent:
                    count = client.send(self._unsent, NO_SIGNAL)
                    del self._unsent[:count]
                    job.consumed(count)
            with contextlib.suppress(BlockingIOError):
                if events and job.takes_input and job.input_sent:
                    job.write(client.recv(1 << 16) or None)
            if self._server_done and not self._unsent:
                if not job.takes_input:
                    return self.close()
                client.shutdown(socket.SHUT_WR)
        except OSError:
            return self.close()
        if client.fileno() >= 0:
            reads = job.takes_input and job.input_sent
            loop.watch(client.fileno(), self._step, read=reads, write=bool(self._unsent))
