"""What Firecracker needs of this host. Nothing here opens /dev/kvm."""

import os
import shutil

from ringfence.backends import admission, host, vm
from ringfence.backends.vm import store
from ringfence.backends.vm.firecracker import launcher
from ringfence.backends.vm.kernels import Kernel
from ringfence.backends.vm.qemu import machine
from ringfence.backends.wrapped.backend import FOLDERS
from ringfence.errors import Unavailable

PROBING_TIME = 900  # seconds


def find(program: str) -> str:
    return shutil.which(program, path=os.pathsep.join(FOLDERS)) or ""


def kvm() -> str:
    """The device's path."""
    if machine.accelerator() == "kvm":
        return machine.KVM
    if os.environ.get(machine.SETTING) == "tcg":
        raise Unavailable(
            f"backend: firecracker can't emulate, as {machine.SETTING} asks; use qemu"
        )
    raise Unavailable(f"backend: firecracker needs {machine.KVM}; join its group, or use qemu")


def jailer(folder: str) -> str:
    """The jailer's path, or "" for a caller that can't use one. Its jails go in `folder`."""
    if not host.is_privileged():
        return ""
    if not (path := find("jailer")):
        raise Unavailable(
            "backend: root runs firecracker only under its jailer; put `jailer` from the same "
            "release in /usr/local/bin"
        )
    if os.statvfs(folder).f_flag & (os.ST_NODEV | os.ST_NOEXEC):
        raise Unavailable(
            f"backend: {folder} is mounted nodev or noexec, so it can't hold a jail; "
            "set XDG_STATE_HOME to another place"
        )
    return path


def admit(programs: list[str], kernel: Kernel) -> None:
    """Raise unless the confinement probes have passed with these, which the first call sees to."""
    code = os.path.dirname(__file__), *vm.__path__, os.path.dirname(launcher.__file__)
    facts = kernel.folder, *((path, store.stamp(path)) for path in programs)
    if failure := admission.failure("firecracker", PROBING_TIME, code, facts):
        raise Unavailable(
            f"backend: the confinement probes did not pass on firecracker here ({failure}); "
            "please report that, and use qemu meanwhile"
        )
