"""Parses the host rules of `allow_hosts` into a canonical form."""

from __future__ import annotations

import functools
import ipaddress
import re
from typing import NamedTuple, TypeAlias

from ringfence.errors import PolicyError
from ringfence.policy.kinds import quote

Address: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address
Network: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

WEB_PORTS = (80, 443)
MAX_PORTS = 128  # each takes a listener
_SCHEMES = {
    "http": 80,
    "ws": 80,
    "https": 443,
    "wss": 443,
    "git+https": 443,
    "ssh": 22,
    "git": 9418,
}
_SCHEMES |= {"git+ssh": 22, "postgres": 5432, "postgresql": 5432, "mysql": 3306, "redis": 6379}
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"0x[0-9a-f]+|[0-9]+")
_RULE = re.compile(
    r"(?:(?P<method>[A-Za-z]+|\*)[ \t]+)?(?:(?P<scheme>[A-Za-z+]+)://(?:[^/@\s]*@)?)?"
    r"(?P<host>\[[^\]\s]*\]|[^/\s?#]+?)(?::(?P<port>[^:/\s?#]*))?(?P<path>/[^\s?#]*)?(?:[?#]\S*)?"
)
_RANGE = re.compile(
    r"\[?(?P<network>[0-9.]+/[0-9]+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*(?:/[0-9]+)?)\]?(?::(?P<port>\d+))?"
)
_FORMS = 'write it like "example.com", "*.example.com:8443", "10.0.0.0/8" or "GET example.com/v1/*"'


class Rule(NamedTuple):
    """`host` is a name, "*.name", "*", or a range of addresses. No port means the usual ones."""

    host: str | Network
    port: int | None = None
    method: str = ""
    path: str = ""

    @property
    def is_for_requests(self) -> bool:
        return bool(self.path)

    @property
    def ports(self) -> tuple[int, ...]:
        return WEB_PORTS if self.port is None else (self.port,)

    def __str__(self) -> str:
        host = self.host
        if not isinstance(host, str):
            text = str(host.network_address if host.num_addresses == 1 else host)
            host = f"[{text}]" if host.version == 6 and (self.port or self.path) else text
        port = f":{self.port}" if self.port else ""
        return f"{self.method or '*'} {host}{port}{self.path}" if self.path else f"{host}{port}"


@functools.lru_cache(maxsize=4096)
def parse_rule(text: str) -> Rule:
    written = text.strip()
    if ranged := _RANGE.fullmatch(written):
        try:
            network = _unmapped(ipaddress.ip_network(ranged["network"], strict=False))
        except ValueError:
            raise PolicyError(f"{quote(text)} is not an address or a range; {_FORMS}") from None
        return Rule(network, _port(ranged["port"], text))
    if not (parts := _RULE.fullmatch(written)):
        raise PolicyError(f"{quote(text)} is not a host; {_FORMS}")
    port, path = _port(parts["port"], text), parts["path"] or ""
    if scheme := parts["scheme"]:
        if port is None and (port := _SCHEMES.get(scheme.lower())) is None:
            raise PolicyError(f"{quote(text)} has no port that is known; add one")
        if not parts["method"] and "*" not in path:
            path = ""  # A pasted address means its site.
    method = (parts["method"] or "").upper().strip("*")
    path = (path or "/*") if method else "" if path in ("/", "/*") and not parts["method"] else path
    return Rule(
        _host(parts["host"], text), port, method, "" if (method, path) == ("", "/*") else path
    )


def parse_host(text: str) -> str | Address | None:
    """The canonical form of a host name or an address, or None if the text is neither."""
    return _parse_host(text) if len(text) < 1024 else None


@functools.lru_cache(maxsize=1024)
def _parse_host(text: str) -> str | Address | None:
    text = text.removeprefix("[").removesuffix("]") if text.startswith("[") else text
    if ":" in text:
        try:
            address = ipaddress.IPv6Address(text.partition("%")[0])
        except ValueError:
            return None
        return address.ipv4_mapped or address
    if not text.isascii():
        import idna

        try:
            text = idna.encode(text, uts46=True).decode()
        except UnicodeError:
            return None
    text = text.lower().removesuffix(".")
    if len(text) > 253 or not _NAME.fullmatch(text):
        return None
    labels = text.split(".")
    return _legacy_address(labels) if _NUMBER.fullmatch(labels[-1]) else text


def _legacy_address(labels: list[str]) -> Address | None:
    """Parse 127.1, 0x7f000001 or 0177.0.0.1, which resolvers treat as addresses, not as names."""
    if len(labels) > 4 or not all(map(_NUMBER.fullmatch, labels)):
        return None
    try:
        *high, low = (int(n, 16 if n[:2] == "0x" else 8 if n[0] == "0" else 10) for n in labels)
        return ipaddress.IPv4Address(bytes(high) + low.to_bytes(4 - len(high)))
    except (ValueError, OverflowError):
        return None


def _host(written: str, text: str) -> str | Network:
    if written == "*":
        return written
    wild = written.startswith(("*.", "."))
    host = parse_host(written.removeprefix("*").removeprefix(".") if wild else written)
    if host is None or (wild and not isinstance(host, str)):
        fix = 'a "*" can stand only at the start' if "*" in written[1:] else _FORMS
        raise PolicyError(f"{quote(text)} is not a host; {fix}")
    if isinstance(host, str):
        return f"*.{host}" if wild else host
    return ipaddress.ip_network(host)


def _unmapped(network: Network) -> Network:
    if network.version == 6 and network.prefixlen >= 96:
        assert isinstance(network, ipaddress.IPv6Network)
        if inner := network.network_address.ipv4_mapped:
            return ipaddress.IPv4Network((inner, network.prefixlen - 96))
    return network


def _port(written: str | None, text: str) -> int | None:
    if written is None:
        return None
    if not (
        written.isascii() and written.isdigit() and len(written) < 6 and 0 < int(written) < 65536
    ):
        raise PolicyError(f"{quote(text)} has a bad port; give one from 1 to 65535, in a rule each")
    return int(written)


@functools.lru_cache(maxsize=1024)
def is_localhost(host: str | Network | Address) -> bool:
    """Whether the host is one of the names or addresses of loopback."""
    return str(host) in ("localhost", "127.0.0.1", "::1", "127.0.0.1/32", "::1/128")
