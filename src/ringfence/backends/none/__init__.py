"""The `none` back end, for trusted code: the same calls, and no confinement."""

import sys

from ringfence.backends.blueprint import Blueprint, Driver, Finding
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy


class Unconfined(Driver):
    name = "none"
    level = "none"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        from ringfence.backends import unconfined

        return unconfined.prepare(self.name, policy, needs)

    def diagnose(self) -> list[Finding]:
        return [Finding("subprocess", sys.platform != "win32", "no confinement; for trusted code")]
