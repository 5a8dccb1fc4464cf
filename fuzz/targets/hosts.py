"""Host rules: a rule is refused or has one spelling, deny wins, and "*" opens nothing private.

These are decisions: nothing is looked up or sent.
"""

import contextlib
import ipaddress
import socket

from ringfence.errors import PolicyError
from ringfence.network import rules
from ringfence.policy.hosts import parse_host, parse_rule


def seeds() -> list[bytes]:
    hosts = "example.com *.example.com:8443 bücher.example https://me@example.com/a?b#c"
    addresses = "10.0.0.0/8 [::1]:80 0x7f.1 0177.0.0.1 ::ffff:10.0.0.0/104"
    return [*f"{hosts} {addresses}".encode().split(), b"GET example.com/v1/*"]


def check(data: bytes) -> None:
    text = data.decode(errors="surrogateescape")
    if (host := parse_host(text)) is not None:
        _check_host(text, host)
    try:
        rule = parse_rule(text)
    except PolicyError:
        return
    assert parse_rule(str(rule)) == rule
    host = rule.host.replace("*", "a") if isinstance(rule.host, str) else rule.host[0]
    if not rule.is_for_requests:
        assert not _opens(rules.Rules([text, "*"], [text], {}), host, rule.ports[0])


def _check_host(text: str, host: rules.Host) -> None:
    assert parse_host(str(host)) == host
    as_libc_reads = None
    with contextlib.suppress(OSError, ValueError):
        as_libc_reads = ipaddress.IPv4Address(socket.inet_aton(text.strip("[]").removesuffix(".")))
    if text.isascii() and ":" not in text:
        assert as_libc_reads == (None if isinstance(host, str) else host)
    if not isinstance(host, str) and _opens(rules.Rules(["*"], [], {}), host, 443):
        assert rules.unwrap(host).is_global


def _opens(policy: rules.Rules, host: rules.Host, port: int) -> bool:
    try:
        policy.check_target(host, port)
    except rules.Refused:
        return False
    return True
