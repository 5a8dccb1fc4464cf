"""Runs the server: its socket, the checks before the first request, and a graceful stop."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import resource
import signal
import socket
import ssl
from collections.abc import Callable, Mapping
from typing import NamedTuple

import uvicorn

from ringfence.errors import PolicyError, Unavailable
from ringfence.network.rules import spell
from ringfence.policy import Policy
from ringfence.server import app, connections, keys, templates
from ringfence.server.fleet import Fleet

_BACKLOG = 2048
_MOST_FILES = 1 << 20


class Settings(NamedTuple):
    host: str
    port: int
    name: str
    keys_file: str | None
    policies: Mapping[str, Policy]
    max_upload: int
    grace: float
    tls_cert: str | None
    tls_key: str | None
    tls_client_ca: str | None


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, fleet: Fleet, grace: float) -> None:
        super().__init__(config)
        self._fleet, self._grace = fleet, grace

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests get their grace; then the sandboxes end, which ends the streams properly."""
        self._fleet.is_stopping = True
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._grace)
        await self._fleet.close()
        await asyncio.wait([draining], timeout=1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining


def serve(settings: Settings, say: Callable[[str], object]) -> None:
    """Serve until SIGINT or SIGTERM."""
    _allow_more_files()
    with _listen(settings.host, settings.port) as listener:
        asyncio.run(_serve(settings, listener, say))


async def _serve(settings: Settings, listener: socket.socket, say: Callable[[str], object]) -> None:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    offered = {
        name: templates.Template(name, policy, (address, port))
        for name, policy in settings.policies.items()
    }
    fleet = Fleet(settings.name, keys.load(settings.keys_file, say), offered)
    server = _Server(_configure(settings, fleet), fleet, settings.grace)
    private = [fleet.keys.path, settings.tls_key or settings.tls_cert, str(fleet.store.lock)]
    for remark in await templates.try_out(offered, [os.path.realpath(p) for p in private if p]):
        say(remark)
    if not (address.is_loopback or settings.tls_cert):
        say("keys will cross the network in clear; give --tls-cert, or put a TLS proxy in front")
    for number in (signal.SIGINT, signal.SIGTERM):
        # uvicorn raises the signal again when it is done, which must not cut the clean-up short.
        signal.signal(number, server.handle_exit)
    say(f"listening on http{'s' * bool(settings.tls_cert)}://{spell(address, port)}")
    rounds = asyncio.create_task(fleet.make_rounds())
    try:
        await server.serve([listener])
    finally:
        rounds.cancel()
        await fleet.close()


def _configure(settings: Settings, fleet: Fleet) -> uvicorn.Config:
    config = uvicorn.Config(
        app.build(fleet, settings.max_upload),
        http=connections.Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,  # A signed URL is a secret.
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=connections.IDLE_TIME,
        timeout_graceful_shutdown=int(settings.grace) + 5,
        h11_max_incomplete_event_size=connections.MAX_HEAD,
    )
    config.load()
    config.ssl = _tls(settings)
    return config


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 and later
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=lambda: "")
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise PolicyError(
            f"the TLS files can't be used ({error.strerror}); give a certificate and its key, "
            "in PEM and with no password"
        ) from None
    return context


def _listen(host: str, port: int) -> socket.socket:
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
