"""The machine that a policy gets from Firecracker."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ringfence.backends import launching, scratch
from ringfence.backends.box import Box
from ringfence.backends.directories import Directories
from ringfence.backends.host import spare_id
from ringfence.backends.isolated import Isolation
from ringfence.backends.vm.blueprint import MachineBlueprint, Monitor, keeper_plan
from ringfence.backends.vm.box import MachineBox
from ringfence.backends.vm.firecracker import host, kernel, launcher, machine, ninep
from ringfence.backends.vm.guest import CACHED, LIVE, OVER_VSOCK
from ringfence.backends.vm.qemu.machine import cpu_count
from ringfence.backends.vm.views import VIEW, Filesystem
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.linux import landlock
from ringfence.linux.mounts import Mount
from ringfence.plan.access import Access
from ringfence.policy import Policy, format_size

_SHARE = f"version=9p2000.L,msize={ninep.MAX_MESSAGE},access=any"
# In the wall of a Firecracker that has no jailer.
_PLACE, _PROGRAM = "/machine", "/firecracker"
_CACHES = "/sys/devices/system/cpu"  # On aarch64 it describes them to the guest.


class FirecrackerBlueprint(MachineBlueprint):
    backend = "firecracker"
    modules = ("virtio_mmio", "vmw_vsock_virtio_transport", "9pnet_fd", "9p", "overlay")

    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        self._kvm = host.kvm()
        super().__init__(os.path.realpath(program), policy, isolation, access)
        self._jailer = host.jailer(scratch.parent())
        self._cpus = cpu_count("kvm", policy.cpus)
        kernel.unpacked(self.boot.kernel)
        host.admit([self.program, self._jailer], self.boot.kernel)

    def start(self, expected: str) -> Box:
        return _FirecrackerBox(self, expected, None)

    def start_beside(self, other: Box) -> Box:
        assert isinstance(other, MachineBox)
        return _FirecrackerBox(self, "", other)

    def shim_command(self) -> list[str]:
        return launching.command("backends.vm.firecracker.launcher")

    def monitor(self, hurried: bool) -> Monitor:
        """The wall with the view in it is the launcher's, and that starts no program there."""
        return Monitor([], [], [])

    def plan(
        self, directories: Directories, expected: str, beside: WrappedBox | None
    ) -> dict[str, Any]:
        base = _base(directories)
        folder, owner = machine.jail(base, self.program), spare_id() if self._jailer else None
        place = "/" if owner else _PLACE
        ours = {
            "folder": folder,
            "owner": owner and (owner, owner),
            "files": {
                machine.KERNEL: kernel.unpacked(self.boot.kernel),
                machine.INITRD: f"{self.boot.folder()}/initrd",
            },
            "jailer": owner and machine.jailer_command(self._jailer, self.program, base, owner),
            "wall": None if owner else self._wall_without_jailer(folder),
            "requests": machine.requests(place, self.boot.arguments(), self.memory, self._cpus),
            "view": VIEW,
        }
        return super().plan(directories, expected, beside) | {"machine": ours}

    def shares(self) -> list[Filesystem]:
        return [
            (f"{OVER_VSOCK}{launcher.CACHED_PORT}", CACHED, "9p", f"{_SHARE},cache=loose"),
            (f"{OVER_VSOCK}{launcher.LIVE_PORT}", LIVE, "9p", f"{_SHARE},cache=mmap"),
        ]

    def describe(self) -> dict[str, list[str]]:
        around = self._jailer or "namespaces, Landlock and seccomp"
        return {
            "machine": [
                f"{self.program} under {around}, with Linux {self.boot.kernel.release}",
                f"{format_size(self.memory)} of memory, {self._cpus} CPU, no network device",
            ],
            "scratch space": [f"{self._disk}, and a tmpfs of {format_size(self.tmpfs)} inside"],
            **self._description(),
        }

    def _wall_without_jailer(self, folder: str) -> dict[str, Any]:
        mounts = [
            Mount("bind", _PLACE, folder, writable=True, noexec=True),
            # They are links to the store's own files.
            *(
                Mount("pin", f"{_PLACE}/{name}", folder=False, ours=False)
                for name in (machine.KERNEL, machine.INITRD)
            ),
            Mount("bind", _PROGRAM, self.program, folder=False),
            Mount("device", self._kvm, self._kvm, writable=True, folder=False),
            *[Mount("bind", _CACHES, _CACHES)] * (os.uname().machine == "aarch64"),
        ]
        monitor = Monitor([_PROGRAM, *machine.arguments(_PLACE)], mounts, [])
        plan = keeper_plan(monitor, self.isolation.user)
        plan["rules"].append((_PLACE, landlock.WRITE | landlock.CONNECT))
        return plan


class _FirecrackerBox(MachineBox):
    def release(self) -> None:
        super().release()
        with contextlib.suppress(OSError):  # What stays is swept with the caller's folder.
            scratch.remove(_base(self.directories))


def _base(directories: Directories) -> str:
    """Not within the sandbox directories, where the kernel would count towards `disk`."""
    return f"{directories.root}.machine"
