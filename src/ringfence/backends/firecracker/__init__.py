"""The `firecracker` back end: `qemu`'s guest, in a Firecracker microVM."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ringfence.backends.base import Finding
from ringfence.backends.qemu import Qemu
from ringfence.errors import RingfenceError

if TYPE_CHECKING:
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint


class Firecracker(Qemu):
    name = "firecracker"
    program = "firecracker"

    def blueprint_class(self) -> type[WrappedBlueprint]:
        from ringfence.backends.firecracker.blueprint import FirecrackerBlueprint

        return FirecrackerBlueprint

    def findings(self, path: str) -> list[Finding]:
        from ringfence import state
        from ringfence.backends.firecracker import host
        from ringfence.backends.vm import kernels

        looks: dict[str, Callable[[], str]] = {
            "KVM": host.kvm,
            "jailer": lambda: host.jailer(state.state_folder("scratch")) or "only root uses it",
            "kernel": lambda: kernels.current().release,
        }
        found = []
        for name, look in looks.items():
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
