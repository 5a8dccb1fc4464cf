"""The listening socket, TLS and uvicorn's settings, which both servers use."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import resource
import signal
import socket
import ssl
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from ringfence.errors import PolicyError, Unavailable
from ringfence.network.rules import spell

MAX_HEAD = 32 << 10
HEAD_TIME = 10.0
IDLE_TIME = 120  # Longer than clients and balancers keep a connection, so that they close first.
UNREAD_TIME = 300.0
MAX_CONNECTIONS = 4096
_BACKLOG = 2048
_MOST_FILES = 1 << 20


class Connection(H11Protocol):
    """Adds what uvicorn lacks: limits on the number of connections, and on how slow each is."""

    _head_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None
    _heard = 0.0

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._heard = self.loop.time()
        self._expect_head()
        # Sandboxes need most of the descriptors.
        most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        if len(self.connections) > most:
            # Drop the connection that has been idle longest, so idle clients can't shut others out.
            idle = (
                c for c in self.connections if isinstance(c, Connection) and not c._is_answering
            )
            oldest = min(idle, key=lambda each: each._heard)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def data_received(self, data: bytes) -> None:
        before, self._heard = self.cycle, self.loop.time()
        super().data_received(data)
        if self.cycle is not before and self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
        elif not self._is_answering:
            self._expect_head()  # That also bounds the rest of a body that was refused.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_TIME, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in (self._head_timer, self._unread_timer, self.timeout_keep_alive_task):
            if timer:
                timer.cancel()

    def _expect_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_TIME, self.transport.abort)


async def run(
    server: uvicorn.Server, listener: socket.socket, say: Callable[[str], object], path: str = ""
) -> None:
    """Serve until SIGINT or SIGTERM."""
    host, port = listener.getsockname()[:2]
    address, has_tls = ipaddress.ip_address(host), server.config.ssl is not None
    if not (address.is_loopback or has_tls):
        say("keys will cross the network in clear; give --tls-cert, or put a TLS proxy in front")
    for number in (signal.SIGINT, signal.SIGTERM):
        # uvicorn raises the signal again when it is done, which must not cut the clean-up short.
        signal.signal(number, server.handle_exit)
    say(f"listening on http{'s' * has_tls}://{spell(address, port)}{path}")
    await server.serve([listener])


def configure(
    app: ASGIApp, grace: float, cert: str | None, key: str | None, client_ca: str | None
) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,  # A signed URL is a secret.
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=IDLE_TIME,
        timeout_graceful_shutdown=int(grace) + 5,
        h11_max_incomplete_event_size=MAX_HEAD,
    )
    config.load()
    config.ssl = _tls(cert, key, client_ca)
    return config


def _tls(cert: str | None, key: str | None, client_ca: str | None) -> ssl.SSLContext | None:
    if not cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 and later
    try:
        context.load_cert_chain(cert, key, password=lambda: "")
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise PolicyError(
            f"the TLS files can't be used ({error.strerror}); give a certificate and its key, "
            "in PEM and with no password"
        ) from None
    return context


def listen(host: str, port: int) -> socket.socket:
    _allow_more_files()
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise Unavailable(
            f"can't listen on {host}, port {port}: {error}; choose another --host or --port"
        ) from None
    # Connections inherit it. Without it, a response in two writes waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_more_files() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for wanted in (10240, _MOST_FILES):  # The first is all that macOS may give.
        with contextlib.suppress(ValueError, OSError):
            soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
