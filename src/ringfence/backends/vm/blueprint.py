"""Plans a sandbox that is a virtual machine, in the caller. The monitor is QEMU or Firecracker.

Each box has two plans: one for the host process that confines the monitor, and one for the
machine's init. `views.py` splits the policy's layout between them.
"""

from __future__ import annotations

import math
import os
import resource
import stat
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringfence.backends import host, interpreter, isolated, scratch
from ringfence.backends.blueprint import Blueprint, PlanCache
from ringfence.backends.box import Box
from ringfence.backends.directories import Directories
from ringfence.backends.isolated import IsolatedBlueprint, Isolation
from ringfence.backends.vm import (
    box,
    kernels,
    supervisor,  # noqa: F401  # Its bytecode gets cached.
)
from ringfence.backends.vm.initramfs import Boot
from ringfence.backends.vm.monitor import MachineNeeds, Monitor
from ringfence.backends.vm.views import Views
from ringfence.backends.wrapped import mounted, planning
from ringfence.backends.wrapped.planning import FirstBox
from ringfence.errors import Unavailable
from ringfence.linux import cgroup_host
from ringfence.linux.mounts import Mount
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy, format_size

if TYPE_CHECKING:
    from ringfence.plan.spec import MachineSpec

MAX_TMPFS = 1 << 30
_UNLIMITED_MEMORY = 2 << 30  # what `memory=None` gets
_OWN_MEMORY = 152 << 20  # for the machine's kernel and the guest
_LEAST_MEMORY = 512 << 20
_MONITOR_MEMORY = 512 << 20
_MONITOR_TASKS = 256
_ENTROPY = 64  # bytes; machines restored from one snapshot would share their random numbers


def prepare(
    kind: type[Monitor], program: str, policy: Policy, needs: Needs, plan_cache: PlanCache
) -> Blueprint:
    if policy.image:
        # The policy is first planned with no image, so that a host that can't run the machine is
        # refused before the image is fetched.
        plain = prepare(kind, program, policy.replace(image=None), needs, plan_cache)
        assert isinstance(plain, MachineBlueprint)
        isolation, access = _plan_image(policy, needs, plain.isolation)
    elif known := plan_cache.recall(policy, needs):
        return known
    else:
        host.require_kernel()
        user, access = host.identity(policy.non_root), resolve_access(policy)
        isolation = planning.plan_wrapped(policy, needs, user, access)
    key = isolation.without_runtime(), program, scratch.parent()
    return plan_cache.obtain(
        policy, needs, key, lambda: MachineBlueprint(kind, program, policy, isolation, access)
    )


def _plan_image(policy: Policy, needs: Needs, plain: Isolation) -> tuple[Isolation, Access]:
    from ringfence.plan.image_root import ImageRoot

    access, image_root = resolve_access(policy), ImageRoot(policy, plain.runtime)
    isolation = isolated.plan_isolation(
        policy, needs, plain.user, access, plain.runtime, image_root=image_root
    )
    planned = isolation.layout
    mounts = tuple(_image_mounts(planned.mounts, image_root.image.root))
    workspace = next(step for step in mounts if step.target == planned.cwd)
    if workspace.kind == "overlay":
        access = access._replace(workspace=workspace.source)
    return isolation._replace(layout=planned._replace(mounts=mounts)), access


def _image_mounts(mounts: tuple[Mount, ...], root: str) -> Iterator[Mount]:
    """The image's working folder becomes a copy, whose changes the host can see."""
    for step in mounts:
        if step.kind == "overlay" and step.optional:
            yield step._replace(kind="bind", writable=False)
        elif step.kind == "workdir" and os.path.isdir(root + step.target):
            yield step._replace(kind="overlay", source=root + step.target)
        elif step.kind == "workdir":
            yield step._replace(kind="scratch", source="workspace")
        elif step.kind != "carry":
            yield step


class MachineBlueprint(IsolatedBlueprint):
    starts_slowly = True

    def __init__(
        self,
        kind: type[Monitor],
        program: str,
        policy: Policy,
        isolation: Isolation,
        access: Access,
    ) -> None:
        _refuse_special_files(kind.backend, access)
        super().__init__(policy, mounted.adapt(isolation), scratch.parent(), cgroup_host.find())
        isolated.refuse_kept_privilege(kind.backend, policy)
        self.backend, self.confines_programs = kind.backend, True
        self.copies_files = planning.copies_files(access)
        self.replace_mechanisms(
            {
                **dict.fromkeys(("memory", "processes", "cpus"), "cgroup"),
                **dict.fromkeys(("files", "read_only"), "vm+namespace"),
                "network": "vm+proxy" if isolation.network.mode == "proxy" else "vm",
            }
        )
        self._access, self._views = access, Views(self.isolation, access)
        self._tmpfs = min(policy.disk or MAX_TMPFS, MAX_TMPFS)
        memory = _round_up((policy.memory or _UNLIMITED_MEMORY) + self._tmpfs + _OWN_MEMORY)
        # These hold the monitor, on the host. The machine's init applies the policy's own.
        self.limits = self.limits._replace(
            memory=memory + _MONITOR_MEMORY,
            processes=_MONITOR_TASKS,
            cpus=policy.cpus and 1.25 * policy.cpus + 0.5,
        )
        boot = boot_for(policy, isolation.runtime.python.executable, kind.modules)
        self._monitor = kind(program, MachineNeeds(boot, memory, policy.cpus, isolation.user))

    def start(self, expected: str) -> Box:
        return self._start(expected, None)

    def start_beside(self, other: Box) -> Box:
        return self._start("", FirstBox.of(other))

    def _start(self, expected: str, first: FirstBox | None) -> Box:
        first_views = None
        if first:
            assert isinstance(first.blueprint, MachineBlueprint)
            first_views = first.blueprint._views
        with mounted.new_folders(self, self._access, first) as folders:
            directories = folders.directories
            self._make_own_folders(directories)
            view = self._views.on_host(directories, first_views, self.policy.disk)
            monitor = self._monitor.plan(view, directories, hurried=first is not None)
            return box.start(
                planning.launch(self, monitor.module, monitor.plan, self.cwd, folders),
                self._machine_spec(directories, expected),
                self.isolation.carried(),
                monitor.jail,
            )

    def describe(self) -> dict[str, list[str]]:
        return {
            "machine": self._monitor.describe(),
            "scratch space": [f"{self.disk}, and a tmpfs of {format_size(self._tmpfs)} inside"],
            **super().describe(),
        }

    def _make_own_folders(self, directories: Directories) -> None:
        for step in self._views.own.values():
            if not os.path.lexists(path := mounted.own_folder(step, directories)):
                os.mkdir(path)
                os.chown(path, *self.isolation.user.switch or (-1, -1))

    def _machine_spec(self, directories: Directories, expected: str) -> MachineSpec:
        """All that the machine's init is told."""
        policy, usual = self.policy, self.guest_spec()
        root = self._views.in_machine(directories, self._monitor.shares, self._tmpfs)
        return {
            **usual,
            "filesystems": root.filesystems,
            "inner": [tuple(step) for step in root.mounts],
            "read_only_last": root.read_only_last,
            "seed": root.seed,
            "rlimits": [pair for pair in usual["rlimits"] if pair[0] != resource.RLIMIT_NPROC],
            "limits": (policy.memory, policy.processes, policy.cpus),
            "user": self.isolation.user.inside,
            "landlock": True,  # The guest finds out its own kernel's version.
            "preload": list(policy.preload),
            "expected": expected,
            "entropy": os.urandom(_ENTROPY),
            "time": time.time_ns(),
        }


def boot_for(policy: Policy, python: str, modules: tuple[str, ...]) -> Boot:
    kernel = kernels.current()
    if missing := next(filter(kernel.lacks, modules), None):
        raise Unavailable(
            f"backend: the kernel {kernel.release} has no {missing}; give `ringfence image vm` "
            "a generic kernel, and not a cloud one"
        )
    return Boot(kernel, modules, python, interpreter.variables(policy), policy.stack)


def _refuse_special_files(backend: str, access: Access) -> None:
    for path, mode in access.grants:
        if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
            field = "read" if mode == "read" else "write"
            raise Unavailable(f"{field}: {backend} can share only files and folders, not {path}")


def _round_up(memory: int) -> int:
    """Each size of machine needs a snapshot of its own, so there are few sizes."""
    if memory > 4 << 30:
        return math.ceil(memory / (1 << 30)) << 30
    return max(_LEAST_MEMORY, 1 << (memory - 1).bit_length())
