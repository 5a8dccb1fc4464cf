"""The handshake with clients that are set to use a proxy: HTTP CONNECT, plain HTTP and SOCKS5."""

import base64
import hmac
import ipaddress

from ringfence.network import http
from ringfence.network.rules import Host, Refused
from ringfence.network.sniff import Malformed
from ringfence.network.streams import Stream
from ringfence.policy.hosts import parse_host

_SOCKS_OK, _SOCKS_REFUSED = 0, 2
_NO_LOGIN, _PASSWORD = 0, 2  # SOCKS methods
_CHALLENGE = 'Proxy-Authenticate: Basic realm="ringfence"\r\n'


class Greeting:
    """The destination that a client asked for. Answer it with `accept` or `refuse`."""

    def __init__(self, client: Stream, host: Host, port: int, protocol: str) -> None:
        self.host = host
        self.port = port
        self._client = client
        self._protocol = protocol

    async def accept(self) -> None:
        if self._protocol == "socks":
            await self._socks_reply(_SOCKS_OK)
        elif self._protocol == "connect":
            await self._client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")

    async def refuse(self, refused: Refused) -> None:
        if self._protocol == "socks":
            await self._socks_reply(_SOCKS_REFUSED)
        else:
            await http.refuse(self._client, "403 Forbidden", str(refused))

    async def _socks_reply(self, code: int) -> None:
        await self._client.send(bytes([5, code, 0, 1]) + bytes(6))


async def greet(client: Stream, login: str = "") -> Greeting:
    """Read the client's handshake.

    `login` is the USER:PASSWORD to require where other processes on the host can reach the
    listener. A client without it may not be the sandbox, so it raises `PermissionError`, which is
    not reported as a denial.
    """
    first = await client.exactly(1)
    if first == b"\x05":
        await _socks_login(client, login)
        return await _socks(client)
    client.held = first + client.held
    head = await (_head_with(client, login) if login else http.read_head(client))
    if head is None or not head.hosts:
        raise Malformed("a proxy request for no host")
    rest = head.parser.trailing_data[0]
    if head.method == "CONNECT":
        client.held = rest
        return Greeting(client, head.hosts[0], head.port or 443, "connect")
    head.drop(b"proxy-connection", b"proxy-authorization")
    if b"upgrade" not in head.names:  # The client's next request may be for another host.
        head.drop(b"connection")
        head.headers.append((b"Connection", b"close"))
    client.held = head.written() + rest
    return Greeting(client, head.hosts[0], head.port or 80, "plain")


async def _head_with(client: Stream, login: str) -> http.Head:
    try:
        head = await http.read_head(client)
    except Malformed:
        head = None
    if head:
        scheme, _, given = head.names.get(b"proxy-authorization", b"").partition(b" ")
        wanted = base64.b64encode(login.encode())
        if scheme.lower() == b"basic" and hmac.compare_digest(given.strip(), wanted):
            return head
    advice = "ringfence: use the login in the variable https_proxy"
    await http.refuse(client, "407 Proxy Authentication Required", advice, _CHALLENGE)
    raise PermissionError("no login")


async def _socks_login(client: Stream, login: str) -> None:
    methods = await _counted(client)
    if not login:
        if _NO_LOGIN not in methods:
            raise Malformed("a SOCKS client that insists on a password")
        return await client.send(bytes([5, _NO_LOGIN]))
    if _PASSWORD not in methods:
        await client.send(b"\x05\xff")
        raise PermissionError("no login")
    await client.send(bytes([5, _PASSWORD]))
    await client.exactly(1)
    given = await _counted(client) + b":" + await _counted(client)
    is_right = hmac.compare_digest(given, login.encode())
    await client.send(bytes([1, not is_right]))
    if not is_right:
        raise PermissionError("a wrong login")


async def _counted(client: Stream) -> bytes:
    size = (await client.exactly(1))[0]
    return await client.exactly(size) if size else b""


async def _socks(client: Stream) -> Greeting:
    _, command, _, kind = await client.exactly(4)
    host: Host | None = None
    if kind == 3:
        name = await _counted(client)
        host = parse_host(name.decode()) if name.isascii() else None
    elif kind in (1, 4):
        host = parse_host(str(ipaddress.ip_address(await client.exactly(4 if kind == 1 else 16))))
    if host is None or command != 1:
        raise Malformed("a SOCKS request that is not to connect to a host")
    return Greeting(client, host, int.from_bytes(await client.exactly(2)), "socks")
