"""The `firecracker` back end: `qemu`'s guest, in a Firecracker microVM."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ringfence.backends.base import Finding
from ringfence.backends.qemu import Qemu
from ringfence.backends.wrapped import Wrapper
from ringfence.errors import RingfenceError

if TYPE_CHECKING:
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint


class Firecracker(Wrapper):
    name = "firecracker"
    level = "vm"
    program = "firecracker"
    applies = Qemu.applies

    def blueprint_class(self) -> type[WrappedBlueprint]:
        from ringfence.backends.firecracker.blueprint import FirecrackerBlueprint

        return FirecrackerBlueprint

    def diagnose(self) -> list[Finding]:
        """It starts no machine, which would open /dev/kvm."""
        if sys.platform != "linux" or not (path := self._find()):
            return super().diagnose()
        return [Finding(self.program, True, path), *self.findings(path)]

    def advice(self, path: str, problem: str) -> str:
        return "Use qemu."

    def findings(self, path: str) -> list[Finding]:
        from ringfence import state
        from ringfence.backends.firecracker import host
        from ringfence.backends.vm import kernels

        found = []
        for name, look in {
            "KVM": host.kvm,
            "jailer": lambda: host.jailer(state.state_folder("scratch")) or "only root uses it",
            "kernel": lambda: kernels.current().release,
        }.items():
            try:
                found.append(Finding(name, True, look()))
            except RingfenceError as error:
                problem, _, fix = str(error).removeprefix("backend: ").rpartition("; ")
                found.append(Finding(name, False, problem, f"{fix[:1].upper()}{fix[1:]}."))
        return found

    def _find(self) -> str:
        from ringfence.backends.firecracker import host

        return host.find(self.program)

    def _install(self) -> str:
        return "Put `firecracker` and `jailer` from a release, 1.8 or later, in /usr/local/bin."
