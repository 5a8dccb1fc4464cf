"""Firecracker as a blueprint's monitor: what it, its jailer and our launcher are told.

Firecracker shares no folders, so the launcher (`launcher.py`) serves the view over 9P. A root
caller's Firecracker runs under the jailer; any other is confined as QEMU is. This module runs in
the caller.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Literal, TypedDict

from ringfence.backends import scratch
from ringfence.backends.directories import Directories
from ringfence.backends.host import spare_id
from ringfence.backends.vm import monitor
from ringfence.backends.vm.firecracker import host, kernel, launcher, ninep
from ringfence.backends.vm.guest import CACHED, LIVE, OVER_VSOCK
from ringfence.backends.vm.init import VSOCK as VSOCK_OPTION
from ringfence.backends.vm.monitor import MachineNeeds, Monitor, MonitorCommand, MonitorStart
from ringfence.backends.vm.views import VIEW, HostView
from ringfence.linux import landlock
from ringfence.linux.mounts import Mount
from ringfence.policy import format_size

if TYPE_CHECKING:
    from ringfence.plan.spec import FirecrackerMachine, FirecrackerSpec, MonitorSpec

MAX_CPUS = 32

_KERNEL, _INITRD = "kernel", "initrd"  # files in the machine's folder
_FOLDER, _PROGRAM = "/machine", "/firecracker"  # in the root of a Firecracker with no jailer
_CPU_CACHES = "/sys/devices/system/cpu"  # On aarch64, Firecracker describes them to the guest.
_SHARE = f"version=9p2000.L,msize={ninep.MAX_MESSAGE},access=any"
_GUEST_CID = 3
_JAIL_ID = "ringfence"  # It needn't be unique, as each machine has a base folder of its own.
# On x86-64 Firecracker exits on a reset by the keyboard controller, of which it has little else.
_KERNEL_OPTIONS = "console=ttyS0 reboot=k i8042.noaux i8042.nomux i8042.dumbkbd"


class FirecrackerMonitor(Monitor):
    backend = "firecracker"
    modules = ("virtio_mmio", "vmw_vsock_virtio_transport", "9pnet_fd", "9p", "overlay")
    shares = (
        (f"{OVER_VSOCK}{launcher.CACHED_PORT}", CACHED, "9p", f"{_SHARE},cache=loose"),
        (f"{OVER_VSOCK}{launcher.LIVE_PORT}", LIVE, "9p", f"{_SHARE},cache=mmap"),
    )

    def __init__(self, program: str, machine: MachineNeeds) -> None:
        super().__init__(os.path.realpath(program), machine)
        self._kvm, self._jailer = host.kvm(), host.jailer(scratch.parent())
        self._cpus = monitor.cpu_count("kvm", machine.cpus)
        kernel.unpacked(machine.boot.kernel)  # It raises for a kernel that can't be used.
        host.admit([self.program, self._jailer], machine.boot.kernel)

    def plan(self, view: HostView, directories: Directories, *, hurried: bool) -> MonitorStart:
        # Beside the sandbox's directories, since in them the kernel would count towards `disk`.
        base = f"{directories.root}.machine"
        # The view is in the launcher's own sandbox, where no program is started.
        confinement = monitor.confinement(MonitorCommand([], [], []), self.machine.user, view)
        plan: FirecrackerSpec = {**confinement, "machine": self._machine_plan(base)}
        return MonitorStart("backends.vm.firecracker.launcher", plan, base)

    def describe(self) -> list[str]:
        around = self._jailer or "namespaces, Landlock and seccomp"
        return [
            f"{self.program} under {around}, with Linux {self.machine.boot.kernel.release}",
            f"{format_size(self.machine.memory)} of memory, {self._cpus} CPU, no network device",
        ]

    def _machine_plan(self, base: str) -> FirecrackerMachine:
        boot = self.machine.boot
        folder = f"{base}/{os.path.basename(self.program)}/{_JAIL_ID}/root"  # the jailer's choice
        owner = spare_id() if self._jailer else None
        inside = "/" if owner else _FOLDER
        return {
            "folder": folder,
            "owner": (owner, owner) if owner else None,
            "files": {_KERNEL: kernel.unpacked(boot.kernel), _INITRD: f"{boot.folder()}/initrd"},
            "jailer": self._jailer_command(base, owner) if owner else None,
            "confinement": None if owner else self._confinement_without_jailer(folder),
            "requests": requests(inside, boot.arguments(), self.machine.memory, self._cpus),
            "view": VIEW,
        }

    def _jailer_command(self, base: str, user: int) -> list[str]:
        """With no cgroup named, the jailer leaves Firecracker in the launcher's."""
        return [
            self._jailer,
            *("--id", _JAIL_ID),
            *("--exec-file", self.program),
            *("--uid", f"{user}", "--gid", f"{user}"),
            *("--chroot-base-dir", base),
            *("--", *_arguments("/")),
        ]

    def _confinement_without_jailer(self, folder: str) -> MonitorSpec:
        mounts = [
            Mount("bind", _FOLDER, folder, writable=True, noexec=True),
            # These are hard links to the store's own files, so they are made read-only.
            *(Mount("pin", f"{_FOLDER}/{n}", folder=False, ours=False) for n in (_KERNEL, _INITRD)),
            Mount("bind", _PROGRAM, self.program, folder=False),
            Mount("device", self._kvm, self._kvm, writable=True, folder=False),
            *[Mount("bind", _CPU_CACHES, _CPU_CACHES)] * (os.uname().machine == "aarch64"),
        ]
        command = MonitorCommand([_PROGRAM, *_arguments(_FOLDER)], mounts, [])
        plan = monitor.confinement(command, self.machine.user)
        plan["rules"].append((_FOLDER, landlock.WRITE | landlock.CONNECT))
        return plan


def _arguments(folder: str) -> list[str]:
    return ["--api-sock", os.path.join(folder, launcher.API)]


# The bodies of requests to Firecracker's API.


class MachineConfig(TypedDict):
    vcpu_count: int
    mem_size_mib: int


class BootSource(TypedDict):
    kernel_image_path: str
    initrd_path: str
    boot_args: str


class Vsock(TypedDict):
    guest_cid: int
    uds_path: str


class Action(TypedDict):
    action_type: Literal["InstanceStart"]


def requests(
    folder: str, options: str, memory: int, cpus: int
) -> list[tuple[str, MachineConfig | BootSource | Vsock | Action]]:
    """The PUTs that start a machine with no network device, no disk and no metadata service.

    `folder` is the machine's folder as Firecracker sees it.
    """
    cpus = min(MAX_CPUS, cpus + cpus % 2) if cpus > 1 else 1  # It must be 1, or even.
    source = BootSource(
        kernel_image_path=os.path.join(folder, _KERNEL),
        initrd_path=os.path.join(folder, _INITRD),
        boot_args=f"{_KERNEL_OPTIONS} {options} {VSOCK_OPTION}{launcher.CHANNEL_PORT}",
    )
    return [
        ("/machine-config", MachineConfig(vcpu_count=cpus, mem_size_mib=memory >> 20)),
        ("/boot-source", source),
        ("/vsock", Vsock(guest_cid=_GUEST_CID, uds_path=os.path.join(folder, launcher.VSOCK))),
        ("/actions", Action(action_type="InstanceStart")),
    ]
