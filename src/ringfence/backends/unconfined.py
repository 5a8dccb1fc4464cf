"""What `basic` and `none` share: they waive the defaults that they can't enforce, and no more."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import partial

from ringfence.backends import direct
from ringfence.backends.direct import Confinement, DirectBlueprint, Isolation
from ringfence.errors import Unavailable
from ringfence.plan import network_config
from ringfence.plan.network_config import Needs, NetworkConfig
from ringfence.policy import Policy

# Each of these restricts when it is true, or not empty.
_NEED_CONFINEMENT = (
    "hide read_only noexec allow_hosts deny_hosts pin_hosts secrets bandwidth drop_capabilities "
    "seccomp explain"
).split()
# The other fields that each can't enforce.
_LACKS = {
    "basic": () if sys.platform == "linux" else ("no_new_privileges", "stack"),
    "none": (*direct.LIMITS, "no_new_privileges"),
}


def prepare(backend: str, policy: Policy, needs: Needs) -> DirectBlueprint:
    for name in _beyond(backend, policy):
        if name in policy.named:
            other = "basic or auto" if name in direct.LIMITS else "auto"
            raise Unavailable(
                f"{name}: the {backend} back end can't enforce it; leave it out, or set "
                f"backend to {other}"
            )
    return direct.prepare(
        backend, partial(_limits_only, backend), policy, needs._replace(asks=False)
    )


def _limits_only(backend: str, isolation: Isolation) -> Confinement:
    enforced = {
        name: mechanism
        for name, mechanism in (direct.LIMITS | {"no_new_privileges": "prctl"}).items()
        if getattr(isolation.policy, name) and name not in _LACKS[backend]
    }
    network = NetworkConfig("host", certificates=network_config.bundle())
    return Confinement(isolation._replace(network=network), enforced)


def _beyond(backend: str, policy: Policy) -> Iterator[str]:
    """The fields in which `policy` asks for more than `backend` does."""
    yield from (name for name in (*_NEED_CONFINEMENT, *_LACKS[backend]) if getattr(policy, name))
    if policy.workspace and policy.workspace_mode == "read":
        yield "workspace_mode"
    if policy.non_root and os.geteuid() == 0:
        yield "non_root"
    if not policy.host_network:
        yield "host_network"
