"""The `firecracker` back end: the same guest as for `qemu`, in a Firecracker microVM."""

from __future__ import annotations

from ringfence.backends.blueprint import Blueprint, Finding, LinuxBackend
from ringfence.backends.programs import Program
from ringfence.backends.vm import backend
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

_FIRECRACKER = Program(
    "firecracker", "Put `firecracker` and `jailer` from a release, 1.8 or later, in /usr/local/bin."
)


class Firecracker(LinuxBackend):
    name = "firecracker"
    level = "vm"
    applies = frozenset({"image"})

    def prepare_on_linux(self, policy: Policy, needs: Needs) -> Blueprint:
        backend.refuse_unsupported(self.name, policy)
        path = _FIRECRACKER.require()
        from ringfence.backends.vm import blueprint
        from ringfence.backends.vm.firecracker import host
        from ringfence.backends.vm.firecracker.monitor import FirecrackerMonitor

        host.kvm()  # Without KVM, advice about the kernel or the policy would be of no use.
        return blueprint.prepare(FirecrackerMonitor, path, policy, needs, self.plan_cache)

    def diagnose_on_linux(self) -> list[Finding]:
        if not (found := _FIRECRACKER.finding()).ok:
            return [found]
        from ringfence import state
        from ringfence.backends.vm import kernels
        from ringfence.backends.vm.firecracker import host

        others = backend.findings(
            {
                "KVM": host.kvm,
                "jailer": lambda: host.jailer(state.state_folder("scratch")) or "only root uses it",
                "kernel": lambda: kernels.current().release,
            }
        )
        return [found, *others]
