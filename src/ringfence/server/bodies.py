"""Reads a request's body, within limits on its size and its pace."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from starlette.requests import Request

from ringfence.policy import format_size
from ringfence.server.errors import HttpError

MAX_JSON = 1 << 20
PATIENCE = 30.0
"""The seconds that a client may keep us waiting; each `_PACE` bytes earn one of them back."""
_PACE = 1024

T = TypeVar("T")


async def chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """The body as it comes, not decompressed: 413 past `limit` bytes, 408 if it stalls."""
    too_big = f"the request's body is over the limit of {format_size(limit)}"
    if int(request.headers.get("content-length", 0)) > limit:
        raise HttpError(413, too_big)
    stream, size, patience = request.stream(), 0, PATIENCE
    while True:
        start = time.monotonic()
        try:
            async with asyncio.timeout(patience):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise HttpError(408, "the request's body came too slowly") from None
        if chunk is None:
            return
        patience = min(PATIENCE, patience - (time.monotonic() - start) + len(chunk) / _PACE)
        size += len(chunk)
        if size > limit:
            raise HttpError(413, too_big)
        if chunk:
            yield chunk


async def read(request: Request, limit: int = MAX_JSON) -> bytes:
    """The whole body, which must not be compressed."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "this route takes no Content-Encoding; send the body as it is")
    body = bytearray()
    async for chunk in chunks(request, limit):
        body += chunk
    return bytes(body)


async def read_json(request: Request, shape: type[T], limit: int = MAX_JSON) -> T:
    """The body as `shape`, usually a msgspec Struct. An empty body counts as `{}`."""
    try:
        return msgspec.json.decode(await read(request, limit) or b"{}", type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HttpError(400, f"the request's JSON is wrong: {str(error)[:300]}") from None
    except RecursionError:
        raise HttpError(400, "the request's JSON is nested too deeply") from None
