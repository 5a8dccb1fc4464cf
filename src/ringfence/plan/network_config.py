"""Plans a sandbox's network: the ports that lead to the proxy, and the certificates to trust.

Those are the caller's own certificates, which the proxy trusts too.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import Literal, NamedTuple

from ringfence.errors import PolicyError
from ringfence.policy import Policy

VARIABLES = (
    "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS PIP_CERT"
).split()
_SYSTEM = (
    "/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem "
    "/etc/ssl/cert.pem"
).split()
_LARGEST = 4 << 20
# Only certificates are taken, since such a file may hold a key as well.
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----"

# For HTTP CONNECT and SOCKS5. It is above the ports that the kernel hands out.
EXPLICIT_PORT = 61080
EXPLICIT_ADDRESS = f"127.0.0.1:{EXPLICIT_PORT}"


class Needs(NamedTuple):
    """What a sandbox's isolation depends on, besides its policy."""

    asks: bool = False  # somebody may approve hosts that the policy doesn't list
    authority: str = ""  # the certificate of the proxy's own CA
    tools: bool = False  # tools are granted
    lends: bool = False  # a second box may be started on its files


class NetworkConfig(NamedTuple):
    mode: Literal["none", "proxy", "host"] = "none"
    ports: tuple[int, ...] = ()
    local_ports: tuple[int, ...] = ()
    certificates: str = ""
    authority: str = ""


NO_NEEDS = Needs()
_NONE = NetworkConfig()


def plan(policy: Policy, needs: Needs) -> NetworkConfig:
    if policy.host_network:
        return NetworkConfig("host", certificates=bundle())
    if not (policy.allow_hosts or needs.asks):
        return _NONE
    return NetworkConfig(
        "proxy", *_ports(policy.allow_hosts, needs.asks), bundle(), needs.authority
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


def bundle() -> str:
    """The system's certificates, and those that the caller's variables name, as PEM."""
    files = []
    named = {os.environ.get(name) for name in (*VARIABLES, "SSL_CERT_DIR")} - {
        None,
        "/etc/ssl/certs",
    }
    for path in sorted({_system_file(), *named}, key=str):
        with contextlib.suppress(OSError):
            found = os.stat(path or "")
            files.append((path, found.st_ino, found.st_ctime_ns))
    return _read(tuple(files))


def variables(path: str) -> dict[str, str]:
    """The variables that lead a sandbox's programs to the bundle at `path`."""
    return dict.fromkeys((*VARIABLES, "AWS_CA_BUNDLE", "DENO_CERT"), path)


@functools.cache
def _system_file() -> str:
    return next(filter(os.path.exists, _SYSTEM), "")


@functools.lru_cache(maxsize=8)
def _read(files: tuple[tuple[str, int, int], ...]) -> str:
    found: dict[str, None] = {}
    for top, *_ in files:
        paths = [top]
        with contextlib.suppress(OSError):  # It is a file, or is closed to us.
            paths = [f"{top}/{name}" for name in os.listdir(top)]
        for path in filter(os.path.isfile, paths):
            with contextlib.suppress(OSError), open(path, encoding="latin-1") as file:
                found.update(dict.fromkeys(re.findall(_CERTIFICATE, file.read(_LARGEST))))
    return "".join(f"{certificate}\n" for certificate in found)
