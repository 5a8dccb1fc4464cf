"""The `seatbelt` back end: macOS's own sandbox, and a monitor for limits."""

import sys

from ringfence.backends.blueprint import Blueprint, Driver, Finding
from ringfence.errors import Unavailable
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy


class Seatbelt(Driver):
    name = "seatbelt"
    level = "process"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if not _is_mac():
            raise Unavailable(f"it needs macOS, and this is {sys.platform}")
        from ringfence.backends.seatbelt import box

        return box.prepare(policy, needs)

    def diagnose(self) -> list[Finding]:
        if not _is_mac():
            return [Finding("macOS", False, f"this is {sys.platform}")]
        from ringfence.backends.seatbelt import admission

        problem = admission.problem()
        return [Finding("confinement probes", not problem, problem or "passed on this macOS")]


def _is_mac() -> bool:
    return sys.platform == "darwin"
