"""Turns a policy into all that the launcher needs."""

from __future__ import annotations

import marshal
from typing import Any

from ringfence.backends import scratch, spawner, wiring
from ringfence.backends.access import Access, resolve_access
from ringfence.backends.base import Blueprint, Box
from ringfence.backends.drawings import Drawings, shape
from ringfence.backends.native import host, layout
from ringfence.backends.native.box import NativeBox, Source
from ringfence.backends.native.walls import Wall, WallBlueprint
from ringfence.backends.wiring import Needs
from ringfence.guest import wire
from ringfence.linux import cgroup, seccomp
from ringfence.policy import Policy, format_size

MAX_TMPFS = 1 << 30
_TMPFS_XATTRS = (6, 6)  # An overlay needs them in its upper layer.


class NativeBlueprint(WallBlueprint):
    backend = "native"

    def __init__(
        self, policy: Policy, wall: Wall, disk: str | None, parent: spawner.Spawner
    ) -> None:
        super().__init__(policy, wall, disk)
        self._labels = []
        if policy.apparmor or policy.selinux:
            from ringfence.backends import labels  # It is slow to import, and seldom needed.

            self._labels = labels.plan(policy, wall.user.is_root)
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
        return super().is_current() and self._source.spawner.alive

    def describe(self) -> dict[str, list[str]]:
        network = ", network" * (self.wall.wiring.mode != "host")
        return {
            "namespaces": [f"user, mount, pid, IPC, UTS, cgroup{network}"],
            "scratch space": [self._disk or f"tmpfs of {format_size(self.policy.disk or 0)}"],
            **self._description(),
        }

    def _plan(self) -> dict[str, Any]:
        wall, size = self.wall, self.policy.disk or 0
        template = [tuple(step) for step in wall.layout.mounts]
        return self._guest_plan() | {
            "template": marshal.dumps(template, wire.MARSHAL_VERSION),
            "mounts": [tuple(step) for step in wall.layout.mounts if step.fresh],
            "tmpfs": "" if self._disk else f"mode=755,size={size},nr_inodes={size // 2048 + 256}",
            "user": wall.user.inside,
            "lends": wall.lends,
            "own folders": layout.own_folders(wall.layout.mounts),
            "layer": wall.layout.layer,
            "git layer": wall.layout.git_layer,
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


def draw(policy: Policy, needs: Needs, drawings: Drawings) -> Blueprint:
    user = host.identity(policy.non_root)
    access = resolve_access(policy)
    if access.grants:
        wall, disk, source = _plan_supervised(policy, needs, user, access)
    else:
        wall, disk, source = plan_wall(policy, needs, user, access)
    return drawings.obtain(policy, needs, wall, lambda: NativeBlueprint(policy, wall, disk, source))


def _plan_supervised(
    policy: Policy, needs: Needs, user: host.Identity, access: Access
) -> tuple[Wall, str | None, spawner.Spawner]:
    from ringfence.backends.native.supervised import Supervision

    supervision = Supervision(policy, access)
    wall, disk, source = plan_wall(policy, needs, user, supervision.mounted())
    return supervision.added_to(wall), disk, source


def plan_wall(
    policy: Policy, needs: Needs, user: host.Identity, access: Access
) -> tuple[Wall, str | None, spawner.Spawner]:
    """With the host's folder for scratch space, if that isn't to be a tmpfs, and who forks it."""
    disk = None if _fits_in_memory(policy) else scratch.parent()
    programs = seccomp.programs(policy.seccomp, noexec=policy.noexec, explain=policy.explain)
    network = wiring.plan(policy, needs)
    cgroup.find()  # On v2 this may move us, which is simplest before we have children.
    source = spawner.obtain(policy)
    inside = None
    if policy.image:
        from ringfence.backends.native.interior import Interior

        inside = Interior(policy, source)
    wall = Wall(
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
    return wall, disk, source
