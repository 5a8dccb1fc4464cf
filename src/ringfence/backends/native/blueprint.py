"""Turns a policy into all that the launcher needs."""

from __future__ import annotations

import marshal
from typing import Any

from ringfence.backends import fork_server, host, scratch
from ringfence.backends.blueprint import Blueprint, PlanCache, shape
from ringfence.backends.box import Box
from ringfence.backends.isolated import IsolatedBlueprint, Isolation
from ringfence.backends.native.box import NativeBox, Source
from ringfence.guest import wire
from ringfence.linux import cgroup_host, seccomp
from ringfence.plan import layout, network_config
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy, format_size

MAX_TMPFS = 1 << 30
_TMPFS_XATTRS = (6, 6)  # An overlay needs them in its upper layer.


class NativeBlueprint(IsolatedBlueprint):
    backend = "native"

    def __init__(
        self, policy: Policy, isolation: Isolation, disk: str | None, parent: fork_server.ForkServer
    ) -> None:
        super().__init__(policy, isolation, disk)
        self._labels = []
        if policy.apparmor or policy.selinux:
            from ringfence.backends import labels  # It is slow to import, and seldom needed.

            self._labels = labels.plan(policy, isolation.user.is_root)
        self.enforced |= {field: field for field, _ in self._labels}
        self._source = Source(parent, self._plan(), self.groups, self.limits, disk, self._written)

    def start(self, expected: str) -> Box:
        return NativeBox(self._source, expected)

    def start_beside(self, other: Box) -> Box:
        assert isinstance(other, NativeBox)
        return NativeBox(self._source, "", other)

    def retain(self) -> None:
        self._source.retain()

    def retire(self) -> None:
        self._source.retire()

    def is_current(self) -> bool:
        return super().is_current() and self._source.fork_server.alive

    def describe(self) -> dict[str, list[str]]:
        network = ", network" * (self.isolation.network_config.mode != "host")
        return {
            "namespaces": [f"user, mount, pid, IPC, UTS, cgroup{network}"],
            "scratch space": [self._disk or f"tmpfs of {format_size(self.policy.disk or 0)}"],
            **self._description(),
        }

    def _plan(self) -> dict[str, Any]:
        isolation, size = self.isolation, self.policy.disk or 0
        template = [tuple(step) for step in isolation.layout.mounts]
        return self._guest_plan() | {
            "template": marshal.dumps(template, wire.MARSHAL_VERSION),
            "mounts": [tuple(step) for step in isolation.layout.mounts if step.fresh],
            "tmpfs": "" if self._disk else f"mode=755,size={size},nr_inodes={size // 2048 + 256}",
            "user": isolation.user.inside,
            "lends": isolation.lends,
            "own folders": layout.own_folders(isolation.layout.mounts),
            "layer": isolation.layout.layer,
            "git layer": isolation.layout.git_layer,
            "labels": self._labels,
        }


def _fits_in_memory(policy: Policy) -> bool:
    """A tmpfs is quick and has a hard size, but its pages are memory until the monitor looks."""
    if policy.disk is None or policy.disk_rate is not None:
        return False
    has_overlay = policy.image or (policy.workspace and policy.workspace_mode == "overlay")
    if has_overlay and host.kernel() < _TMPFS_XATTRS:
        return False
    return policy.disk <= min(MAX_TMPFS, (policy.memory or 2 * MAX_TMPFS) // 2)


def draw(policy: Policy, needs: Needs, plan_cache: PlanCache) -> Blueprint:
    user = host.identity(policy.non_root)
    access = resolve_access(policy)
    if access.grants:
        isolation, disk, source = _plan_supervised(policy, needs, user, access)
    else:
        isolation, disk, source = plan_isolation(policy, needs, user, access)
    return plan_cache.obtain(
        policy, needs, isolation, lambda: NativeBlueprint(policy, isolation, disk, source)
    )


def _plan_supervised(
    policy: Policy, needs: Needs, user: host.Identity, access: Access
) -> tuple[Isolation, str | None, fork_server.ForkServer]:
    from ringfence.plan.supervised import Supervision

    supervision = Supervision(policy, access)
    isolation, disk, source = plan_isolation(policy, needs, user, supervision.mounted())
    return supervision.added_to(isolation), disk, source


def plan_isolation(
    policy: Policy, needs: Needs, user: host.Identity, access: Access
) -> tuple[Isolation, str | None, fork_server.ForkServer]:
    """With the host's folder for scratch space, if that isn't to be a tmpfs, and who forks it."""
    disk = None if _fits_in_memory(policy) else scratch.parent()
    programs = seccomp.programs(policy.seccomp, noexec=policy.noexec, explain=policy.explain)
    network = network_config.plan(policy, needs)
    cgroup_host.find()  # On v2 this may move us, which is simplest before we have children.
    source = fork_server.obtain(policy)
    inside = None
    if policy.image:
        from ringfence.plan.image_root import ImageRoot

        inside = ImageRoot(policy, source)
    isolation = Isolation(
        shape(policy),
        layout.plan(
            policy, access, user, source, disk, network, needs.tools, inside, var_temp=True
        ),
        user,
        programs,
        source,
        network,
        needs.lends,
    )
    return isolation, disk, source
