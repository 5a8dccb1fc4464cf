"""What the back ends that need Linux share. Each imports the rest of itself only there."""

import sys
from abc import abstractmethod

from ringfence.backends.base import Backend, Blueprint, Finding
from ringfence.backends.plan_cache import PlanCache
from ringfence.errors import Unavailable
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy


class LinuxBackend(Backend):
    def __init__(self) -> None:
        self.plan_cache = PlanCache()

    @abstractmethod
    def draw(self, policy: Policy, needs: Needs) -> Blueprint:
        """`prepare`, on Linux."""

    @abstractmethod
    def examine(self) -> list[Finding]:
        """`diagnose`, on Linux."""

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if sys.platform != "linux":
            raise Unavailable(f"it needs Linux, and this is {sys.platform}; use a Linux VM")
        return self.draw(policy, needs)

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        return self.plan_cache.recall(policy, needs)

    def diagnose(self) -> list[Finding]:
        if sys.platform != "linux":
            return [Finding("Linux", False, f"this is {sys.platform}", "Use a Linux VM.")]
        return self.examine()
