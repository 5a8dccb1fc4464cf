"""Plans a `native` sandbox, in the caller. Each of its boxes is a child of the fork server."""

from __future__ import annotations

from ringfence.backends import fork_server, host, isolated
from ringfence.backends.blueprint import Blueprint, PlanCache
from ringfence.backends.box import Box
from ringfence.backends.isolated import ForkedPlan, IsolatedBlueprint
from ringfence.linux import cgroup_host
from ringfence.plan import layout
from ringfence.plan.access import resolve_access
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy


def prepare(policy: Policy, needs: Needs, plan_cache: PlanCache) -> Blueprint:
    user, access = host.identity(policy.non_root), resolve_access(policy)
    if access.grants:
        from ringfence.plan.mount_supervisor import MountSupervisor

        supervision = MountSupervisor(policy, access)
        plan = isolated.plan_forked(policy, needs, user, supervision.mounted())
        plan = plan._replace(isolation=plan.isolation.supervised(supervision))
    else:
        plan = isolated.plan_forked(policy, needs, user, access)
    return plan_cache.obtain(policy, needs, plan.isolation, lambda: NativeBlueprint(policy, plan))


class NativeBlueprint(IsolatedBlueprint):
    backend = "native"

    def __init__(self, policy: Policy, plan: ForkedPlan) -> None:
        super().__init__(policy, plan.isolation, plan.disk, cgroup_host.find())
        wanted_labels = []
        if policy.apparmor or policy.selinux:
            from ringfence.backends import labels  # It is slow to import, and seldom needed.

            wanted_labels = labels.plan(policy, plan.isolation.user.is_root)
        self.enforced |= {field: field for field, _ in wanted_labels}
        planned = plan.isolation.layout
        self._source = fork_server.Source(
            plan.server,
            isolated.forked_spec(self, wanted_labels),
            self.groups,
            self.limits,
            plan.disk,
            self.written_folders,
            own_folders=layout.own_folders(planned.mounts),
            layer=planned.layer,
            git_layer=planned.git_layer,
        )

    def start(self, expected: str) -> Box:
        return fork_server.start(self._source, expected, None)

    def start_beside(self, other: Box) -> Box:
        return fork_server.start(self._source, "", other)

    def retain(self) -> None:
        self._source.retain()

    def retire(self) -> None:
        self._source.retire()

    def is_current(self) -> bool:
        return super().is_current() and self._source.fork_server.alive

    def describe(self) -> dict[str, list[str]]:
        return isolated.describe_forked(self) | super().describe()
