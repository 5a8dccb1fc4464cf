"""The proxy's HTTP/1.1: parses requests strictly, and removes secrets from replies."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import urlsplit

import h11

from ringfence.network.rules import Host
from ringfence.network.secrets import Swapper
from ringfence.network.sniff import Malformed
from ringfence.network.streams import CHUNK, Stream
from ringfence.policy.hosts import parse_host

MAX_HEAD = 1 << 16
HEAD_TIME = 10.0  # seconds from a head's first byte to its last
SWITCHED, CLOSED, OPEN = "switched", "closed", "open"
# How long the end of a WebSocket message that could start a secret waits for more.
_HOLD_TIME = 0.05


class Head:
    """One request's head. It is serialised afresh, so the server reads what was checked."""

    def __init__(self, parser: h11.Connection, request: h11.Request) -> None:
        self.parser = parser
        self.request = request
        self.method = request.method.decode()
        self.headers = list(request.headers.raw_items())
        self.names = dict(request.headers)
        self.target = request.target
        self.is_chunked = b"transfer-encoding" in self.names
        if self.is_chunked and b"content-length" in self.names:
            raise Malformed("a request with two lengths")
        self.hosts = (
            [split_host(self.names[b"host"].decode("latin-1"))[0]] if b"host" in self.names else []
        )
        self.port: int | None = None
        if not self.target.startswith((b"/", b"*")):
            text = self.target.decode("latin-1")
            try:
                url = urlsplit(f"//{text}" if self.method == "CONNECT" else text)
            except ValueError:
                raise Malformed("a request with a bad target") from None
            host, self.port = split_host(url.netloc)
            self.hosts.insert(0, host)
            self.target = f"{url.path or '/'}{'?' * bool(url.query)}{url.query}".encode("latin-1")
        self.path = self.target.partition(b"?")[0].decode("latin-1")
        if b"#" in self.target:
            raise Malformed("a request with a fragment")

    def drop(self, *names: bytes) -> None:
        self.headers = [(name, value) for name, value in self.headers if name.lower() not in names]

    def written(self, origin: bytes = b"") -> bytes:
        request = self.request
        line = b"%s %s%s HTTP/%s" % (request.method, origin, self.target, request.http_version)
        return b"\r\n".join([line, *(b"%s: %s" % header for header in self.headers), b"", b""])

    async def body(self, client: Stream) -> AsyncIterator[bytes]:
        """The body as it is to be sent. What follows it is put back into `client`."""
        while isinstance(event := await next_event(self.parser, client), h11.Data):
            if event.data:
                yield (
                    b"%x\r\n%s\r\n" % (len(event.data), event.data)
                    if self.is_chunked
                    else bytes(event.data)
                )
        client.held = self.parser.trailing_data[0]
        if self.is_chunked:
            yield b"0\r\n\r\n"


async def read_head(client: Stream) -> Head | None:
    """The next request, or None if the client has finished."""
    while not (first := (data := await client.receive()).lstrip(b"\r\n")):
        if not data:
            return None
    parser = h11.Connection(h11.SERVER, MAX_HEAD)
    parser.receive_data(first)
    try:
        async with asyncio.timeout(HEAD_TIME):
            request = await next_event(parser, client)
    except TimeoutError:
        raise Malformed(f"a request that took over {HEAD_TIME:g} s") from None
    if (
        sum(len(name) + len(value) for name, value in request.headers) + len(request.target)
        > MAX_HEAD
    ):
        raise Malformed(f"a request with over {MAX_HEAD} bytes of headers")
    if not request.http_version.startswith(b"1."):
        raise Malformed("HTTP/2 without TLS, whose host can't be checked")
    return Head(parser, request)


async def next_event(parser: h11.Connection, source: Stream) -> Any:
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await source.receive())
    except h11.ProtocolError as error:
        if parser.our_role is h11.CLIENT:
            # h11's message could quote the reply, and with it a secret.
            raise ConnectionError("the server's reply was broken or cut short") from None
        raise Malformed(f"malformed HTTP ({str(error)[:100]})") from None
    return event


def split_host(authority: str) -> tuple[Host, int | None]:
    name, colon, port = authority.rpartition(":")
    if not colon or port.endswith("]"):
        name, port = authority, ""
    host = parse_host(name) if authority.isascii() else None
    if host is None or (port and not (port.isdigit() and len(port) < 6 and int(port) < 65536)):
        raise Malformed("a request for a bad host")
    return host, int(port) if port else None


async def refuse(client: Stream, status: str, text: str, headers: str = "") -> None:
    body = f"{text}\n".encode(errors="replace")
    head = f"HTTP/1.1 {status}\r\n{headers}Content-Type: text/plain\r\nConnection: close\r\n"
    await client.send(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    await client.finish()
    # Closing with unread input would be a reset, which can overtake the answer.
    try:
        async with asyncio.timeout(1):
            while await client.receive():
                pass
    except TimeoutError:
        pass


class Unreadable(ConnectionError):
    """A reply that can't be searched for secrets. Nothing of it has been passed on."""


async def relay_reply(head: Head, server: Stream, client: Stream, swapper: Swapper) -> str:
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
    is_last = (b"Connection", b"close") in head.headers  # A server need not say so in its reply.
    stays_open = parser.our_state is h11.DONE and (keeps_length or chunked) and not is_last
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
