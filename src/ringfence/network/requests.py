"""Reads HTTP requests from the sandbox, strictly, and checks each before any of it goes on."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import h11

from ringfence.network.rules import Host
from ringfence.network.sniff import Malformed
from ringfence.network.streams import Stream
from ringfence.policy.hosts import parse_host

MAX_HEAD = 1 << 16
HEAD_TIME = 10.0  # seconds from a head's first byte to its last


class Head:
    """One request. It is written out anew, so a server can't read it otherwise than we did."""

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
            # Its words could quote the reply, and with it a secret.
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
