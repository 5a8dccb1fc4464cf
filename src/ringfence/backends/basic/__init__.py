"""The `basic` back end: a subprocess with limits, a temp folder and a clean environment."""

import sys

from ringfence.backends.blueprint import Blueprint, Driver, Finding
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy


class Basic(Driver):
    name = "basic"
    level = "process"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        from ringfence.backends import unconfined

        return unconfined.prepare(self.name, policy, needs)

    def diagnose(self) -> list[Finding]:
        detail = "limits only; programs can reach all of the user's files, and the network"
        return [Finding("subprocess", sys.platform != "win32", detail)]
