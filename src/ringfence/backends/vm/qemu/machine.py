"""QEMU's command line."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

from ringfence.backends.vm import store
from ringfence.backends.vm.blueprint import Monitor
from ringfence.backends.vm.init import PORT
from ringfence.backends.vm.initramfs import Boot
from ringfence.backends.vm.supervisor import CHANNEL
from ringfence.backends.vm.views import VIEW
from ringfence.errors import PolicyError, Unavailable
from ringfence.linux.mounts import Mount

SETTING = "RINGFENCE_VM_ACCEL"
KVM = "/dev/kvm"
MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay")
CACHED_TAG, LIVE_TAG = "cached", "live"
EXTRA = CHANNEL + 1
"""The descriptor of a snapshot to restore, or of QMP while one is made."""

_MOST_CPUS = 4  # unless `cpus` asks for more
_BOOT, _SAVED = "/boot", "/snapshot"
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
# The board, the emulated processor, and the console. Wide vectors are slow to emulate.
_HARDWARE = {
    "x86_64": ("q35,sata=off,smbus=off,smm=off,vmport=off", "Nehalem,+rdrand", "ttyS0"),
    "aarch64": ("virt,gic-version=max", "max,pauth=off,sve=off", "ttyAMA0"),
}


def accelerator() -> str:
    """It never opens the device."""
    wanted = os.environ.get(SETTING) or "auto"
    if wanted not in ("auto", "kvm", "tcg"):
        raise PolicyError(f"{SETTING}: {wanted!r} is not known; set it to auto, kvm or tcg")
    if wanted != "tcg" and os.access(KVM, os.R_OK | os.W_OK):
        return "kvm"
    if wanted == "kvm":
        raise Unavailable(
            f"backend: this user can't open {KVM}; join its group, or unset {SETTING}"
        )
    return "tcg"


def cpu_count(accel: str, cpus: float | None) -> int:
    # With more than one emulated, QEMU 7.2 can crash a kernel that patches its own code.
    return 1 if accel == "tcg" else min(os.cpu_count() or 1, math.ceil(cpus or _MOST_CPUS))


class Machine(NamedTuple):
    """Equal machines can be restored from one snapshot."""

    program: str
    accel: str
    cpus: int
    memory: int
    boot: Boot

    def key(self, boot_folder: str) -> str:
        processor = _processor() if self.accel == "kvm" else ""
        return store.digest(self._argv(), store.stamp(self.program), boot_folder, processor)

    def monitor(self, boot_folder: str, saved: str | None) -> Monitor:
        """`saved` is the file of a snapshot to restore."""
        argv, mounts = self._argv(), [Mount("bind", _BOOT, boot_folder)]
        if self.accel == "kvm":
            mounts.append(Mount("device", KVM, KVM, writable=True, folder=False))
        if saved:
            mounts.append(Mount("bind", _SAVED, saved, folder=False))
            argv += ["-incoming", f"fd:{EXTRA}"]
        return Monitor(argv, mounts, [_SAVED] * bool(saved))

    def _argv(self) -> list[str]:
        board, emulated, console = _HARDWARE[os.uname().machine]
        kernel = f"console={console} {self.boot.arguments()} no_timer_check"
        if self.accel == "tcg":
            # Emulation doesn't speculate. With addresses that repeat, it translates a program once.
            kernel += " mitigations=off norandmaps init_on_alloc=0"
        share = f"local,path={VIEW},security_model=none,multidevs=remap"
        options = [
            ("-sandbox", _SANDBOX),
            ("-accel", "tcg,tb-size=128" if self.accel == "tcg" else "kvm"),
            ("-machine", board),
            ("-cpu", emulated if self.accel == "tcg" else "host"),
            ("-smp", f"{self.cpus}"),
            ("-m", f"{self.memory >> 20}"),
            ("-nic", "none"),
            ("-display", "none"),
            ("-serial", "stdio"),
            ("-kernel", f"{_BOOT}/vmlinuz"),
            ("-initrd", f"{_BOOT}/initrd"),
            ("-append", kernel),
            ("-chardev", f"socket,id=channel,fd={CHANNEL}"),
            ("-device", "virtio-serial-pci,max_ports=2"),
            ("-device", f"virtserialport,chardev=channel,name={PORT}"),
            ("-virtfs", f"{share},mount_tag={CACHED_TAG},readonly=on"),
            ("-virtfs", f"{share},mount_tag={LIVE_TAG}"),
        ]
        flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
        return [self.program, *flags, *(word for pair in options for word in pair)]


def _processor() -> list[str]:
    """A guest on KVM has seen the features of this one."""
    with open("/proc/cpuinfo") as file:
        return sorted({line for line in file if line.startswith(("flags", "Features", "model"))})
