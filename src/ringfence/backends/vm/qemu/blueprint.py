"""The machine that a policy gets from QEMU."""

from __future__ import annotations

from ringfence.backends.isolated import Isolation
from ringfence.backends.vm.blueprint import MachineBlueprint, Monitor
from ringfence.backends.vm.guest import CACHED, LIVE
from ringfence.backends.vm.qemu import machine, snapshots
from ringfence.backends.vm.views import Filesystem
from ringfence.plan.access import Access
from ringfence.policy import Policy, format_size

_SHARE = "trans=virtio,version=9p2000.L,msize=512000,access=any"


class QemuBlueprint(MachineBlueprint):
    backend = "qemu"
    modules = machine.MODULES

    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        super().__init__(program, policy, isolation, access)
        self._machine()
        snapshots.are_wanted()

    def monitor(self, hurried: bool) -> Monitor:
        wanted, saved = self._machine(), None
        folder = wanted.boot.folder()
        if snapshots.are_wanted():
            saved = snapshots.find(wanted, folder)
            if not (saved or hurried):
                saved = snapshots.obtain(wanted, folder, self.isolation.user)
        return wanted.monitor(folder, saved)

    def shares(self) -> list[Filesystem]:
        return [
            (machine.CACHED_TAG, CACHED, "9p", f"{_SHARE},cache=loose"),
            (machine.LIVE_TAG, LIVE, "9p", f"{_SHARE},cache=mmap"),
        ]

    def describe(self) -> dict[str, list[str]]:
        wanted = self._machine()
        return {
            "machine": [
                f"{self.program} on {wanted.accel}, with Linux {wanted.boot.kernel.release}",
                f"{format_size(wanted.memory)} of memory, {wanted.cpus} CPU, no network device",
            ],
            "scratch space": [f"{self._disk}, and a tmpfs of {format_size(self.tmpfs)} inside"],
            **self._description(),
        }

    def _machine(self) -> machine.Machine:
        """The operator's settings are read for each box."""
        accel = machine.accelerator()
        cpus = machine.cpu_count(accel, self.policy.cpus)
        return machine.Machine(self.program, accel, cpus, self.memory, self.boot)
