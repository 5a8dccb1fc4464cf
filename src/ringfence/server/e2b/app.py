"""Builds the E2B server from its routes, checks its templates, and runs it until a signal."""

from __future__ import annotations

import asyncio
import functools
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ringfence.policy import Policy
from ringfence.server import keys, listener
from ringfence.server.e2b import access, contexts, control, envd, templates
from ringfence.server.e2b.registry import Registry
from ringfence.server.e2b.routes import Route, answer, describe_openapi
from ringfence.server.e2b.schemas import Error
from ringfence.server.e2b.telemetry import Telemetry
from ringfence.server.http import RETRY_AFTER, HttpError, as_http
from ringfence.server.listener import MAX_HEAD


async def _health(request: Request) -> Response:
    if access.registry_of(request).is_stopping:
        raise HttpError(503, "the server is stopping", RETRY_AFTER)
    return answer({"status": "ok"})


async def _metrics(request: Request) -> Response:
    if not access.key_for(request).metrics:
        raise HttpError(403, "the metrics count every key's sandboxes; give this key metrics=yes")
    telemetry: Telemetry = request.app.state.telemetry
    return Response(telemetry.exposition(), media_type="text/plain; version=0.0.4")


async def _description(request: Request) -> Response:
    return answer(_described())


@functools.cache
def _described() -> object:
    return describe_openapi(ROUTES)


ROUTES = [
    *envd.ROUTES,
    *contexts.ROUTES,
    *control.ROUTES,
    Route("GET", "/healthz", _health, "Whether the server takes work", None, dict, auth="none"),
    Route("GET", "/metrics", _metrics, "Prometheus metrics", None, "text/plain", auth="key"),
    Route("GET", "/openapi.json", _description, "This description", None, dict, auth="none"),
]


class _Endpoint:
    """Wraps a route's handler with the limit on headers, error replies and telemetry."""

    def __init__(self, label: str, handler: Callable[[Request], Awaitable[Response]]) -> None:
        self._label, self._handler = label, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        telemetry: Telemetry = scope["app"].state.telemetry
        await telemetry.observe(self._label, self._serve, scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # h11 checks the size only of a head that has not all arrived.
            if sum(len(name) + len(value) for name, value in scope["headers"]) > MAX_HEAD:
                raise HttpError(431, f"the request's headers are over {MAX_HEAD} bytes")
            response = await self._handler(Request(scope, receive))
        except ClientDisconnect:
            return
        except Exception as error:
            refusal = as_http(error)
            response = answer(Error(refusal.status, refusal.message), refusal.status)
            response.headers.update(refusal.headers or {})
        await response(scope, receive, send)


def build(registry: Registry, max_upload: int) -> Starlette:
    routes = [
        routing.Route(
            route.path,
            _Endpoint(f"{route.method} {route.path}", route.handler),
            methods=[route.method],
        )
        for route in ROUTES
    ]
    app = Starlette(
        routes=[*routes, routing.Route("/{rest:path}", _Endpoint("other", control.refuse_route))]
    )
    app.state.registry, app.state.max_upload = registry, max_upload
    app.state.telemetry = Telemetry(registry)
    return app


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
    def __init__(self, config: uvicorn.Config, registry: Registry, grace: float) -> None:
        super().__init__(config)
        self._registry, self._grace = registry, grace

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Give requests `grace` seconds, then end the sandboxes, which ends their streams."""
        self._registry.is_stopping = True
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._grace)
        await self._registry.close()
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
    registry = Registry(settings.name, keys.load(settings.keys_file, say), offered)
    tls = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    config = listener.configure(build(registry, settings.max_upload), settings.grace, *tls)
    private = [registry.keys.path, settings.tls_key or settings.tls_cert, str(registry.store.lock)]
    for remark in await templates.check_templates(
        offered, [os.path.realpath(p) for p in private if p]
    ):
        say(remark)
    monitoring = asyncio.create_task(registry.monitor())
    try:
        await listener.run(_Server(config, registry, settings.grace), bound, say)
    finally:
        monitoring.cancel()
        await registry.close()
