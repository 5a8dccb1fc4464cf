"""What a box needs for its network: where to listen for the proxy, and whom to trust."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ringfence.errors import PolicyError
from ringfence.plan import trust
from ringfence.policy import Policy

# For HTTP CONNECT and SOCKS5. It is above the ports that the kernel hands out.
EXPLICIT_PORT = 61080
EXPLICIT_ADDRESS = f"127.0.0.1:{EXPLICIT_PORT}"


class Needs(NamedTuple):
    """What shapes a wall but is no part of a policy."""

    asks: bool = False  # somebody may approve hosts that the policy doesn't list
    authority: str = ""  # the certificate of the proxy's own CA
    tools: bool = False  # there is a grant
    lends: bool = False  # a second box may be started on its files


class NetworkConfig(NamedTuple):
    mode: str = "none"  # or proxy, or host
    ports: tuple[int, ...] = ()
    local_ports: tuple[int, ...] = ()
    certificates: str = ""
    authority: str = ""


NO_NEEDS = Needs()
_NONE = NetworkConfig()


def plan(policy: Policy, needs: Needs) -> NetworkConfig:
    if policy.host_network:
        return NetworkConfig("host", certificates=trust.bundle())
    if not (policy.allow_hosts or needs.asks):
        return _NONE
    return NetworkConfig(
        "proxy", *_ports(policy.allow_hosts, needs.asks), trust.bundle(), needs.authority
    )


@functools.lru_cache(maxsize=64)
def _ports(allowed: tuple[str, ...], asks: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from ringfence.policy import hosts

    ports, local = set(hosts.WEB_PORTS * asks), {EXPLICIT_PORT}
    for rule in map(hosts.parse_rule, allowed):
        (local if hosts.is_localhost(rule.host) else ports).update(rule.ports)
    if len(ports) + 2 * len(local) > hosts.MAX_PORTS:
        raise PolicyError(
            f"allow_hosts: it needs over {hosts.MAX_PORTS} listeners; name fewer ports"
        )
    return tuple(sorted(ports)), tuple(sorted(local - ports))


def carried(network: NetworkConfig, tools: bool) -> frozenset[str]:
    """`Box.carried`, for a box that can pass no descriptor."""
    return frozenset(["resolver", *["proxy"] * (network.mode == "proxy"), *["tools"] * tools])


def proxy_variables() -> dict[str, str]:
    """For a box in which only the programs that are told of the proxy can reach it."""
    told = dict.fromkeys(("http_proxy", "https_proxy"), f"http://{EXPLICIT_ADDRESS}")
    told["no_proxy"] = "localhost,127.0.0.1,::1"
    return told | {name.upper(): text for name, text in told.items()} | {"NODE_USE_ENV_PROXY": "1"}
