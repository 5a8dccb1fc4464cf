"""QEMU's command line."""

from __future__ import annotations

import os
from typing import NamedTuple

from ringfence.backends.vm import store
from ringfence.backends.vm.init import PORT
from ringfence.backends.vm.initramfs import Boot
from ringfence.backends.vm.monitor import KVM, MonitorCommand
from ringfence.backends.vm.supervisor import CHANNEL
from ringfence.backends.vm.views import VIEW
from ringfence.linux.mounts import Mount

CACHED_TAG, LIVE_TAG = "cached", "live"
EXTRA = CHANNEL + 1
"""The descriptor of a snapshot to restore, or of QMP while one is made."""

_BOOT, _SAVED = "/boot", "/snapshot"
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
# The board, the emulated processor, and the console. Wide vectors are slow to emulate.
_HARDWARE = {
    "x86_64": ("q35,sata=off,smbus=off,smm=off,vmport=off", "Nehalem,+rdrand", "ttyS0"),
    "aarch64": ("virt,gic-version=max", "max,pauth=off,sve=off", "ttyAMA0"),
}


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

    def command(self, boot_folder: str, saved: str | None) -> MonitorCommand:
        """`saved` is the file of a snapshot to restore."""
        argv, mounts = self._argv(), [Mount("bind", _BOOT, boot_folder)]
        if self.accel == "kvm":
            mounts.append(Mount("device", KVM, KVM, writable=True, folder=False))
        if saved:
            mounts.append(Mount("bind", _SAVED, saved, folder=False))
            argv += ["-incoming", f"fd:{EXTRA}"]
        return MonitorCommand(argv, mounts, [_SAVED] * bool(saved))

    def _argv(self) -> list[str]:
        board, emulated, console = _HARDWARE[os.uname().machine]
        kernel = f"console={console} {self.boot.arguments()} no_timer_check"
        if self.accel == "tcg":
            # An emulated CPU doesn't speculate, and at fixed addresses code is translated once.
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
    """The host's CPU features. A snapshot made on KVM works only with the same ones."""
    with open("/proc/cpuinfo") as file:
        return sorted({line for line in file if line.startswith(("flags", "Features", "model"))})
