"""Templates: the operator's named policies, which a request may narrow but never widen."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ringfence.errors import PolicyError, Unavailable
from ringfence.network.rules import Refused, Rules
from ringfence.policy import Policy, working_at_home
from ringfence.policy.hosts import Address, parse_rule
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.server.e2b.instance import HOME
from ringfence.server.e2b.schemas import Network
from ringfence.server.http import HttpError, refuse_fields
from ringfence.server.isolation import deny_server, require_isolation

BUILT_IN = ("base", "code-interpreter-v1")  # What the two SDKs ask for by default.

# E2B's users bring their own timeouts, and expect room for real work.
_DEFAULT_LIMITS = {"memory": "1GiB", "disk": "512MiB", "processes": 256}
_UNLIMITED = ("timeout", "cpu_time", "output")
_ALL_TRAFFIC = ("0.0.0.0/0", "::/0", "*")
_IN_TEMPLATE = "the operator can set `secrets` and `allow_hosts` in a template"
_NO_PORTS = "a sandbox's ports have no URL here, so call them from a command inside"
_UNSUPPORTED = dict.fromkeys(("rules", "egress_proxy", "dns_servers"), _IN_TEMPLATE)
_UNSUPPORTED |= dict.fromkeys(("mask_request_host", "https_ports"), _NO_PORTS)
_UNSUPPORTED |= dict.fromkeys(("allow_public_traffic", "expose_localhost_ports"), _NO_PORTS)


class Narrowing(NamedTuple):
    only: tuple[str, ...]
    deny: tuple[str, ...]


class Template:
    def __init__(self, name: str, policy: Policy, server: tuple[Address, int]) -> None:
        """`server` is where this server listens, which the template is made to deny."""
        self.name = name
        self.lifetime = policy.lifetime  # Enforced by the server, so that it can pause first.
        usual = _DEFAULT_LIMITS | dict.fromkeys(_UNLIMITED)
        unnamed = {field: value for field, value in usual.items() if field not in policy.named}
        with _naming_template(name):
            policy = deny_server(policy.replace(**unnamed, lifetime=None), server)
        self.policy = working_at_home(policy, HOME)
        self._rules = Rules(policy.allow_hosts, policy.deny_hosts, {})
        self._ports = {port for text in policy.allow_hosts for port in parse_rule(text).ports}
        self.cpu_count = max(1, int(policy.cpus or os.cpu_count() or 1))

    def sized(self, memory_mb: int | None, cpu_count: int | None) -> Policy:
        policy = self.policy
        if memory_mb:
            if policy.memory and memory_mb << 20 > policy.memory:
                raise self._too_much(f"has {policy.memory >> 20} MiB of memory")
            policy = policy.replace(memory=memory_mb << 20)
        if cpu_count:
            if cpu_count > (most := policy.cpus or self.cpu_count):
                raise self._too_much(f"has {most:g} CPUs")
            policy = policy.replace(cpus=cpu_count)
        return policy

    def narrowing(self, network: Network) -> Narrowing:
        """What a request's rules take away from the template's."""
        refuse_fields(network, _UNSUPPORTED)
        allow, deny = network.allow_out, network.deny_out or []
        denied = tuple(_host_rule("deny_out", text) for text in deny if text not in _ALL_TRAFFIC)
        if allow is None:
            is_closed = network.allow_internet_access is False or len(denied) < len(deny)
            return Narrowing(() if is_closed else ("*",), denied)
        return Narrowing(tuple(map(self._within, allow)), denied)

    def _within(self, text: str) -> str:
        if text in _ALL_TRAFFIC:
            return "*"
        rule = parse_rule(_host_rule("allow_out", text))
        ends = [rule.host] if isinstance(rule.host, str) else [rule.host[0], rule.host[-1]]
        for port in [rule.port] if rule.port else self._ports:
            with contextlib.suppress(Refused):
                for host in ends:
                    self._rules.check_target(host, port)
                return str(rule)
        raise self._too_much(f"doesn't allow all of {text!r}")

    def _too_much(self, what: str) -> HttpError:
        return HttpError(
            403,
            f"the template {self.name} {what}, and a request can only narrow it; "
            "ask for less, or ask the operator for another template",
        )


async def check_templates(templates: Mapping[str, Template], private: Iterable[str]) -> list[str]:
    """Try each template, and raise if its sandbox could reach the server. Returns warnings."""
    remarks = []
    first_names = {each.policy: each.name for each in reversed([*templates.values()])}
    for policy, name in first_names.items():
        with _naming_template(name):
            async with AsyncSandbox(policy) as box:
                await require_isolation(box, private)
                if box.cwd != HOME:
                    remarks.append(f"template {name}: its sandboxes don't start in {HOME}")
    return remarks


@contextlib.contextmanager
def _naming_template(name: str) -> Iterator[None]:
    try:
        yield
    except (PolicyError, Unavailable) as error:
        raise type(error)(f"template {name}: {error}") from None


def _host_rule(field: str, text: str) -> str:
    try:
        rule = parse_rule(text)
    except PolicyError as error:
        raise HttpError(400, f"{field}: {error}") from None
    if rule.is_for_requests:
        raise HttpError(400, f"{field}: give {text!r} as a name, an address or a range")
    return str(rule)
