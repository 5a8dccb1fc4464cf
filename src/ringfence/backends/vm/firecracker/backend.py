"""The `firecracker` back end: `qemu`'s guest, in a Firecracker microVM."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ringfence.backends.base import Finding
from ringfence.backends.vm.qemu.backend import Qemu

if TYPE_CHECKING:
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint


class Firecracker(Qemu):
    name = "firecracker"
    program = "firecracker"

    def blueprint_class(self) -> type[WrappedBlueprint]:
        from ringfence.backends.vm.firecracker.blueprint import FirecrackerBlueprint

        return FirecrackerBlueprint

    def findings(self, path: str) -> list[Finding]:
        from ringfence import state
        from ringfence.backends.vm import kernels
        from ringfence.backends.vm.firecracker import host

        looks: dict[str, Callable[[], str]] = {
            "KVM": host.kvm,
            "jailer": lambda: host.jailer(state.state_folder("scratch")) or "only root uses it",
            "kernel": lambda: kernels.current().release,
        }
        return self._try_each(looks)

    def _find(self) -> str:
        from ringfence.backends.vm.firecracker import host

        return host.find(self.program)

    def _install(self) -> str:
        return "Put `firecracker` and `jailer` from a release, 1.8 or later, in /usr/local/bin."
