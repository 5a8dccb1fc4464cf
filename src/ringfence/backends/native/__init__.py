"""The `native` back end: Linux namespaces, Landlock, seccomp and cgroups."""

import sys

from ringfence.backends.base import Backend, Blueprint, Finding
from ringfence.backends.wiring import NO_NEEDS, Needs
from ringfence.errors import Unavailable
from ringfence.policy import Policy


class Native(Backend):
    name = "native"
    level = "container"
    applies = frozenset({"image", "apparmor", "selinux"})

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if sys.platform != "linux":
            raise Unavailable(f"it needs Linux, and this is {sys.platform}; use a Linux VM")
        from ringfence.backends.native import blueprint

        self._recall = blueprint.recall
        return blueprint.draw(policy, needs)

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        return self._recall(policy, needs) if hasattr(self, "_recall") else None

    def diagnose(self) -> list[Finding]:
        if sys.platform != "linux":
            return [Finding("Linux", False, f"this is {sys.platform}", "Use a Linux VM.")]
        from ringfence.backends.native.host import diagnose

        return diagnose()
