"""What Firecracker needs of this host. Nothing here opens /dev/kvm."""

import os

from ringfence.backends import admission, host, programs, vm
from ringfence.backends.vm import monitor, store
from ringfence.backends.vm.kernels import Kernel
from ringfence.errors import Unavailable

PROBING_TIME = 900  # seconds


def kvm() -> str:
    """The device's path."""
    if monitor.accelerator() == "kvm":
        return monitor.KVM
    if os.environ.get(monitor.ACCELERATOR_SETTING) == "tcg":
        raise Unavailable(
            f"backend: firecracker can't emulate, as {monitor.ACCELERATOR_SETTING} asks; use qemu"
        )
    raise Unavailable(f"backend: firecracker needs {monitor.KVM}; join its group, or use qemu")


def jailer(folder: str) -> str:
    """The jailer's path, or "" for a caller that can't use one. Its jails go in `folder`."""
    if not host.is_privileged():
        return ""
    if not (path := programs.find("jailer")):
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


def admit(paths: list[str], kernel: Kernel) -> None:
    """Raise unless the confinement probes pass with these programs. The first call runs them."""
    code = os.path.dirname(__file__), *vm.__path__
    facts = kernel.folder, *((path, store.stamp(path)) for path in paths)
    if failure := admission.failure("firecracker", PROBING_TIME, code, facts):
        raise Unavailable(
            f"backend: the confinement probes did not pass on firecracker here ({failure}); "
            "please report that, and use qemu meanwhile"
        )
