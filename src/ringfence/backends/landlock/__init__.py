"""The `landlock` back end: Landlock, seccomp and a supervisor, with no namespace and no root."""

from ringfence.backends.blueprint import Blueprint, Finding, LinuxBackend
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy


class Landlock(LinuxBackend):
    name = "landlock"
    level = "process"

    def prepare_on_linux(self, policy: Policy, needs: Needs) -> Blueprint:
        from ringfence.backends.landlock import blueprint

        return self.prepared(policy, needs) or blueprint.prepare(policy, needs, self.plan_cache)

    def diagnose_on_linux(self) -> list[Finding]:
        from ringfence.backends.landlock.host import diagnose

        return diagnose()
