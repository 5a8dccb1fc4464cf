"""Decides which hosts, addresses and requests a sandbox may reach. No look-ups and no I/O."""

from __future__ import annotations

import functools
import ipaddress
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias
from urllib.parse import quote, unquote

from ringfence.policy.hosts import Address, Rule, is_localhost, parse_rule
from ringfence.result import Denial

Host: TypeAlias = str | Address

_METADATA = frozenset(
    map(
        ipaddress.ip_address,
        "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254 "
        "fd00:ec2::23 fd20:ce::254".split(),
    )
)
# These hold an IPv4 address in their last 32 bits, and lead to it.
_EMBEDDING = tuple(map(ipaddress.IPv6Network, ("::/96", "::ffff:0:0:0/96", "64:ff9b::/96")))
_NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "64:ff9b:1::/48", "2001::/23")))
_LEFT_OUT = "add it to the sandbox's own network rules"
_CLIMBS = re.compile(r"(?:^|/)\.\.?(?:[/;]|\Z)|\0")


class Refused(Exception):
    def __init__(self, denial: Denial) -> None:
        super().__init__(f"ringfence refused {denial.target}: {denial.fix}")
        self.denial = denial


class Unlisted(Refused):
    """No rule covers the target, so the user may be asked about it."""


def refusal(target: str, fix: str) -> Refused:
    return Refused(Denial("network", target, fix))


def spell(host: Host, port: int) -> str:
    return f"[{host}]:{port}" if isinstance(host, ipaddress.IPv6Address) else f"{host}:{port}"


def unwrap(address: Address) -> Address:
    """The IPv4 address that an IPv6 one is only another spelling of, or a tunnel to."""
    if isinstance(address, ipaddress.IPv6Address) and int(address) > 1:
        if any(address in prefix for prefix in _EMBEDDING):
            return ipaddress.IPv4Address(address.packed[12:])
        return address.ipv4_mapped or address.sixtofour or address
    return address


@functools.lru_cache(maxsize=1024)
def reach(address: Address) -> str:
    """Return "public", "private" or "local". Local is this machine, its link, or cloud metadata."""
    address = unwrap(address)
    own = address.is_loopback or address.is_link_local or address.is_multicast
    if own or address in _METADATA or not address.packed[0]:
        return "local"
    special = any(address in network for network in _NOT_PUBLIC)
    site_local = isinstance(address, ipaddress.IPv6Address) and address.is_site_local
    return "public" if address.is_global and not (special or site_local) else "private"


class RuleSet:
    """Rules by host. A name costs one look-up for each of its labels, however many there are."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._names: dict[str, list[Rule]] = {}
        self._ranges: list[Rule] = []
        for text in texts:
            self.add(parse_rule(text))

    def add(self, rule: Rule) -> None:
        if is_localhost(rule.host):
            self._names.setdefault("localhost", []).append(rule)
        if not isinstance(rule.host, str):
            self._ranges.append(rule)
        elif rule.host != "localhost":
            self._names.setdefault(rule.host, []).append(rule)

    def about(self, host: Host) -> Iterator[Rule]:
        if is_localhost(host):
            yield from self._names.get("localhost", ())
        elif isinstance(host, str):
            yield from self._names.get(host, ())
            while host := host.partition(".")[2]:
                yield from self._names.get(f"*.{host}", ())
        if not isinstance(host, str):
            inner = unwrap(host)
            yield from (r for r in self._ranges if host in r.host or inner in r.host)
        yield from self._names.get("*", ())

    def on_any_port(self, host: Host, port: int) -> list[Rule]:
        """The rules for this port, where one that names no port stands for them all."""
        return [rule for rule in self.about(host) if rule.port in (None, port)]


class Rules:
    def __init__(
        self,
        allow: Iterable[str],
        deny: Iterable[str],
        pins: Mapping[str, str],
        only: Iterable[str] = ("*",),
    ) -> None:
        """A host must also match `only`, which can narrow `allow` but never widen it."""
        self._allow, self._deny, self._only = RuleSet(allow), RuleSet(deny), RuleSet(only)
        self.pins = {name: ipaddress.ip_address(address) for name, address in pins.items()}

    def approve(self, host: Host, port: int) -> None:
        self._allow.add(parse_rule(spell(host, port)))

    def check_name(self, name: str) -> None:
        """Raise `Refused` unless the sandbox may look this name up."""
        for rule in self._deny.about(name):
            if rule.port is None and not rule.is_for_requests:
                raise _denied(name, rule)
        if not any(self._allow.about(name)):
            raise Unlisted(Denial.fixed_by("network", name, "allow_hosts", name))
        if not any(self._only.about(name)):
            raise refusal(name, _LEFT_OUT)

    def check_target(self, host: Host, port: int) -> bool:
        """Raise `Refused` unless a connection is allowed. Returns whether to check each request."""
        denying = self._deny.on_any_port(host, port)
        for rule in denying:
            if not rule.is_for_requests:
                raise _denied(spell(host, port), rule)
        if not (allowing := self._allowing(host, port)):
            target = spell(host, port)
            value = str(host) if port in (80, 443) else target
            is_local = is_localhost(host) or (not isinstance(host, str) and reach(host) == "local")
            # The user is never asked about this machine, since a careless yes would expose it.
            kind = Refused if is_local else Unlisted
            raise kind(Denial.fixed_by("network", target, "allow_hosts", value))
        if not self._only.on_any_port(host, port):
            raise refusal(spell(host, port), _LEFT_OUT)
        return bool(denying) or all(rule.is_for_requests for rule in allowing)

    def check_request(self, host: Host, port: int, method: str, path: str) -> None:
        target = f"{method} {spell(host, port)}{path[:200]}"
        plain = _plain_path(path)
        for rule in self._deny.on_any_port(host, port):
            if plain is None or _covers(rule, method, plain):
                raise _denied(target, rule)
        if not any(permits(rule, method, path) for rule in self._allowing(host, port)):
            if plain is None:
                raise refusal(target, "no rule passes a path with . or .. in it; send a plain one")
            # The program chose the path, so quote it: a `*` would widen the suggested rule.
            rule_text = f"{quote(method)} {spell(host, port)}{quote(path[:200], safe='/%')}"
            raise Refused(Denial.fixed_by("network", target, "allow_hosts", rule_text))

    def is_named(self, host: Host, port: int) -> bool:
        """Whether a rule allows the host by its exact name, and not only by a wildcard."""
        return any(not str(rule.host).startswith("*") for rule in self._allowing(host, port))

    def check_address(self, name: str, port: int, address: Address) -> None:
        """Raise `Refused` unless an allowed name may resolve to this address."""
        target, where = spell(name, port), reach(address)
        for rule in self._deny.on_any_port(address, port):
            if not rule.is_for_requests and rule.host != "*":
                raise _denied(target, rule)
        if where == "public" or name == "localhost" or self.pins.get(name) == address:
            return
        if where == "local":
            raise Refused(Denial.fixed_by("network", target, "pin_hosts", f"{name}={address}"))
        if not (self.is_named(name, port) or self._allowing(address, port)):
            raise Refused(Denial.fixed_by("network", target, "allow_hosts", target))

    def _allowing(self, host: Host, port: int) -> list[Rule]:
        return [r for r in self._allow.about(host) if port in r.ports and _may_reach(r, host)]


def _may_reach(rule: Rule, host: Host) -> bool:
    """A rule opens a non-public address only if its whole range is of that same kind."""
    if isinstance(host, str):
        return rule.host != "*" or host != "localhost"
    if reach(host) == "public" or rule.host == "localhost":
        return True
    if isinstance(rule.host, str):
        return False
    if unwrap(host) in _METADATA:
        return rule.host.num_addresses == 1
    return reach(rule.host[0]) == reach(rule.host[-1]) == reach(host) and rule.host.prefixlen >= 7


def permits(rule: Rule, method: str, path: str) -> bool:
    """Whether `rule` allows the request, however the server interprets its path."""
    if not rule.is_for_requests:
        return True
    plain, pattern = _plain_path(path), unquote(rule.path)
    same_method = rule.method in ("", method) or (rule.method, method) == ("GET", "HEAD")
    if plain is None or not same_method:
        return False
    return _glob(pattern, unquote(path)) and _glob(
        pattern.rstrip("/"), plain.rstrip("/") + "/" * pattern.endswith("/*")
    )


def _covers(rule: Rule, method: str, plain: str) -> bool:
    """Whether a server could take the request for one that `rule` denies."""
    method = "GET" if method.upper() == "HEAD" and rule.method == "GET" else method.upper()
    pattern, path = unquote(rule.path).lower().rstrip("/"), plain.lower().rstrip("/")
    return rule.method in ("", method) and (_glob(pattern, path) or _glob(pattern, f"{path}/"))


def _plain_path(path: str) -> str | None:
    """The path as lenient servers read it, or None if it climbs or is encoded without end."""
    for _ in range(3):
        path = unquote(path)
    path = path.replace("\\", "/")
    if not path.startswith("/") or _CLIMBS.search(path) or path != unquote(path):
        return None
    return re.sub("/+", "/", re.sub(";[^/]*", "", path))


def _glob(pattern: str, text: str) -> bool:
    """Only `*` is special. The leftmost match of each piece is enough, so it takes linear time."""
    first, *pieces = pattern.split("*")
    if not pieces:
        return text == first
    position = len(first)
    for piece in pieces[:-1]:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return (
        text.startswith(first)
        and text.endswith(pieces[-1])
        and len(text) - len(pieces[-1]) >= position
    )


def _denied(target: str, rule: Rule) -> Refused:
    return refusal(target, f'remove "{rule}" from deny_hosts')
