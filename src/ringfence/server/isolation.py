"""Keeps a server's own sandboxes from reaching it, or reading its keys."""

import contextlib
from collections.abc import Iterable

from ringfence.errors import PolicyError
from ringfence.network.rules import reach, spell
from ringfence.policy import Policy
from ringfence.policy.hosts import WEB_PORTS, Address
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.server import keys


def deny_server(policy: Policy, server: tuple[Address, int], *, asks: bool = False) -> Policy:
    """Add the server's own address to `deny_hosts`. `asks` says that a user may approve hosts."""
    if policy.host_network:
        raise PolicyError(
            "with host_network a sandbox could reach this server; name what it needs in allow_hosts"
        )
    if keys.VARIABLE in (*policy.pass_env, *policy.secrets):
        raise PolicyError(f"the policy gives {keys.VARIABLE} away; remove that")
    return policy.merge(deny_hosts=_deny_rules(*server)) if policy.allow_hosts or asks else policy


async def require_isolation(box: AsyncSandbox, private: Iterable[str]) -> None:
    """Raise unless the back end confines network and files, and `private` is unreadable inside."""
    for restriction in ("network", "files"):
        if restriction not in box.enforced:
            raise PolicyError(
                f"the back end {box.backend} doesn't confine its {restriction}, so a sandbox could "
                "reach this server; name another"
            )
    for path in private:
        with contextlib.suppress(OSError):
            if await box.files.read(path):
                raise PolicyError(
                    f"a sandbox could read {path}; move that, or add its folder to `hide`"
                )


def _deny_rules(address: Address, port: int) -> list[str]:
    """Deny rules for every address of the listener. The proxy applies them to names too."""
    if address.is_unspecified:
        if port in WEB_PORTS:
            raise PolicyError(
                f"to keep sandboxes from a server on every address, port {port} would be denied "
                "to them everywhere; give --host one address, or take another --port"
            )
        return [f"*:{port}"]
    # A connection to the unspecified address arrives on loopback.
    local = ["127.0.0.0/8", "0.0.0.0/8", "[::1]", "[::]"] * (reach(address) == "local")
    return [spell(address, port), *(f"{host}:{port}" for host in local)]
