"""What every monitor is asked for, before that is put in its own words."""

from __future__ import annotations

import math
import os
import resource
import stat
import time
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

from ringfence.backends import host, interpreter, launching
from ringfence.backends.box import Box
from ringfence.backends.directories import Directories
from ringfence.backends.isolated import Isolation
from ringfence.backends.vm import (
    kernels,
    supervisor,  # noqa: F401  # Its bytecode gets cached.
)
from ringfence.backends.vm.box import MachineBox
from ringfence.backends.vm.initramfs import Boot
from ringfence.backends.vm.views import VIEW, Filesystem, Views
from ringfence.backends.wrapped.blueprint import JobSpecs
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.backends.wrapped.mounted import MountedBlueprint
from ringfence.backends.wrapped.translation import own_folder
from ringfence.errors import Unavailable
from ringfence.linux import landlock, seccomp
from ringfence.linux.mounts import Mount
from ringfence.plan import system
from ringfence.plan.access import Access
from ringfence.policy import Policy

MAX_TMPFS = 1 << 30
_UNLIMITED_MEMORY = 2 << 30  # what `memory=None` gets
_OWN_MEMORY = 152 << 20  # for the machine's kernel and the guest
_LEAST_MEMORY = 512 << 20
_MONITOR_MEMORY = 512 << 20
_MONITOR_TASKS = 256
_ENTROPY = 64


class Monitor(NamedTuple):
    """How to start one."""

    argv: list[str]
    mounts: list[Mount]  # what it needs beside the system's programs; devices are for writing
    opened: list[str]  # paths among those, which it gets as descriptors


class MachineBlueprint(MountedBlueprint):
    reaches_in = True
    starts_slowly = True
    modules: ClassVar[tuple[str, ...]]
    """Those that the machine's kernel must have."""

    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        _refuse_special_files(self.backend, access)
        super().__init__(program, policy, isolation, access)
        self.views = Views(self.isolation, access)
        self.confines_programs = True
        self.tmpfs = min(policy.disk or MAX_TMPFS, MAX_TMPFS)
        self.memory = _round_up((policy.memory or _UNLIMITED_MEMORY) + self.tmpfs + _OWN_MEMORY)
        """The machine's."""
        self.limits = self.limits._replace(
            memory=self.memory + _MONITOR_MEMORY,
            processes=_MONITOR_TASKS,
            cpus=policy.cpus and 1.25 * policy.cpus + 0.5,
        )
        self.boot = boot_for(policy, isolation.runtime.python.executable, self.modules)

    @abstractmethod
    def monitor(self, hurried: bool) -> Monitor:
        """If `hurried`, it must not wait for anything slow to be made."""

    @abstractmethod
    def shares(self) -> list[Filesystem]:
        """How the machine mounts the view at `launcher.vm.isolation`'s `CACHED` and `LIVE`."""

    def start(self, expected: str) -> Box:
        return MachineBox(self, expected, None)

    def start_beside(self, other: Box) -> Box:
        assert isinstance(other, MachineBox)
        return MachineBox(self, "", other)

    def lay_directories(self, beside: Directories | None) -> Directories:
        directories = super().lay_directories(beside)
        for step in self.views.own.values():
            if not os.path.lexists(path := own_folder(step, directories)):
                os.mkdir(path)
                os.chown(path, *self.isolation.user.switch or (-1, -1))
        return directories

    def specs(self, directories: Directories, beside: WrappedBox | None) -> JobSpecs:
        return JobSpecs([], self.cwd, dict(self.isolation.layout.env))

    def shim_command(self) -> list[str]:
        return launching.command("backends.vm.supervisor")

    def plan(
        self, directories: Directories, expected: str, beside: WrappedBox | None
    ) -> dict[str, Any]:
        """All that the keeper is told."""
        plan = keeper_plan(self.monitor(hurried=bool(beside)), self.isolation.user)
        plan["rules"].append((VIEW, landlock.WRITE))
        first = beside.blueprint.views if isinstance(beside, MachineBox) else None
        return plan | {
            **self.views.outer(directories, first),
            "file_size": self.policy.disk,
            "cwd": self.cwd,
            "boot_env": self.boot.env,
        }

    def machine_plan(self, directories: Directories, expected: str) -> dict[str, Any]:
        """All that the machine's init is told."""
        policy, plan = self.policy, self._guest_plan()
        return plan | {
            **self.views.inner(directories, self.shares(), self.tmpfs),
            "rlimits": [pair for pair in plan["rlimits"] if pair[0] != resource.RLIMIT_NPROC],
            "limits": (policy.memory, policy.processes, policy.cpus),
            "user": self.isolation.user.inside,
            "landlock": True,
            "preload": list(policy.preload),
            "expected": expected,
            "entropy": os.urandom(_ENTROPY),
            "time": time.time_ns(),
        }

    def _mechanisms(self) -> dict[str, str]:
        ours = dict.fromkeys(("memory", "processes", "cpus"), "cgroup")
        ours |= dict.fromkeys(("files", "read_only"), "vm+namespace")
        ours["network"] = "vm+proxy" if self.isolation.network_config.mode == "proxy" else "vm"
        return {name: ours.get(name, how) for name, how in super()._mechanisms().items()}


def boot_for(policy: Policy, python: str, modules: tuple[str, ...]) -> Boot:
    kernel = kernels.current()
    if missing := next(filter(kernel.lacks, modules), None):
        raise Unavailable(
            f"backend: the kernel {kernel.release} has no {missing}; give `ringfence image vm` "
            "a generic kernel, and not a cloud one"
        )
    return Boot(kernel, modules, python, interpreter.variables(policy), policy.stack)


def keeper_plan(monitor: Monitor, user: host.Identity) -> dict[str, Any]:
    """For a monitor that is shown none of the host's files but its own."""
    mounts = [*monitor.mounts, Mount("proc", "/proc", fresh=True)]
    for path in filter(os.path.isdir, system.PROGRAMS):
        real = os.path.realpath(path)
        mounts.append(Mount("bind" if real == path else "link", path, real))
    mounts += [Mount("mask", path) for path in system.NOT_PROGRAMS if os.path.isdir(path)]
    if os.path.isfile(cache := "/etc/ld.so.cache"):
        mounts.append(Mount("copy", cache, cache, folder=False))
    for path in ("/dev/null", "/dev/urandom"):
        mounts.append(Mount("device", path, path, writable=True, folder=False))
    return {
        "argv": monitor.argv,
        "opened": monitor.opened,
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


def _refuse_special_files(backend: str, access: Access) -> None:
    for path, mode in access.grants:
        if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
            field = "read" if mode == "read" else "write"
            raise Unavailable(f"{field}: {backend} can share only files and folders, not {path}")


def _round_up(memory: int) -> int:
    """Each size has a snapshot of its own, so there are few."""
    if memory > 4 << 30:
        return math.ceil(memory / (1 << 30)) << 30
    return max(_LEAST_MEMORY, 1 << (memory - 1).bit_length())
