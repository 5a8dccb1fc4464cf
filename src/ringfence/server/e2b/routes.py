"""`Route`, from which both the router and the OpenAPI description are built, and the responses."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, Literal, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ringfence import __version__
from ringfence.server.e2b.schemas import Error
from ringfence.server.http import HttpError

_HEADERS = {"key": "X-API-Key", "token": "X-Access-Token", "sandbox": "E2b-Sandbox-Id"}
_SECURITY: dict[str, list[dict[str, list[str]]]] = {
    "key": [{"key": []}],
    "token": [{"token": [], "sandbox": []}],
    "none": [],
}


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    body: object = None
    """A type that msgspec can describe, for JSON; or else a media type, as a string."""
    answer: object = None
    """As `body`."""
    status: int = 200
    query: tuple[str, ...] = ()
    auth: Literal["key", "token", "none"] = "token"
    """For the description only: the handler does the check."""


def answer(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, media_type="application/json")


class StreamedResponse(Response):
    """Sends a generator's pieces as they come, and closes the generator if the client leaves."""

    def __init__(self, body: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(headers)
        self._body = body
        self._first = b""

    async def begun(self) -> StreamedResponse:
        """Produce the first piece now, so that an early failure can still set the HTTP status."""
        self._first = await anext(self._body, b"")
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._body):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            sending = asyncio.create_task(self._send_all(send))
            leaving = asyncio.create_task(_disconnect(receive))
            try:
                await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                sending.cancel()
                leaving.cancel()
                await asyncio.wait([sending])
            # After a failure the body has no proper end, which is how the client learns of it.
            with contextlib.suppress(HttpError, asyncio.CancelledError):
                sending.result()

    async def _send_all(self, send: Send) -> None:
        if self._first:
            await send(_piece(self._first))
        async for piece in self._body:
            await send(_piece(piece))
            await asyncio.sleep(0)  # If neither side blocks, other requests would starve.
        await send({"type": "http.response.body"})


def _piece(data: bytes) -> dict[str, object]:
    return {"type": "http.response.body", "body": data, "more_body": True}


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def describe_openapi(routes: Sequence[Route]) -> dict[str, Any]:
    declared = [Error, *(schema for route in routes for schema in (route.body, route.answer))]
    types = list(dict.fromkeys(s for s in declared if s is not None and not isinstance(s, str)))
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(types, references, strict=True))

    def content(schema: object) -> dict[str, Any]:
        if schema is None:
            return {}
        if isinstance(schema, str):
            return {"content": {schema: {}}}
        return {"content": {"application/json": {"schema": schemas[schema]}}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = route.path.replace(":path}", "}")
        success = {"description": HTTPStatus(route.status).phrase, **content(route.answer)}
        paths.setdefault(path, {})[route.method.lower()] = {
            "summary": route.summary,
            "security": _SECURITY[route.auth],
            "parameters": [
                *(_parameter(name, "path") for name in re.findall(r"{(\w+)}", path)),
                *(_parameter(name, "query") for name in route.query),
            ],
            **({"requestBody": content(route.body)} if route.body else {}),
            "responses": {
                str(route.status): success,
                "default": {"description": "A refusal, with its cause", **content(Error)},
            },
        }
    schemes = {name: {"type": "apiKey", "in": "header", "name": h} for name, h in _HEADERS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ringfence serve", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
    }


def _parameter(name: str, place: str) -> dict[str, object]:
    return {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
