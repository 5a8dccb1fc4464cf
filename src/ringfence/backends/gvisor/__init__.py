"""The `gvisor` back end: programs run on gVisor's kernel, which `runsc` starts."""

from __future__ import annotations

from ringfence.backends.base import Backend, Blueprint, Finding
from ringfence.backends.wiring import NO_NEEDS, Needs
from ringfence.errors import Unavailable
from ringfence.policy import Policy


class Gvisor(Backend):
    name = "gvisor"
    level = "container"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        raise Unavailable("backend: gvisor is not in this version")

    def diagnose(self) -> list[Finding]:
        return [Finding("runsc", False, "not in this version")]
