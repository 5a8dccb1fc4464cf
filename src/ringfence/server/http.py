"""HTTP errors, and reading a request's body within limits on its size and pace."""

from __future__ import annotations

import asyncio
import errno
import logging
import time
from collections.abc import AsyncIterator, Mapping
from typing import TypeVar

import msgspec
from starlette.requests import Request

from ringfence.errors import Busy, Denied, PolicyError, RingfenceError, Unavailable
from ringfence.policy import format_size

RETRY_AFTER = {"Retry-After": "1"}
MAX_JSON = 1 << 20
BODY_TIMEOUT = 30.0
"""The seconds that a body may stall. Each `_PACE` bytes received earn one second back."""
_PACE = 1024

T = TypeVar("T")


class HttpError(Exception):
    """Raised by a route; the client gets `{"code": status, "message": message}`."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.headers = status, message, headers


def unsupported(what: str, instead: str) -> HttpError:
    return HttpError(501, f"ringfence doesn't support {what}; {instead}")


def refuse_fields(asked: object, instead: Mapping[str, str]) -> None:
    """Refuse, by name, any of these fields that asks for something."""
    for name, advice in instead.items():
        if getattr(asked, name):
            raise unsupported(f"`{name}`", advice)


def as_http(error: BaseException) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return HttpError(429, "the server is out of descriptors; try again", RETRY_AFTER)
    if not isinstance(error, RingfenceError):
        logging.getLogger("ringfence.server").error("a request failed", exc_info=error)
        return HttpError(500, "the server failed; its log says why")
    if isinstance(error, Busy):
        return HttpError(429, str(error), RETRY_AFTER)
    if isinstance(error, PolicyError | Unavailable):
        return HttpError(400, str(error))
    return HttpError(403 if isinstance(error, Denied) else 500, str(error))


async def body_chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """The body as it comes, not decompressed: 413 past `limit` bytes, 408 if it stalls."""
    too_big = f"the request's body is over the limit of {format_size(limit)}"
    if int(request.headers.get("content-length", 0)) > limit:
        raise HttpError(413, too_big)
    stream, size, time_left = request.stream(), 0, BODY_TIMEOUT
    while True:
        start = time.monotonic()
        try:
            async with asyncio.timeout(time_left):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise HttpError(408, "the request's body came too slowly") from None
        if chunk is None:
            return
        time_left = min(BODY_TIMEOUT, time_left - (time.monotonic() - start) + len(chunk) / _PACE)
        size += len(chunk)
        if size > limit:
            raise HttpError(413, too_big)
        if chunk:
            yield chunk


async def read_body(request: Request, limit: int = MAX_JSON) -> bytes:
    """The whole body, which must not be compressed."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "this route takes no Content-Encoding; send the body as it is")
    body = bytearray()
    async for chunk in body_chunks(request, limit):
        body += chunk
    return bytes(body)


async def read_json(request: Request, schema: type[T], limit: int = MAX_JSON) -> T:
    """The body as `schema`, usually a msgspec Struct. An empty body counts as `{}`."""
    try:
        return msgspec.json.decode(await read_body(request, limit) or b"{}", type=schema)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HttpError(400, f"the request's JSON is wrong: {str(error)[:300]}") from None
    except RecursionError:
        raise HttpError(400, "the request's JSON is nested too deeply") from None
