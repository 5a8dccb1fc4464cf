"""Reads a request's query: its values, and the page of a list that it asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from ringfence.policy.values import quote
from ringfence.server.errors import HttpError
from ringfence.server.routes import answer
from ringfence.server.store import Record

MAX_PAGE = 100
PAGED = ("order", "limit", "nextToken")

T = TypeVar("T")


def value(request: Request, name: str, parse: Callable[[str], T]) -> T | None:
    if (text := request.query_params.get(name)) is None:
        return None
    try:
        return parse(text)
    except (ValueError, OverflowError):
        raise HttpError(400, f"{name}: {quote(text)} is not a valid value") from None


def page(request: Request, records: Iterable[Record], show: Callable[[Record], object]) -> Response:
    """The token is a place in the order, so pages hold while sandboxes come and go."""
    limit, order = value(request, "limit", int), request.query_params.get("order", "desc")
    if order not in ("asc", "desc") or (limit is not None and limit < 1):
        raise HttpError(400, "give a limit of 1 or more, and the order asc or desc")
    limit, sign = min(limit or MAX_PAGE, MAX_PAGE), 1 if order == "asc" else -1
    places = {(sign * record.created, record.id): record for record in records}
    last = value(request, "nextToken", _place)
    rest = sorted(place for place in places if last is None or place > last)
    response = answer([show(places[place]) for place in rest[:limit]])
    if len(rest) > limit:
        response.headers["X-Next-Token"] = "{!r}_{}".format(*rest[limit - 1])
    return response


def _place(token: str) -> tuple[float, str]:
    when, record_id = token.split("_")
    return float(when), record_id
