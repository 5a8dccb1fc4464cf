"""The `podman` back end."""

from ringfence.backends.base import NO_NEEDS, Backend, Blueprint, Finding, Needs
from ringfence.errors import Unavailable
from ringfence.policy import Policy


class Podman(Backend):
    name = "podman"
    level = "container"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        raise Unavailable("backend: podman is not in this version")

    def diagnose(self) -> list[Finding]:
        return [Finding("engine", False, "not in this version")]
