"""A route is declared once; both the router and the OpenAPI description come from that."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response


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
