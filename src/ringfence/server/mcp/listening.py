"""Puts the HTTP transport on a port that no sandbox can reach."""

import dataclasses
import ipaddress
import os
import socket
from typing import NamedTuple

import uvicorn

from ringfence.aio import AsyncSandbox
from ringfence.server import keys, listener, seclusion
from ringfence.server.mcp.http import PATH, App
from ringfence.server.mcp.roster import Roster
from ringfence.server.mcp.settings import Settings

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Options(NamedTuple):
    host: str
    port: int
    keys_file: str | None
    tls_cert: str | None
    tls_key: str | None
    tls_client_ca: str | None
    server_name: tuple[str, ...]
    origin: tuple[str, ...]
    max_clients: int
    idle: float


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, roster: Roster) -> None:
        super().__init__(config)
        self._roster = roster

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The changes are kept first, and the calls that end with that let the requests drain."""
        await self._roster.close()
        await super().shutdown(sockets)


async def serve(settings: Settings, options: Options) -> None:
    with listener.listen(options.host, options.port) as bound:
        host, port = bound.getsockname()[:2]
        place = ipaddress.ip_address(host), port
        policy = seclusion.seclude(settings.policy, place, asks=settings.ask)
        known = keys.load(options.keys_file, settings.tell)
        private = [
            os.path.realpath(p) for p in (known.path, options.tls_key or options.tls_cert) if p
        ]
        # Not by `hide`, whose mask falls off a file that is saved again.
        async with AsyncSandbox(policy) as box:
            await seclusion.require_walls(box, private)
        app = App(
            dataclasses.replace(settings, policy=policy),
            known,
            names=(*_LOOPBACK, options.host, host, *options.server_name),
            origins=options.origin,
            max_clients=options.max_clients,
            idle_time=options.idle,
        )
        config = listener.configure(
            app, 0, options.tls_cert, options.tls_key, options.tls_client_ca
        )
        async with app.running():
            await listener.run(_Server(config, app.roster), bound, settings.tell, PATH)
