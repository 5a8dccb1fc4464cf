"""The `qemu` back end: a virtual machine with no network device, restored from a snapshot."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringfence.backends.base import NO_NEEDS, Finding, Needs
from ringfence.backends.blueprint import Blueprint
from ringfence.backends.wrapped.backend import Wrapper
from ringfence.errors import RingfenceError, Unavailable
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint

_MACHINE = os.uname().machine if sys.platform == "linux" else "x86_64"


class Qemu(Wrapper):
    name = "qemu"
    level = "vm"
    applies = frozenset({"image"})
    program = f"qemu-system-{_MACHINE}"

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if policy.host_network:
            raise Unavailable(f"host_network: {self.name} has no network device; use `allow_hosts`")
        if policy.devices:
            raise Unavailable(f"devices: {self.name} can't pass one on; use a container's back end")
        if not policy.image:
            return super().prepare(policy, needs)
        plain = super().prepare(policy.replace(image=None), needs)
        from ringfence.backends.vm import imaged

        return imaged.draw(plain, policy, needs, self.plan_cache)

    def blueprint_class(self) -> type[WrappedBlueprint]:
        from ringfence.backends.vm.qemu.blueprint import QemuBlueprint

        return QemuBlueprint

    def examine(self) -> list[Finding]:
        """It starts no machine, which would be slow, and would open /dev/kvm."""
        if not (path := self._find()):
            return super().examine()
        return [Finding(self.program, True, path), *self.findings(path)]

    def advice(self, path: str, problem: str) -> str:
        return "Run `ringfence image vm`."

    def findings(self, path: str) -> list[Finding]:
        from ringfence.backends.vm import kernels
        from ringfence.backends.vm.qemu import machine, snapshots

        looks: dict[str, Callable[[], str]] = {
            "kernel": lambda: kernels.current().release,
            "acceleration": machine.accelerator,
            "snapshots": lambda: "on" if snapshots.are_wanted() else "off",
        }
        return self._try_each(looks)

    @staticmethod
    def _try_each(looks: dict[str, Callable[[], str]]) -> list[Finding]:
        found = []
        for name, look in looks.items():
            try:
                found.append(Finding(name, True, look()))
            except RingfenceError as error:
                problem, _, fix = str(error).removeprefix("backend: ").rpartition("; ")
                found.append(Finding(name, False, problem, f"{fix[:1].upper()}{fix[1:]}."))
        return found

    def _install(self) -> str:
        package = "qemu-system-arm" if _MACHINE == "aarch64" else "qemu-system-x86"
        return f"Run `sudo apt install {package}`, or the like for your distribution."
