"""MCP over streamable HTTP, on a port that no sandbox can reach.

No request reaches the MCP SDK without a valid key, or beyond the limits. A client is identified by
its key and its session. From protocol 2026-07-28 there are no sessions, so it is identified by
`?client=NAME` in its URL, or else by its program's name.
"""

import asyncio
import contextlib
import dataclasses
import ipaddress
import logging
import os
import socket
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

import uvicorn
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.context import CallNext, HandlerResult
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from ringfence.aio import AsyncSandbox
from ringfence.server import isolation, keys, listener
from ringfence.server.http import RETRY_AFTER, HttpError, read_body
from ringfence.server.keys import Key, Keys
from ringfence.server.mcp.client import Client
from ringfence.server.mcp.settings import MAX_MESSAGE, Settings
from ringfence.server.mcp.tools import make_server

KEY = "ringfence.key"  # where a request's scope holds the key that it came with
PATH = "/mcp"

_FIXES = {
    421: "this server doesn't answer to that Host; add the name with --server-name",
    403: "requests from that Origin are refused; add it with --origin",
}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class _Identity(NamedTuple):
    key: str
    session: str | None = None
    name: tuple[str, str] | None = None


class Clients:
    """The clients of the server, with a limit for each key."""

    def __init__(self, settings: Settings, most: int, idle_time: float) -> None:
        self._settings, self._most, self._idle_time = settings, most, idle_time
        self._clients: dict[_Identity, Client] = {}
        self._timed_out = deque[_Identity](maxlen=1024)
        self._closing: set[asyncio.Task[None]] = set()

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
                client.notices.append(
                    "The last sandbox was idle for too long, and this is a new one."
                )
            if identity.session:
                context.session._connection.exit_stack.callback(self._close_client, identity)
        return self._clients[identity]

    async def require_identity(
        self, ctx: ServerRequestContext[Any], call_next: CallNext
    ) -> HandlerResult:
        """Middleware that requires a session or a name in the URL, so that clients can be told
        apart.
        """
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

    async def close_idle(self) -> None:
        """Keep closing idle clients that have no session. The SDK times out those that have one."""
        while True:
            await asyncio.sleep(min(self._idle_time / 4, 10))
            for identity, client in list(self._clients.items()):
                if not identity.session and client.idle_time > self._idle_time:
                    self._timed_out.append(identity)
                    self._close_client(identity)

    async def close(self) -> None:
        for identity in list(self._clients):
            self._close_client(identity)
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _close_client(self, identity: _Identity) -> None:
        if client := self._clients.pop(identity, None):
            self._closing.add(task := asyncio.create_task(client.close()))
            task.add_done_callback(self._closing.discard)


def _name_in_url(context: ServerRequestContext[Any]) -> str | None:
    return _request(context).query_params.get("client")


def _request(context: ServerRequestContext[Any]) -> Request:
    assert isinstance(context.request, Request)
    return context.request


class App:
    """`names` are the hosts that it answers to; `origins`, the web pages that may call it."""

    def __init__(
        self,
        settings: Settings,
        keys: Keys,
        *,
        names: Iterable[str],
        origins: Iterable[str],
        max_clients: int,
        idle_time: float,
    ) -> None:
        self._keys = keys
        self.clients = Clients(settings, max_clients, idle_time)
        server = make_server(settings, self.clients.client_of)
        server.middleware.append(self.clients.require_identity)
        self._sessions = StreamableHTTPSessionManager(
            server,
            session_idle_timeout=idle_time,
            max_request_body_size=MAX_MESSAGE,
        )
        hosts = [f"[{name}]" if name.count(":") > 1 else name for name in names]
        self._browsers = TransportSecurityMiddleware(
            TransportSecuritySettings(
                allowed_hosts=[*hosts, *(f"{host}:*" for host in hosts)],
                allowed_origins=list(origins),
            )
        )
        # The SDK warns of each bad request, which would let anyone fill the log.
        logging.getLogger("mcp").setLevel(logging.ERROR)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(self.clients.close_idle())
        try:
            async with self._sessions.run():
                yield
        finally:
            sweeping.cancel()
            await self.clients.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            await self._admit(request)
            body = await read_body(request, MAX_MESSAGE)
        except ClientDisconnect:
            return
        except HttpError as error:
            problem = {"code": types.INVALID_REQUEST, "message": str(error)}
            answer = {"jsonrpc": "2.0", "id": None, "error": problem}
            response = JSONResponse(answer, error.status, error.headers)
            return await response(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._sessions.handle_request(scope, replay, send)

    async def _admit(self, request: Request) -> None:
        headers = request.headers
        if refused := await self._browsers.validate_request(request):
            raise HttpError(refused.status_code, _FIXES[refused.status_code])
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if not (key := self._keys.check(secret.strip() if scheme.lower() == "bearer" else None)):
            problem = "the key is missing or wrong; send `Authorization: Bearer KEY`"
            raise HttpError(401, problem, {"WWW-Authenticate": "Bearer"})
        if request.scope["path"].rstrip("/") != PATH:
            raise HttpError(404, f"MCP is served at {PATH}")
        is_modern = headers.get("mcp-protocol-version") in MODERN_PROTOCOL_VERSIONS
        opens_session = not is_modern and "mcp-session-id" not in headers
        if opens_session and (full := self.clients.no_room_for(key)):
            raise HttpError(429, full, RETRY_AFTER)
        # The SDK lets a session be used only by the user who opened it.
        user = AuthenticatedUser(AccessToken(token="", client_id=key.name, scopes=[]))
        request.scope.update({KEY: key, "user": user})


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
    def __init__(self, config: uvicorn.Config, clients: Clients) -> None:
        super().__init__(config)
        self._roster = clients

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close the clients first. That keeps their changes and ends their calls, so requests
        drain.
        """
        await self._roster.close()
        await super().shutdown(sockets)


async def serve(settings: Settings, options: Options) -> None:
    with listener.listen(options.host, options.port) as bound:
        host, port = bound.getsockname()[:2]
        address = ipaddress.ip_address(host), port
        policy = isolation.deny_server(settings.policy, address, asks=settings.ask)
        known = keys.load(options.keys_file, settings.say)
        private = [
            os.path.realpath(p) for p in (known.path, options.tls_key or options.tls_cert) if p
        ]
        # Check that the keys are unreadable inside. Adding them to `hide` would not do, since that
        # mask falls off a file that is replaced.
        async with AsyncSandbox(policy) as box:
            await isolation.require_isolation(box, private)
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
            await listener.run(_Server(config, app.clients), bound, settings.say, PATH)
