"""The `landlock` back end: Landlock, seccomp and a supervisor, with no namespace and no root."""

import sys

from ringfence.backends.base import Backend, Blueprint, Finding
from ringfence.backends.wiring import NO_NEEDS, Needs
from ringfence.errors import Unavailable
from ringfence.policy import Policy


class Landlock(Backend):
    name = "landlock"
    level = "process"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if sys.platform != "linux":
            raise Unavailable(f"backend: it needs Linux, and this is {sys.platform}")
        from ringfence.backends.landlock import blueprint

        self._recall = blueprint.recall
        return blueprint.draw(policy, needs)

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        return self._recall(policy, needs) if hasattr(self, "_recall") else None

    def diagnose(self) -> list[Finding]:
        if sys.platform != "linux":
            return [Finding("Linux", False, f"this is {sys.platform}", "Use a Linux VM.")]
        from ringfence.backends.landlock.host import diagnose

        return diagnose()
