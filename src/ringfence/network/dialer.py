"""Connects to an allowed host, in the proxy process.

A name is looked up once, the answer is checked, and that same address is connected to. DNS
rebinding therefore can't get past the check.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import errno
import functools
import ipaddress
import os
import socket
import ssl
import time
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote, urlsplit

from ringfence.errors import PolicyError
from ringfence.network.rules import Host, Refused, Rules, reach, spell
from ringfence.network.streams import Stream, TlsStream, TokenBucket
from ringfence.policy.hosts import Address, parse_rule

CONNECT_TIME = 30.0
_NEXT_ADDRESS_TIME = 3.0
_LOOKUPS_AT_ONCE = 4
_REMEMBERED, _REMEMBERED_TIME = 1024, 30.0
_LOCALHOST = [ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")]


class Dialer:
    def __init__(
        self, rules: Rules, settings: Mapping[str, str], trust: str, bucket: TokenBucket | None
    ) -> None:
        """`settings` are the caller's proxy variables, in lower case."""
        self._rules = rules
        self._settings = settings
        self._trust = trust
        self._bucket = bucket
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._known: dict[str, tuple[float, list[Address]]] = {}

    async def connect(self, host: Host, port: int, *, is_http: bool = False) -> Upstream:
        async with asyncio.timeout(CONNECT_TIME):
            proxy = self._proxy_for(host, port, is_http)
            try:
                addresses = await self._checked(host, port)
            except socket.gaierror:
                if proxy is None:
                    raise
                addresses = []  # Behind some upstream proxies, only the proxy can resolve names.
            if proxy is None or any(address.is_loopback for address in addresses):
                stream, address = await self._first(addresses, port)
                return Upstream(stream, is_loopback=address.is_loopback)
            # A name that only a wildcard allows is passed upstream as the address that was checked.
            by_name = not addresses or (
                self._rules.is_named(host, port) and host not in self._rules.pins
            )
            return await self._through(
                proxy, spell(host if by_name else addresses[0], port), is_http
            )

    async def secure(self, stream: Stream, host: Host) -> Stream:
        secured = TlsStream(stream, _client_context(self._trust), str(host))
        async with asyncio.timeout(CONNECT_TIME):
            await secured.handshake()
        return secured

    async def _checked(self, host: Host, port: int) -> list[Address]:
        if not isinstance(host, str):
            return [host]
        pinned = [self._rules.pins[host]] if host in self._rules.pins else None
        found = pinned or (_LOCALHOST if host == "localhost" else await self._look_up(host))
        allowed, refusals = [], []
        for address in found:
            try:
                self._rules.check_address(host, port, address)
                allowed.append(address)
            except Refused as refused:
                refusals.append(refused)
        if not allowed:
            raise refusals[0]
        return allowed

    async def _look_up(self, name: str) -> list[Address]:
        async with self._lookups:
            expiry, addresses = self._known.get(name, (0.0, []))
            if time.monotonic() > expiry:
                rows = await asyncio.get_running_loop().getaddrinfo(
                    name, None, type=socket.SOCK_STREAM
                )
                addresses = [ipaddress.ip_address(row[4][0]) for row in rows]
                if len(self._known) >= _REMEMBERED:
                    self._known.clear()
                self._known[name] = time.monotonic() + _REMEMBERED_TIME, addresses
            return addresses

    async def _first(self, addresses: list[Address], port: int) -> tuple[Stream, Address]:
        for address in addresses[:-1]:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_NEXT_ADDRESS_TIME):
                    return await self._open(address, port), address
        return await self._open(addresses[-1], port), addresses[-1]

    async def _open(self, address: Address, port: int) -> Stream:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        stream = Stream(socket.socket(family), self._bucket)
        try:
            problem = stream.socket.connect_ex((str(address), port))
            if problem == errno.EINPROGRESS:
                try:
                    stream.socket.getpeername()  # On loopback it is done already.
                except OSError:
                    await stream.ready(write=True)
                problem = stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if problem:
                raise OSError(problem, os.strerror(problem))
        except BaseException:
            stream.socket.close()
            raise
        return stream

    def _proxy_for(self, host: Host, port: int, is_http: bool) -> SplitResult | None:
        settings = self._settings
        url = settings.get("http_proxy" if is_http else "https_proxy") or settings.get("all_proxy")
        if not url or bypasses(settings.get("no_proxy", ""), host, port):
            return None
        if not isinstance(host, str) and reach(host) == "local":
            return None
        return urlsplit(url if "://" in url else f"http://{url}")

    async def _through(self, proxy: SplitResult, target: str, is_http: bool) -> Upstream:
        if proxy.scheme not in ("http", "https") or not proxy.hostname:
            raise ConnectionError("the caller's upstream proxy must be an http or https one")
        port = proxy.port or (443 if proxy.scheme == "https" else 80)
        stream, _ = await self._first(await self._look_up(proxy.hostname), port)
        login = b""
        if proxy.username:
            pair = unquote(f"{proxy.username}:{proxy.password or ''}")
            login = b"Basic " + base64.b64encode(pair.encode())
        try:
            if proxy.scheme == "https":
                stream = await self.secure(stream, proxy.hostname)
            if is_http:
                # Many proxies tunnel only to port 443, and want plain requests spelt out.
                return Upstream(stream, origin=f"http://{target}".encode(), login=login)
            await _tunnel(stream, target, login)
        except BaseException:
            stream.socket.close()
            raise
        return Upstream(stream)


class Upstream:
    """An open connection to a server, or to the caller's own upstream proxy."""

    def __init__(
        self, stream: Stream, *, is_loopback: bool = False, origin: bytes = b"", login: bytes = b""
    ) -> None:
        self.stream = stream
        self.is_loopback = is_loopback
        self.origin = origin
        """If set, the other end is a proxy, and each request's path goes after this."""
        self.login = login


async def _tunnel(stream: Stream, target: str, login: bytes) -> None:
    head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n".encode()
    await stream.send(head + (b"Proxy-Authorization: %s\r\n" % login if login else b"") + b"\r\n")
    reply = b""
    while b"\r\n\r\n" not in reply:
        if len(reply) > 1 << 16 or not (more := await stream.receive()):
            raise ConnectionError("the upstream proxy did not answer")
        reply += more
    stream.held = reply.partition(b"\r\n\r\n")[2]
    if reply[8:10] != b" 2":
        raise ConnectionError(f"the upstream proxy answered {reply[9:12]!r}")


def bypasses(no_proxy: str, host: Host, port: int) -> bool:
    for entry in filter(None, no_proxy.replace(",", " ").split()):
        try:
            rule = parse_rule(entry)
        except PolicyError:
            continue
        if rule.port not in (None, port):
            continue
        if not isinstance(rule.host, str):
            if not isinstance(host, str) and host in rule.host:
                return True
        elif rule.host == "*" or f".{host}".endswith("." + rule.host.removeprefix("*.")):
            return True
    return False


@functools.lru_cache(maxsize=8)
def _client_context(trust: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if trust:
        context.load_verify_locations(cadata=trust)
    return context
