"""The application: every route, behind the same limits, refusals and telemetry."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable

from starlette import routing
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ringfence.server import access, contexts, control, envd, openapi
from ringfence.server.connections import MAX_HEAD
from ringfence.server.errors import RETRY_AFTER, HttpError, as_http
from ringfence.server.fleet import Fleet
from ringfence.server.routes import Route, answer
from ringfence.server.shapes import Error
from ringfence.server.telemetry import Telemetry


async def _health(request: Request) -> Response:
    if access.fleet_of(request).is_stopping:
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
    return openapi.describe(ROUTES)


ROUTES = [
    *envd.ROUTES,
    *contexts.ROUTES,
    *control.ROUTES,
    Route("GET", "/healthz", _health, "Whether the server takes work", None, dict, auth="none"),
    Route("GET", "/metrics", _metrics, "Prometheus metrics", None, "text/plain", auth="key"),
    Route("GET", "/openapi.json", _description, "This description", None, dict, auth="none"),
]


class _Endpoint:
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


def build(fleet: Fleet, max_upload: int) -> Starlette:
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
    app.state.fleet, app.state.max_upload = fleet, max_upload
    app.state.telemetry = Telemetry(fleet)
    return app
