"""Passes a server's replies to the sandbox with every secret taken out, as they come."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Iterator

import h11

from ringfence.network.requests import MAX_HEAD, Head, next_event
from ringfence.network.secrets import Swapper
from ringfence.network.streams import CHUNK, Stream

SWITCHED, CLOSED, OPEN = "switched", "closed", "open"
# How long the end of a WebSocket message that could start a secret waits for more.
_HOLD_TIME = 0.05


class Unreadable(ConnectionError):
    """A reply that can't be searched for secrets. Nothing of it has been passed on."""


async def relay(head: Head, server: Stream, client: Stream, swapper: Swapper) -> str:
    """Pass on the reply to `head`, and say what has become of the connection."""
    parser = h11.Connection(h11.CLIENT, MAX_HEAD)
    upgrade = [(b"upgrade", head.names[b"upgrade"])] if b"upgrade" in head.names else []
    parser.send(h11.Request(method=head.method, target="/", headers=[(b"host", b"x"), *upgrade]))
    parser.send(h11.EndOfMessage())
    while isinstance(reply := await next_event(parser, server), h11.InformationalResponse):
        await client.send(_written(reply, list(reply.headers.raw_items()), swapper))
        if reply.status_code == 101:
            server.held = parser.trailing_data[0]
            return SWITCHED
    if not isinstance(reply, h11.Response):
        return CLOSED
    names, headers = dict(reply.headers), list(reply.headers.raw_items())
    has_body = head.method != "HEAD" and reply.status_code not in (204, 304)
    keeps_length = not has_body or (
        not swapper and b"content-length" in names and b"transfer-encoding" not in names
    )
    chunked = not keeps_length and head.request.http_version != b"1.0"
    inflater = _inflater(reply) if swapper and has_body else None
    if not keeps_length:
        stale = (b"content-length", b"transfer-encoding", b"content-encoding" if inflater else b"")
        headers = [(name, value) for name, value in headers if name.lower() not in stale]
        headers += [(b"Transfer-Encoding", b"chunked")] * chunked
    stays_open = parser.our_state is h11.DONE and (keeps_length or chunked)
    if not stays_open:
        headers = [
            *(h for h in headers if h[0].lower() != b"connection"),
            (b"Connection", b"close"),
        ]
    await client.send(_written(reply, headers, swapper))

    async def send(data: bytes) -> None:
        if data:
            await client.send(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)

    while isinstance(event := await next_event(parser, server), h11.Data):
        for piece in _inflate(inflater, event.data) if inflater else [bytes(event.data)]:
            await send(swapper.feed(piece))
    if inflater and (not inflater.eof or inflater.unused_data):
        raise ConnectionError("the server's compressed reply was cut short, or went on")
    await send(swapper.flush())
    if chunked:
        await client.send(b"0\r\n\r\n")
    return OPEN if stays_open and parser.their_state is h11.DONE else CLOSED


async def pump_switched(server: Stream, client: Stream, swapper: Swapper) -> None:
    """After a switch of protocols, such as to WebSockets, whose frames carry their lengths."""
    swapper.same_size = True
    while True:
        try:
            async with asyncio.timeout(_HOLD_TIME if swapper.is_holding else None):
                data = await server.receive()
        except TimeoutError:
            await client.send(swapper.flush())
            continue
        await client.send(swapper.feed(data) if data else swapper.flush())
        if not data:
            return await client.finish()


def _written(
    reply: h11.Response | h11.InformationalResponse,
    headers: list[tuple[bytes, bytes]],
    swapper: Swapper,
) -> bytes:
    # Framing is left alone: a short secret could be part of a length.
    framing = (b"content-length", b"transfer-encoding", b"connection")
    lines = [b"HTTP/1.1 %d %s" % (reply.status_code, swapper.whole(reply.reason))]
    for name, value in headers:
        line = b"%s: %s" % (name, value)
        lines.append(line if name.lower() in framing else swapper.whole(line))
    return b"\r\n".join([*lines, b"", b""])


def _inflater(reply: h11.Response) -> zlib._Decompress | None:
    codings = [value.lower() for name, value in reply.headers if name == b"content-encoding"]
    if codings in ([], [b"identity"]):
        return None
    if codings in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
        return zlib.decompressobj(32 + zlib.MAX_WBITS)
    raise Unreadable("the server compressed its reply in a way that can't be searched for secrets")


def _inflate(inflater: zlib._Decompress, data: bytes) -> Iterator[bytes]:
    try:
        while piece := inflater.decompress(data, CHUNK):
            yield piece
            data = inflater.unconsumed_tail
    except zlib.error:
        raise ConnectionError("the server's compressed reply was broken") from None
