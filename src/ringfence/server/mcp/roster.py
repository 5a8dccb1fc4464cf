"""The clients of the HTTP transport, each known by its key and by what tells it from the others.

That is its session where the protocol has them. From 2026-07-28 it has none, so a client is named
in its URL, or failing that by its key and program.
"""

import asyncio
from collections import deque
from typing import Any, NamedTuple

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.context import CallNext, HandlerResult
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from starlette.requests import Request

from ringfence.server.keys import Key
from ringfence.server.mcp.client import Client
from ringfence.server.mcp.settings import Settings

KEY = "ringfence.key"  # where a request's scope holds the key that it came with


class _Identity(NamedTuple):
    key: str
    session: str | None = None
    name: tuple[str, str] | None = None


class Roster:
    def __init__(self, settings: Settings, most: int, idle_time: float) -> None:
        self._settings, self._most, self._idle_time = settings, most, idle_time
        self._clients: dict[_Identity, Client] = {}
        self._timed_out = deque[_Identity](maxlen=1024)
        self._leaving: set[asyncio.Task[None]] = set()

    def no_room_for(self, key: Key) -> str | None:
        most = min(self._most, key.sandboxes)
        if sum(identity.key == key.name for identity in self._clients) < most:
            return None
        return f"this key has {most} clients, which is its limit; close one, or raise --max-clients"

    def client_of(self, context: ServerRequestContext[Any]) -> Client:
        key: Key = _request(context).scope[KEY]
        if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
            declared, given = context.session.client_params, _name_in_url(context)
            program = declared.client_info.name[:256] if declared else ""
            identity = _Identity(key.name, name=("url", given) if given else ("program", program))
        else:
            identity = _Identity(key.name, session=context.session._connection.session_id)
        if identity not in self._clients:
            if problem := self.no_room_for(key):
                raise MCPError(types.INVALID_REQUEST, problem)
            self._clients[identity] = client = Client(self._settings)
            if identity in self._timed_out:
                client.news.append("The last sandbox was idle for too long, and this is a new one.")
            if identity.session:
                context.session._connection.exit_stack.callback(self._dismiss, identity)
        return self._clients[identity]

    async def greet(self, ctx: ServerRequestContext[Any], call_next: CallNext) -> HandlerResult:
        """Middleware. It steers a client to a session, which tells who it is and when it goes."""
        if ctx.method == "initialize":
            self.client_of(ctx)
        elif ctx.method == "server/discover" and not _name_in_url(ctx):
            raise MCPError(
                types.UNSUPPORTED_PROTOCOL_VERSION,
                "each client gets a sandbox of its own: initialize a session, "
                "or add ?client=NAME to the URL",
                {
                    "supported": list(HANDSHAKE_PROTOCOL_VERSIONS),
                    "requested": ctx.protocol_version,
                },
            )
        return await call_next(ctx)

    async def dismiss_the_idle(self) -> None:
        """For ever. Sessions are timed by the SDK, which knows whether one holds a stream open."""
        while True:
            await asyncio.sleep(min(self._idle_time / 4, 10))
            for identity, client in list(self._clients.items()):
                if not identity.session and client.idle_time > self._idle_time:
                    self._timed_out.append(identity)
                    self._dismiss(identity)

    async def close(self) -> None:
        for identity in list(self._clients):
            self._dismiss(identity)
        await asyncio.gather(*self._leaving, return_exceptions=True)

    def _dismiss(self, identity: _Identity) -> None:
        if client := self._clients.pop(identity, None):
            self._leaving.add(task := asyncio.create_task(client.close()))
            task.add_done_callback(self._leaving.discard)


def _name_in_url(context: ServerRequestContext[Any]) -> str | None:
    return _request(context).query_params.get("client")


def _request(context: ServerRequestContext[Any]) -> Request:
    assert isinstance(context.request, Request)
    return context.request
