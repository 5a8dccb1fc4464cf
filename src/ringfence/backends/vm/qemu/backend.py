"""The `qemu` back end: a virtual machine with no network device, restored from a snapshot."""

from __future__ import annotations

import os
import sys

from ringfence.backends.blueprint import Blueprint, Finding, LinuxBackend
from ringfence.backends.programs import Program
from ringfence.backends.vm import backend
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

_MACHINE = os.uname().machine if sys.platform == "linux" else "x86_64"
_QEMU = Program.from_package(
    f"qemu-system-{_MACHINE}", "qemu-system-arm" if _MACHINE == "aarch64" else "qemu-system-x86"
)


class Qemu(LinuxBackend):
    name = "qemu"
    level = "vm"
    applies = frozenset({"image"})

    def prepare_on_linux(self, policy: Policy, needs: Needs) -> Blueprint:
        backend.refuse_unsupported(self.name, policy)
        path = _QEMU.require()
        from ringfence.backends.vm import blueprint
        from ringfence.backends.vm.qemu.monitor import QemuMonitor

        return blueprint.prepare(QemuMonitor, path, policy, needs, self.plan_cache)

    def diagnose_on_linux(self) -> list[Finding]:
        if not (found := _QEMU.finding()).ok:
            return [found]
        from ringfence.backends.vm import kernels, monitor
        from ringfence.backends.vm.qemu import snapshots

        others = backend.findings(
            {
                "kernel": lambda: kernels.current().release,
                "acceleration": monitor.accelerator,
                "snapshots": lambda: "on" if snapshots.are_wanted() else "off",
            }
        )
        return [found, *others]
