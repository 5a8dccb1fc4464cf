"""MCP over streamable HTTP. Nothing reaches the SDK without a key, or beyond the limits."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable

from mcp import types
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from ringfence.server import bodies
from ringfence.server.errors import RETRY_AFTER, HttpError
from ringfence.server.keys import Keys
from ringfence.server.mcp.protocol import make_server
from ringfence.server.mcp.roster import KEY, Roster
from ringfence.server.mcp.settings import MAX_MESSAGE, Settings

PATH = "/mcp"

_FIXES = {
    421: "this server doesn't answer to that Host; add the name with --server-name",
    403: "requests from that Origin are refused; add it with --origin",
}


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
        self.roster = Roster(settings, max_clients, idle_time)
        server = make_server(settings, self.roster.client_of)
        server.middleware.append(self.roster.greet)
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
        # Its warnings are of bad requests, with which anyone could fill the log.
        logging.getLogger("mcp").setLevel(logging.ERROR)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(self.roster.dismiss_the_idle())
        try:
            async with self._sessions.run():
                yield
        finally:
            sweeping.cancel()
            await self.roster.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            await self._admit(request)
            body = await bodies.read(request, MAX_MESSAGE)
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
        if opens_session and (full := self.roster.no_room_for(key)):
            raise HttpError(429, full, RETRY_AFTER)
        # The SDK lets a session be used only by the user who opened it.
        user = AuthenticatedUser(AccessToken(token="", client_id=key.name, scopes=[]))
        request.scope.update({KEY: key, "user": user})
