"""The `firecracker` back end: the virtual machine's guest, in a Firecracker microVM."""

from ringfence.backends.base import Backend, Blueprint, Finding
from ringfence.backends.wiring import NO_NEEDS, Needs
from ringfence.errors import Unavailable
from ringfence.policy import Policy


class Firecracker(Backend):
    name = "firecracker"
    level = "vm"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        raise Unavailable("it is not in this version; use qemu")

    def diagnose(self) -> list[Finding]:
        return [Finding("firecracker", False, "not in this version")]
