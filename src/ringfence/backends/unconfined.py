"""What `basic` and `none` share: they waive the defaults that they can't enforce, and no more."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from ringfence.backends import direct
from ringfence.backends.direct import DirectBlueprint, Isolation
from ringfence.errors import Unavailable
from ringfence.plan import network_config
from ringfence.plan.network_config import Needs, NetworkConfig
from ringfence.policy import Policy

# Each of these restricts when it is true, or not empty.
_NEED_A_WALL = (
    "hide read_only noexec allow_hosts deny_hosts pin_hosts secrets bandwidth drop_capabilities "
    "seccomp explain"
).split()


class _Unwalled(DirectBlueprint):
    lacks: tuple[str, ...]
    """The fields that it can't enforce, besides those that need a wall."""

    def __init__(self, isolation: Isolation) -> None:
        super().__init__(
            isolation._replace(network=NetworkConfig("host", certificates=network_config.bundle()))
        )
        able = direct.LIMITS | {"no_new_privileges": "prctl"}
        self.enforced = {
            name: mechanism
            for name, mechanism in able.items()
            if getattr(isolation.policy, name) and name not in self.lacks
        }

    def describe(self) -> dict[str, list[str]]:
        return {"not confined": ["files", "network", "other processes"], **super().describe()}


class BasicBlueprint(_Unwalled):
    backend = "basic"
    lacks = () if sys.platform == "linux" else ("no_new_privileges", "stack")


class NoneBlueprint(_Unwalled):
    backend = "none"
    lacks = (*direct.LIMITS, "no_new_privileges")


def draw(kind: type[_Unwalled], policy: Policy, needs: Needs) -> DirectBlueprint:
    for name in _beyond(kind, policy):
        if name in policy.named:
            other = "basic or auto" if name in direct.LIMITS else "auto"
            raise Unavailable(
                f"{name}: the {kind.backend} back end can't enforce it; leave it out, or set "
                f"backend to {other}"
            )
    return direct.draw(kind, policy, needs._replace(asks=False))


def _beyond(kind: type[_Unwalled], policy: Policy) -> Iterator[str]:
    """The fields in which `policy` asks for more than `kind` does."""
    yield from (name for name in (*_NEED_A_WALL, *kind.lacks) if getattr(policy, name))
    if policy.workspace and policy.workspace_mode == "read":
        yield "workspace_mode"
    if policy.non_root and os.geteuid() == 0:
        yield "non_root"
    if not policy.host_network:
        yield "host_network"
