"""QEMU as a blueprint's monitor: each machine is restored from a snapshot, if there is one."""

from __future__ import annotations

from ringfence.backends.directories import Directories
from ringfence.backends.vm import monitor
from ringfence.backends.vm.guest import CACHED, LIVE
from ringfence.backends.vm.monitor import MachineNeeds, Monitor, MonitorStart
from ringfence.backends.vm.qemu import snapshots
from ringfence.backends.vm.qemu.machine import CACHED_TAG, LIVE_TAG, Machine
from ringfence.backends.vm.views import HostView
from ringfence.policy import format_size

_SHARE = "trans=virtio,version=9p2000.L,msize=512000,access=any"


class QemuMonitor(Monitor):
    backend = "qemu"
    modules = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay")
    shares = (
        (CACHED_TAG, CACHED, "9p", f"{_SHARE},cache=loose"),
        (LIVE_TAG, LIVE, "9p", f"{_SHARE},cache=mmap"),
    )

    def __init__(self, program: str, machine: MachineNeeds) -> None:
        super().__init__(program, machine)
        # Both raise if the operator's settings can't be honoured.
        monitor.accelerator()
        snapshots.are_wanted()

    def plan(self, view: HostView, directories: Directories, *, hurried: bool) -> MonitorStart:
        wanted, user, saved = self._hardware(), self.machine.user, None
        folder = wanted.boot.folder()
        if snapshots.are_wanted():
            saved = snapshots.find(wanted, folder)
            if not (saved or hurried):
                saved = snapshots.obtain(wanted, folder, user)
        plan = monitor.confinement(wanted.command(folder, saved), user, view)
        return MonitorStart(monitor.SUPERVISOR, plan)

    def describe(self) -> list[str]:
        wanted = self._hardware()
        return [
            f"{self.program} on {wanted.accel}, with Linux {wanted.boot.kernel.release}",
            f"{format_size(wanted.memory)} of memory, {wanted.cpus} CPU, no network device",
        ]

    def _hardware(self) -> Machine:
        """The operator's settings are read again for each box."""
        accel = monitor.accelerator()
        cpus = monitor.cpu_count(accel, self.machine.cpus)
        return Machine(self.program, accel, cpus, self.machine.memory, self.machine.boot)
