"""The interface to a virtual machine monitor (QEMU or Firecracker), and how one is confined.

A monitor runs on the host, as a child of the VM supervisor, in a sandbox of its own that holds only
its own files and the view (see `views.py`). This module runs in the caller.
"""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ringfence.backends import host
from ringfence.backends.directories import Directories
from ringfence.backends.vm.initramfs import Boot
from ringfence.backends.vm.views import VIEW, Filesystem, HostView
from ringfence.errors import PolicyError, Unavailable
from ringfence.linux import landlock, seccomp
from ringfence.linux.mounts import Mount
from ringfence.plan import system
from ringfence.plan.system import Identity

if TYPE_CHECKING:
    from ringfence.plan.spec import MonitorSpec

SUPERVISOR = "backends.vm.supervisor"
ACCELERATOR_SETTING = "RINGFENCE_VM_ACCEL"
KVM = "/dev/kvm"
_MOST_CPUS = 4  # unless `cpus` asks for more


class MachineNeeds(NamedTuple):
    """The machine that a policy needs."""

    boot: Boot
    memory: int
    cpus: float | None  # the policy's
    user: Identity


class MonitorStart(NamedTuple):
    """How to start one machine's monitor."""

    module: str  # the host process that confines and starts it
    plan: MonitorSpec
    jail: str | None = None  # a folder to remove once the monitor has ended


class Monitor(ABC):
    """One monitor, set up for the machines of one blueprint."""

    backend: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    """Those that the machine's kernel must have."""
    shares: ClassVar[tuple[Filesystem, ...]]
    """How the machine mounts the view, at `guest.CACHED` and at `guest.LIVE`."""

    def __init__(self, program: str, machine: MachineNeeds) -> None:
        """A subclass raises `Unavailable` if it can't run such a machine on this host."""
        self.program, self.machine = program, machine

    @abstractmethod
    def plan(self, view: HostView, directories: Directories, *, hurried: bool) -> MonitorStart:
        """If `hurried`, it must not wait for anything slow to be made."""

    @abstractmethod
    def describe(self) -> list[str]: ...


class MonitorCommand(NamedTuple):
    argv: list[str]
    mounts: list[Mount]  # what it needs beside the system's programs; devices are for writing
    opened: list[str]  # paths among those, which it gets as descriptors


def confinement(
    command: MonitorCommand, user: Identity, view: HostView | None = None
) -> MonitorSpec:
    """The plan for a monitor that sees none of the host's files but its own, and `view`."""
    mounts = [*command.mounts, Mount("proc", "/proc", fresh=True)]
    for path in filter(os.path.isdir, system.PROGRAMS):
        real = os.path.realpath(path)
        mounts.append(Mount("bind" if real == path else "link", path, real))
    mounts += [Mount("mask", path) for path in system.NOT_PROGRAMS if os.path.isdir(path)]
    if os.path.isfile(cache := "/etc/ld.so.cache"):
        mounts.append(Mount("copy", cache, cache, folder=False))
    for path in ("/dev/null", "/dev/urandom"):
        mounts.append(Mount("device", path, path, writable=True, folder=False))
    plan: MonitorSpec = {
        "argv": command.argv,
        "opened": command.opened,
        "mounts": [tuple(step) for step in mounts],
        "rules": [("/", landlock.READ), ("/dev", landlock.WRITE_FILE)],
        # Among much else it refuses setuid bits, which through an id mapping would be root's.
        "seccomp": seccomp.programs("default", noexec=False)[0],
        "privileged": host.is_privileged(),
        "host_user": user.switch,
        "user": user.inside,
        "view": [tuple(Mount("scratch", VIEW, "view", fresh=True))],
        "own": {},
        "passed": 0,
        "file_size": None,
    }
    if view:
        plan["rules"].append((VIEW, landlock.WRITE))
        plan["view"] = [tuple(step) for step in view.mounts]
        plan["directories"], plan["own"] = view.directories, view.own
        plan["file_size"] = view.file_size
    return plan


def accelerator() -> str:
    """Either "kvm", or "tcg" for software emulation. /dev/kvm is never opened for this."""
    wanted = os.environ.get(ACCELERATOR_SETTING) or "auto"
    if wanted not in ("auto", "kvm", "tcg"):
        raise PolicyError(
            f"{ACCELERATOR_SETTING}: {wanted!r} is not known; set it to auto, kvm or tcg"
        )
    if wanted != "tcg" and os.access(KVM, os.R_OK | os.W_OK):
        return "kvm"
    if wanted == "kvm":
        raise Unavailable(
            f"backend: this user can't open {KVM}; join its group, or unset {ACCELERATOR_SETTING}"
        )
    return "tcg"


def cpu_count(accel: str, cpus: float | None) -> int:
    # With more than one emulated CPU, QEMU 7.2 can crash a kernel that patches its own code.
    return 1 if accel == "tcg" else min(os.cpu_count() or 1, math.ceil(cpus or _MOST_CPUS))
