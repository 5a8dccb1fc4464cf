"""Turns a policy into Deno's permissions. Nothing here looks at the host.

Where Deno can't express a rule, it allows more, and the back end's isolation enforces the rule.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ringfence.paths import within
from ringfence.policy import Policy
from ringfence.policy.hosts import Rule, is_localhost, parse_rule

Scope: TypeAlias = bool | list[str]  # everything, nothing, or these
Permissions: TypeAlias = dict[str, dict[str, Scope]]  # a permission set, as in deno.json

# For servers that the code itself starts. The back end keeps the host's loopback out of reach.
LOOPBACK = ("localhost", "127.0.0.1", "0.0.0.0", "[::1]", "[::]")


class Paths(NamedTuple):
    """What the policy's paths come to, as the sandbox names them."""

    read: Sequence[str] = ()
    write: Sequence[str] = ()
    hidden: Sequence[str] = ()
    protected: Sequence[str] = ()


def derive(policy: Policy, paths: Paths, *, asks: bool = False) -> Permissions:
    """`asks` says that somebody may approve hosts that the policy doesn't list."""
    allowed = [parse_rule(text) for text in policy.allow_hosts]
    denied = list(_denied([parse_rule(text) for text in policy.deny_hosts]))
    hosts = True if policy.host_network or asks else _allowed(allowed)
    readable = [*paths.read, *paths.write]
    writable = [] if policy.read_only else paths.write
    # A denial would also cover what is writable beneath it.
    only_read = [top for top in readable if not any(within(path, top) for path in writable)]
    return {
        "read": _scopes([*readable, "/dev/null"], paths.hidden),
        "write": _scopes([*writable, "/dev/null"], [*paths.hidden, *paths.protected, *only_read]),
        "net": _scopes(hosts is True or [*LOOPBACK, *(hosts or ())], denied),
        # With nothing allowed, Deno would fall back on its own list of sites.
        "import": _scopes(hosts, denied) if hosts else {"deny": True},
        # Deno's permissions don't hold for a program that it starts, so each has to be named.
        "run": _scopes(_programs(policy.allow_commands or ()), ()),
        # Both are the sandbox's own: it has no variables but those that the policy gives it.
        "env": {"allow": True},
        "sys": {"allow": True},
        "ffi": {"deny": True},
    }


def describe(permissions: Permissions) -> list[str]:
    lines = []
    for name, scopes in permissions.items():
        for verdict, scope in (scopes or {"deny": True}).items():
            entries = ["(all)"] if isinstance(scope, bool) else scope
            lines += [f"{verdict} {name} {entry}" for entry in entries]
    return lines


def _scopes(allow: Scope, deny: Iterable[str]) -> dict[str, Scope]:
    """To Deno an empty list can mean everything, so none is ever written."""
    scopes: dict[str, Scope] = {
        "allow": allow if isinstance(allow, bool) else list(dict.fromkeys(allow)),
        "deny": list(dict.fromkeys(deny)),
    }
    return {verdict: scope for verdict, scope in scopes.items() if scope}


def _programs(names: Sequence[str]) -> list[str]:
    """Deno takes a name for its first match on PATH alone, and Node's `exec` asks for /bin/sh."""
    return [*names, *(f"/bin/{name}" for name in names if "/" not in name)]


def _allowed(rules: list[Rule]) -> Scope:
    entries = []
    for rule in rules:
        host = rule.host
        if isinstance(host, str) or host.num_addresses == 1:
            if host == "*":
                return True
            entries += [f"{_spell(rule)}:{port}" for port in rule.ports]
        elif host.version == 4:
            entries.append(str(host))  # Deno's ranges have no ports,
        else:
            return True  # and none is of IPv6.
    return entries


def _denied(rules: list[Rule]) -> Iterator[str]:
    """The deny rules that mean to Deno exactly what they mean to the proxy."""
    whole = {(rule.host, rule.port) for rule in rules if not rule.is_for_requests}
    for rule in rules:
        host = rule.host
        if rule.is_for_requests or host == "*" or is_localhost(host):
            continue
        if not isinstance(host, str):
            # Deno also holds these against the stand-in addresses that names have inside.
            if host.num_addresses > 1:
                continue
        elif host.startswith("*.") and not whole & {(host[2:], None), (host[2:], rule.port)}:
            continue  # Deno's wildcard takes in the bare name.
        yield f"{_spell(rule)}:{rule.port}" if rule.port else _spell(rule)


def _spell(rule: Rule) -> str:
    if isinstance(rule.host, str):
        return rule.host
    address = rule.host.network_address
    return f"[{address}]" if address.version == 6 else str(address)
