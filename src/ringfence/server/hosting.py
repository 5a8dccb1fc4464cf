"""Runs the server: its socket, the checks before the first request, and a graceful stop."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
from collections.abc import Callable, Mapping
from typing import NamedTuple

import uvicorn

from ringfence.policy import Policy
from ringfence.server import app, keys, listener, templates
from ringfence.server.fleet import Fleet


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
    with listener.listen(settings.host, settings.port) as bound:
        asyncio.run(_serve(settings, bound, say))


async def _serve(settings: Settings, bound: socket.socket, say: Callable[[str], object]) -> None:
    host, port = bound.getsockname()[:2]
    offered = {
        name: templates.Template(name, policy, (ipaddress.ip_address(host), port))
        for name, policy in settings.policies.items()
    }
    fleet = Fleet(settings.name, keys.load(settings.keys_file, say), offered)
    tls = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    config = listener.configure(app.build(fleet, settings.max_upload), settings.grace, *tls)
    private = [fleet.keys.path, settings.tls_key or settings.tls_cert, str(fleet.store.lock)]
    for remark in await templates.try_out(offered, [os.path.realpath(p) for p in private if p]):
        say(remark)
    rounds = asyncio.create_task(fleet.make_rounds())
    try:
        await listener.run(_Server(config, fleet, settings.grace), bound, say)
    finally:
        rounds.cancel()
        await fleet.close()
