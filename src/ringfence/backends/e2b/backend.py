"""The `e2b` back end: a sandbox of E2B's service, or of a server that speaks its API."""

from ringfence.backends.blueprint import Blueprint, Driver, Finding
from ringfence.backends.e2b import service
from ringfence.errors import Unavailable
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy


class E2B(Driver):
    name = "e2b"
    level = "vm"
    applies = frozenset({"image"})

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        found = service.find()
        from ringfence.backends.e2b import blueprint

        return blueprint.prepare(found, policy, needs)

    def diagnose(self) -> list[Finding]:
        try:
            found = service.find()
        except Unavailable as error:
            problem, _, fix = str(error).partition("; ")
            return [Finding("service", False, problem, fix)]
        return [Finding("service", True, found.name)]
