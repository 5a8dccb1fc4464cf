"""The `native` back end: Linux namespaces, Landlock, seccomp and cgroups."""

from ringfence.backends.base import Finding
from ringfence.backends.blueprint import Blueprint, LinuxBackend
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy


class Native(LinuxBackend):
    name = "native"
    level = "container"
    applies = frozenset({"image", "apparmor", "selinux"})

    def draw(self, policy: Policy, needs: Needs) -> Blueprint:
        from ringfence.backends.native import blueprint

        return self.prepared(policy, needs) or blueprint.draw(policy, needs, self.plan_cache)

    def examine(self) -> list[Finding]:
        from ringfence.backends.host import diagnose

        return diagnose()
