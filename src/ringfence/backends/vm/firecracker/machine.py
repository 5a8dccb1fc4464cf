"""What Firecracker and its jailer are told, as data."""

import os

from ringfence.backends.vm.firecracker.launcher import API, CHANNEL_PORT, VSOCK
from ringfence.backends.vm.init import VSOCK as VSOCK_OPTION

KERNEL, INITRD = "kernel", "initrd"
"""Files in the machine's folder."""
MAX_CPUS = 32

_GUEST_CID = 3
_ID = "ringfence"  # Each machine has a base folder of its own.
# On x86-64 Firecracker exits on a reset by the keyboard controller, of which it has little else.
_OPTIONS = "console=ttyS0 reboot=k i8042.noaux i8042.nomux i8042.dumbkbd"


def requests(place: str, options: str, memory: int, cpus: int) -> list[tuple[str, object]]:
    """The PUTs that start a machine with no network device, no disk and no metadata service.

    `place` is the machine's folder as Firecracker sees it.
    """
    cpus = min(MAX_CPUS, cpus + cpus % 2) if cpus > 1 else 1  # It must be 1, or even.
    source = {
        "kernel_image_path": os.path.join(place, KERNEL),
        "initrd_path": os.path.join(place, INITRD),
        "boot_args": f"{_OPTIONS} {options} {VSOCK_OPTION}{CHANNEL_PORT}",
    }
    return [
        ("/machine-config", {"vcpu_count": cpus, "mem_size_mib": memory >> 20}),
        ("/boot-source", source),
        ("/vsock", {"guest_cid": _GUEST_CID, "uds_path": os.path.join(place, VSOCK)}),
        ("/actions", {"action_type": "InstanceStart"}),
    ]


def arguments(place: str) -> list[str]:
    return ["--api-sock", os.path.join(place, API)]


def jail(base: str, program: str) -> str:
    """The folder that the jailer makes Firecracker's root. `program` is a real path."""
    return f"{base}/{os.path.basename(program)}/{_ID}/root"


def jailer_command(jailer: str, program: str, base: str, user: int) -> list[str]:
    """With no cgroup named, it leaves Firecracker in the keeper's."""
    options = {"id": _ID, "exec-file": program, "uid": user, "gid": user, "chroot-base-dir": base}
    words = (word for name, value in options.items() for word in (f"--{name}", f"{value}"))
    return [jailer, *words, "--", *arguments("/")]
