"""Serves one outbound connection of a sandbox, in the proxy process.

The client's first bytes show whether it speaks TLS, HTTP or something else. The name in a TLS hello
and each HTTP request are checked against the rules. TLS is terminated only for hosts that have
request rules or secrets; other traffic is copied unchanged.
"""

from __future__ import annotations

import asyncio
import ssl
import time
from typing import TYPE_CHECKING

from ringfence.network import http, sniff
from ringfence.network.dialer import Upstream
from ringfence.network.http import Head
from ringfence.network.rules import Host, Refused, refusal, spell
from ringfence.network.secrets import Swapper
from ringfence.network.sniff import Malformed
from ringfence.network.streams import Stream, TlsStream, both, pump
from ringfence.policy.hosts import WEB_PORTS, parse_host
from ringfence.result import Denial

if TYPE_CHECKING:
    from ringfence.network.proxy import Gateway

# Seconds to wait for the client's first bytes, before connecting in case the server speaks first.
_FIRST_BYTE_TIME, _WEB_FIRST_BYTE_TIME = 0.03, 0.5
_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_REWRITES = (b"x-original-url", b"x-rewrite-url", b"x-forwarded-host")


class _Upgrade(Exception):
    """A later request on a plain connection asks to switch protocols, so its reply must be read."""

    def __init__(self, head: Head) -> None:
        self.head = head


class Connection:
    """Creating one checks the host and port, and raises `Refused` if the rules forbid them."""

    def __init__(self, gateway: Gateway, client: Stream, host: Host, port: int) -> None:
        self._gateway = gateway
        self._client = client
        self._host, self._port = host, port
        self._by_request = gateway.rules.check_target(host, port)
        self._secrets = [secret for secret in gateway.secrets if secret.is_for(host, port)]
        self._inspected = self._by_request or bool(self._secrets)
        self._upstream: Upstream | None = None
        self._unanswered = True  # An HTTP error can still be sent, with no reply begun.

    async def serve(self) -> None:
        try:
            await self._serve()
        except _Upgrade as upgrade:
            self._hang_up()
            await self._exchange(upgrade.head, self._client)
        finally:
            self._hang_up()

    async def _serve(self) -> None:
        kind = await self._sniff()
        if kind == sniff.UNDECIDED and self._secrets and not self._by_request:
            kind = await self._sniff_again()
        if kind == sniff.TLS:
            await self._check_hello()
            if self._inspected:
                return await self._end_tls()
        if kind == sniff.HTTP:
            return await self._serve_http(self._client)
        if self._by_request:
            raise refusal(self._target, "only HTTP passes request rules; allow the host itself")
        server = (self._upstream or await self._dial()).stream
        outward = (
            self._pump_undecided(server) if kind == sniff.UNDECIDED else pump(self._client, server)
        )
        await both(outward, pump(server, self._client))

    @property
    def _target(self) -> str:
        return spell(self._host, self._port)

    async def _sniff(self) -> str:
        client, data = self._client, b""
        timeout = _WEB_FIRST_BYTE_TIME if self._port in WEB_PORTS else _FIRST_BYTE_TIME
        try:
            async with asyncio.timeout(http.HEAD_TIME if self._by_request else timeout) as wait:
                while more := await client.receive():
                    data += more
                    undecided = (
                        sniff.classify(data) == sniff.UNDECIDED and len(data) < sniff.MAX_LINE
                    )
                    if not (undecided and sniff.may_become_request(data)):
                        break
                    if data == more and not self._by_request:
                        wait.reschedule(asyncio.get_running_loop().time() + _WEB_FIRST_BYTE_TIME)
        except TimeoutError:
            pass
        client.held = data + client.held
        return sniff.classify(client.held)

    async def _sniff_again(self) -> str:
        """Connect and see which side speaks first, so that a slow client still gets its secrets."""
        server = (await self._dial()).stream
        if not (self._client.held or server.held):
            waits = [asyncio.ensure_future(s.ready(write=False)) for s in (self._client, server)]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
                await asyncio.wait(waits)
        if (kind := await self._sniff()) in (sniff.TLS, sniff.HTTP):
            self._hang_up()
        return kind

    async def _pump_undecided(self, server: Stream) -> None:
        """Forward bytes until the protocol is recognised, then check it as for any other client."""
        client, seen, sent = self._client, b"", 0
        while more := await client.receive():
            seen += more
            kind = sniff.classify(seen)
            if kind == sniff.UNDECIDED:
                if len(seen) >= sniff.MAX_LINE:
                    if sniff.may_become_request(seen):
                        raise Malformed(f"a request line of over {sniff.MAX_LINE} bytes")
                    kind = sniff.OTHER
                else:
                    await server.send(seen[sent:])
                    sent = len(seen)
                    continue
            client.held = seen
            if self._secrets and kind != sniff.OTHER:
                raise Malformed("a request that started too slowly to be checked")
            if kind == sniff.HTTP:
                head = await http.read_head(client)
                return await self._pump_requests(head, server, seen[:sent].lstrip(b"\r\n"))
            if kind == sniff.TLS:
                await self._check_hello()
            client.held = client.held[sent:]
            return await pump(client, server)
        await server.finish()

    async def _check_hello(self) -> None:
        client, data = self._client, b""
        try:
            async with asyncio.timeout(http.HEAD_TIME):
                while (name := sniff.server_name(data)) is None:
                    if not (more := await client.receive()):
                        raise Malformed("half a TLS hello")
                    data += more
        except TimeoutError:
            raise Malformed(f"a TLS hello that took over {http.HEAD_TIME:g} s") from None
        client.held = data
        if name:
            if (host := parse_host(name)) is None:
                raise Malformed("a TLS hello with a bad name")
            self._check_claim(host)

    def _check_claim(self, claimed: Host) -> None:
        """Check the name in a TLS hello or Host header, since one address can serve many hosts."""
        if claimed == self._host or self._gateway.is_same(claimed, self._host):
            return
        if self._gateway.rules.check_target(claimed, self._port) or self._inspected:
            raise refusal(spell(claimed, self._port), f"connect to it, and not to {self._host}")

    async def _end_tls(self) -> None:
        from ringfence.network.authority import server_context

        context = server_context(
            self._gateway.authority, str(self._host), int(time.time() // 86400)
        )
        client = TlsStream(self._client, context, None)
        async with asyncio.timeout(http.HEAD_TIME):
            await client.handshake()
        await self._serve_http(client)

    async def _serve_http(self, client: Stream) -> None:
        try:
            if not (head := await http.read_head(client)):
                return
            if self._inspected or b"upgrade" in head.names:
                return await self._exchange(head, client)
            # Replies need no reading, so they pass as a plain stream.
            self._check(head)
            server = (await self._dial(is_http=True)).stream
            self._unanswered = False
            await both(self._pump_requests(head, server), pump(server, client))
        except (Refused, Malformed, OSError) as error:
            if not self._unanswered:
                raise
            self._gateway.report(self._target, error)
            if isinstance(error, OSError):
                await http.refuse(client, "502 Bad Gateway", f"ringfence: {self._target}: {error}")
            else:
                status = "403 Forbidden" if isinstance(error, Refused) else "400 Bad Request"
                await http.refuse(client, status, str(error))

    async def _pump_requests(self, head: Head | None, server: Stream, sent: bytes = b"") -> None:
        try:
            while head:
                if b"upgrade" in head.names and not sent:
                    raise _Upgrade(head)
                self._check(head)
                await self._send(head, self._client, server, sent)
                head, sent = await http.read_head(self._client), b""
        except (Refused, Malformed) as error:
            self._gateway.report(self._target, error)  # Replies that are on their way still pass.
        await server.finish()

    async def _exchange(self, head: Head | None, client: Stream) -> None:
        """Forward one request at a time and parse each reply, so that secrets can be taken out."""
        swapper = Swapper(self._secrets)
        while head:
            self._unanswered = True
            self._check(head)
            server = await self._server_for(client)
            self._fill(head, swapper, is_safe=isinstance(server, TlsStream))
            sending = asyncio.ensure_future(self._send(head, client, server))
            replying = asyncio.ensure_future(http.relay_reply(head, server, client, swapper))
            self._unanswered = False
            try:
                await asyncio.wait([sending, replying], return_when=asyncio.FIRST_COMPLETED)
                if sending.done() and isinstance(error := sending.exception(), Malformed):
                    raise error
                outcome = await replying
            except http.Unreadable:
                self._unanswered = True
                raise
            finally:
                sent_all = sending.done() and not sending.exception()
                sending.cancel()
                replying.cancel()
                await asyncio.wait([sending, replying])
            if outcome == http.SWITCHED:
                if head.names[b"upgrade"].lower().startswith(b"h2"):
                    raise Malformed("HTTP/2 without TLS, whose host can't be checked")
                return await both(pump(client, server), http.pump_switched(server, client, swapper))
            if outcome == http.CLOSED or not sent_all:
                break
            self._unanswered = True
            head = await http.read_head(client)
        await client.finish()

    async def _server_for(self, client: Stream) -> Stream:
        if self._upstream and self._upstream.stream.has_ended():
            self._hang_up()  # The server closed it while it was idle.
        if self._upstream is None:
            is_tls = isinstance(client, TlsStream)
            upstream = await self._dial(is_http=not is_tls)
            if is_tls:
                try:
                    upstream.stream = await self._gateway.dialer.secure(upstream.stream, self._host)
                except ssl.SSLCertVerificationError as error:
                    fix = f"bad certificate ({error.verify_message}); trust its CA in SSL_CERT_FILE"
                    self._gateway.deny(Denial("network", self._target, fix))
                    raise
        assert self._upstream
        return self._upstream.stream

    def _check(self, head: Head) -> None:
        if head.method.upper() == "CONNECT":
            raise refusal(self._target, "a tunnel through an allowed host can't be checked")
        for claimed in head.hosts:
            self._check_claim(claimed)
        if self._by_request:
            self._gateway.rules.check_request(self._host, self._port, head.method, head.path)
            head.drop(*_OVERRIDES, *_REWRITES)
        if head.names.get(b"upgrade", b"").lower().startswith(b"h2"):
            head.drop(b"upgrade", b"http2-settings")

    def _fill(self, head: Head, swapper: Swapper, *, is_safe: bool) -> None:
        if not self._secrets:
            return
        assert self._upstream
        head.drop(b"accept-encoding", b"sec-websocket-extensions")
        head.headers.append((b"Accept-Encoding", b"identity"))
        fitting = [
            s for s in self._secrets if s.fits(self._host, self._port, head.method, head.path)
        ]
        filled = [(name, swapper.fill(value, fitting)) for name, value in head.headers]
        if is_safe or self._upstream.is_loopback:
            head.headers = filled
        elif filled != head.headers:
            self._gateway.deny(
                Denial("secret", self._target, "secrets go only over TLS; use https")
            )

    async def _send(self, head: Head, client: Stream, server: Stream, sent: bytes = b"") -> None:
        assert self._upstream
        if self._upstream.login:
            head.drop(b"proxy-authorization")
            head.headers.append((b"Proxy-Authorization", self._upstream.login))
        if not (written := head.written(self._upstream.origin)).startswith(sent):
            raise Malformed("a request that started too slowly to be checked")
        await server.send(written[len(sent) :])
        async for piece in head.body(client):
            await server.send(piece)

    async def _dial(self, *, is_http: bool = False) -> Upstream:
        self._upstream = await self._gateway.dialer.connect(self._host, self._port, is_http=is_http)
        self._gateway.connected(self._host, self._port)
        return self._upstream

    def _hang_up(self) -> None:
        if self._upstream:
            self._upstream.stream.socket.close()
            self._upstream = None
