"""Planning for the back ends that give a sandbox its own mounts. It all runs in the caller.

`plan_isolation` turns a policy into an `Isolation`, which is plain data. `IsolatedBlueprint` works
out from that what is enforced and what a guest is told. Each back end adds how its boxes start.
"""

from __future__ import annotations

import functools
import marshal
import os
import resource
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ringfence.backends import fork_server, host, scratch
from ringfence.backends.blueprint import Blueprint, is_plain, shape
from ringfence.backends.meter import Limits
from ringfence.errors import Unavailable
from ringfence.guest import wire
from ringfence.linux import cgroup_host, landlock, seccomp
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import nearest, within
from ringfence.plan import layout, mount_tree, network_config, system
from ringfence.plan.network_config import Needs, NetworkConfig
from ringfence.policy import Policy, format_size
from ringfence.result import Denial

if TYPE_CHECKING:
    from ringfence.guest.supervisor.spec import SupervisorPlan
    from ringfence.plan.access import Access
    from ringfence.plan.image_root import ImageRoot
    from ringfence.plan.mount_supervisor import MountSupervisor
    from ringfence.plan.spec import IsolatedSpec, NativeOptions, NativeSpec

MAX_TMPFS = 1 << 30
_TMPFS_XATTRS = (6, 6)  # the first Linux whose tmpfs can be an overlay's upper layer
_NETWORK = {"none": {"network": "namespace"}, "proxy": {"network": "namespace+proxy"}, "host": {}}


class Isolation(NamedTuple):
    """A planned policy. Two boxes with equal ones can stand in for each other."""

    shape: tuple[object, ...]
    layout: layout.Layout
    user: system.Identity
    seccomp: tuple[bytes, ...]
    runtime: system.Runtime
    network: NetworkConfig
    lends: bool  # a second box may share the files of a first
    supervisor: bytes = b""  # the supervisor's plan, marshalled so that it can be hashed

    def without_runtime(self) -> tuple[object, ...]:
        """A cache key, for a back end that makes a new `runtime` each time it plans."""
        return tuple(part for part in self if part is not self.runtime)

    def supervised(self, supervision: MountSupervisor) -> Isolation:
        """With the supervisor added, if one is needed. `supervision.mounted()` was planned."""
        planned, plan = supervision.supervised(self.layout)
        return self._replace(layout=planned, seccomp=supervision.programs(), supervisor=plan)

    def carried(self) -> frozenset[str]:
        """The listeners to tunnel, where a guest can't hand their descriptors to the caller."""
        return network_config.carried(self.network, bool(self.layout.tools))


class PlainRuntime:
    """A `system.Runtime` for the back ends that have no fork server."""

    def __init__(self, python: system.Interpreter) -> None:
        self.python = python


def plan_isolation(
    policy: Policy,
    needs: Needs,
    user: system.Identity,
    access: Access,
    runtime: system.Runtime,
    *,
    disk: str | None = None,
    image_root: ImageRoot | None = None,
    var_temp: bool = False,
) -> Isolation:
    programs = seccomp.programs(policy.seccomp, noexec=policy.noexec, explain=policy.explain)
    network = network_config.plan(policy, needs)
    planned = layout.plan(
        policy, access, user, runtime, disk, network, needs.tools, image_root, var_temp=var_temp
    )
    return Isolation(shape(policy), planned, user, programs, runtime, network, needs.lends)


def refuse_kept_privilege(backend: str, policy: Policy) -> None:
    """For a back end that always drops capabilities and sets no_new_privs."""
    for name in ("drop_capabilities", "no_new_privileges"):
        if not getattr(policy, name):
            raise Unavailable(f"{name}: it is always on with {backend}; use native")


class IsolatedBlueprint(Blueprint):
    """The part of a blueprint that follows from an `Isolation` alone."""

    def __init__(
        self, policy: Policy, isolation: Isolation, disk: str | None, groups: cgroup_host.Cgroups
    ) -> None:
        """`disk` is the host's folder for scratch space, or None if that is a tmpfs."""
        if isolation.user.is_root and policy.processes and "pids" not in groups.controllers:
            raise Unavailable(
                "processes: only a cgroup can limit root's processes; keep non_root=True, or set "
                f"processes=None. {groups.fix}"
            )
        planned, version = isolation.layout, landlock.abi()
        self.policy = policy.replace(env={}, pass_env=(), secrets={})
        self.isolation, self.disk, self.groups = isolation, disk, groups
        self.landlock_abi = version if version >= landlock.OLDEST_USABLE else 0
        self.limits = Limits(
            policy.memory,
            policy.processes,
            policy.cpus,
            policy.disk,
            policy.disk_rate is not None,
            groups.controllers,
        )

        self.cwd = planned.cwd
        self.python = planned.python[-1] if planned.python else isolation.runtime.python.executable
        self.has_host_paths = not is_plain(policy)
        self.confines_programs = bool(self.landlock_abi)
        self.written_folders: list[str] = [
            step.source
            for step in planned.mounts
            if step.kind == "bind" and step.writable and step.source != disk
        ]
        self.watched, self.protected_paths = planned.watched, planned.protected
        self.git_folder, self.git_files = planned.git_folder, planned.git_files
        self.enforced = self._mechanisms()

        self._supervisor: SupervisorPlan | None = (
            marshal.loads(isolation.supervisor) if isolation.supervisor else None
        )
        if self._supervisor and self._supervisor["guards"]:
            if private := self._supervisor["private"]:
                self.holds_back, self.held_checkout = True, os.fsdecode(private["checkout"]) or None
        else:
            self.mounted_over = _mounted_over(planned.mounts, policy)
            self.masked_endpoints = {step.target for step in planned.mounts if step.endpoint}

        # An upgrade or a new virtual environment replaces these, and the plan is then out of date.
        changing = {*planned.python_files.paths, "/etc/ld.so.cache"}
        self._inodes = [(s.source, s.identity) for s in planned.mounts if s.source in changing]
        self._inodes += [(disk, mount_tree.identity(disk))] if disk else []

    @functools.cached_property
    def mounts(self) -> dict[str, Mount]:
        """The layout's mounts, by target."""
        return {step.target: step for step in self.isolation.layout.mounts}

    def explain(self, note: bytes) -> Denial | None:
        from ringfence.backends.explanation import explain

        if note.startswith(b"m"):
            # A write found its folder missing. In a folder of the host's, that is no denial.
            around = self.mounts.get(nearest(os.fsdecode(note[1:]), self.mounts))
            if around and around.kind in ("bind", "overlay", "pin"):
                return None
            note = b"w" + note[1:]
        return explain(note, self.policy, self.isolation.layout.hidden)

    def protected(self, path: str) -> bool:
        from ringfence.plan.protected import covers

        planned = self.isolation.layout
        return covers((*planned.protected, *planned.absent, *planned.hidden), self.cwd, path)

    def is_current(self) -> bool:
        for path, inode in self._inodes:
            try:
                found = os.stat(path)
            except OSError:
                return False
            if (found.st_dev, found.st_ino) != inode:
                return False
        return self.isolation.layout.python_files.is_current()

    def describe(self) -> dict[str, list[str]]:
        planned, user, network = self.isolation.layout, self.isolation.user, self.isolation.network
        outside = f", {user.switch[0]} on the host" if user.switch else ""
        return {
            "proxy's listeners": [
                *(f"*:{port}" for port in network.ports),
                *(f"localhost:{port}" for port in network.local_ports),
            ],
            "user": [f"{user.name} ({user.inside[0]}{outside})"],
            "mounts": [_describe(step) for step in planned.mounts if step.kind != "carry"],
            "landlock": [
                f"{'write' if access & landlock.WRITE_FILE else 'read'} {path}"
                for path, access in (planned.rules if self.landlock_abi else ())
            ],
            "seccomp": [f"{len(program) // 8} instructions" for program in self.isolation.seccomp],
            "environment": [f"{name}={value}" for name, value in planned.env],
        }

    def guest_spec(self) -> IsolatedSpec:
        """What every guest is told, whichever program has made its mounts."""
        policy, isolation, planned = self.policy, self.isolation, self.isolation.layout
        rlimits = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NOFILE: policy.open_files or -1,
            resource.RLIMIT_STACK: policy.stack or -1,
        }
        if policy.processes and "pids" not in self.groups.controllers:
            rlimits[resource.RLIMIT_NPROC] = policy.processes + 1  # One is the guest.
        if policy.disk and (self.disk or self.written_folders):
            # Between two samples of the monitor, one call could reserve the whole disk.
            rlimits[resource.RLIMIT_FSIZE] = policy.disk
        return {
            "host_user": isolation.user.switch,
            "landlock": self.landlock_abi,
            "rules": planned.rules,
            "seccomp": isolation.seccomp,
            "drop_capabilities": policy.drop_capabilities,
            "no_new_privileges": policy.no_new_privileges,
            "rlimits": list(rlimits.items()),
            "env": dict(planned.env),
            "cwd": planned.cwd,
            "network": isolation.network.mode,
            "ports": (isolation.network.ports, isolation.network.local_ports),
            "observed": seccomp.path_calls(os.uname().machine) if policy.explain else None,
            "supervisor": self._supervisor,
            "tools": planned.tools,
            "seed": planned.seed,
            "scripts": STAGE,
            "python": planned.python,
        }

    def replace_mechanisms(self, mechanisms: Mapping[str, str]) -> None:
        """Name other mechanisms in `enforced`, for those restrictions that the policy has."""
        self.enforced = {name: mechanisms.get(name, how) for name, how in self.enforced.items()}

    def _mechanisms(self) -> dict[str, str]:
        have = self.groups.controllers
        files = "namespace+landlock" if self.landlock_abi else "namespace"
        optional = {
            "read_only": files,
            "noexec": "mount",
            "memory": "cgroup" if "memory" in have else "monitor",
            "processes": "cgroup" if "pids" in have else "rlimit",
            "cpus": "cgroup" if "cpu" in have else "monitor",
            "disk": "monitor" if self.disk or self.written_folders else "tmpfs",
            "disk_rate": "monitor",
            "open_files": "rlimit",
            "stack": "rlimit",
            "non_root": "namespace",
            "drop_capabilities": "capset",
            "no_new_privileges": "prctl",
            "seccomp": "seccomp",
        }
        return {
            "files": files,
            **_NETWORK[self.isolation.network.mode],
            **{name: how for name, how in optional.items() if getattr(self.policy, name)},
        }


def _mounted_over(mounts: tuple[Mount, ...], policy: Policy) -> dict[str, tuple[int, int]]:
    """The files in granted folders whose mount falls off if the host replaces the file.

    That can't happen in an overlay.
    """
    kinds = {step.target: step.kind for step in mounts if step.kind in ("bind", "overlay")}
    granted = [os.path.realpath(p) for p in (policy.workspace, *policy.read, *policy.write) if p]
    return {
        step.target: step.identity
        for step in mounts
        if step.kind in ("mask", "pin") and step.identity and not step.folder
        if kinds.get(nearest(step.target, kinds)) == "bind"
        if any(within(step.target, folder) for folder in granted)
    }


def _describe(step: Mount) -> str:
    source = (
        step.source if step.kind not in ("text", "cover") and step.source != step.target else ""
    )
    notes = [
        source and f"from {source}",
        "writable" if step.writable else "",
        "noexec" if step.noexec else "",
        "id-mapped" if step.owner else "",
    ]
    return f"{step.kind} {step.target or '/'} {', '.join(filter(None, notes))}".rstrip()


# For native and gvisor, whose mounts are made by a child of our own fork server.


class ForkedPlan(NamedTuple):
    isolation: Isolation
    disk: str | None  # the host's folder for scratch space, or None if that is a tmpfs
    server: fork_server.ForkServer


def plan_forked(policy: Policy, needs: Needs, user: system.Identity, access: Access) -> ForkedPlan:
    disk = None if _fits_in_memory(policy) else scratch.parent()
    cgroup_host.find()  # On v2 this may move the caller, which is simplest before it has children.
    server = fork_server.obtain(policy)
    image_root = None
    if policy.image:
        from ringfence.plan.image_root import ImageRoot

        image_root = ImageRoot(policy, server)
    isolation = plan_isolation(
        policy, needs, user, access, server, disk=disk, image_root=image_root, var_temp=True
    )
    return ForkedPlan(isolation, disk, server)


def _fits_in_memory(policy: Policy) -> bool:
    """Whether scratch space can be a tmpfs.

    A tmpfs is quick and has a hard size, but its pages count as the sandbox's memory.
    """
    if policy.disk is None or policy.disk_rate is not None:
        return False
    has_overlay = policy.image or (policy.workspace and policy.workspace_mode == "overlay")
    if has_overlay and host.kernel() < _TMPFS_XATTRS:
        return False
    return policy.disk <= min(MAX_TMPFS, (policy.memory or 2 * MAX_TMPFS) // 2)


def forked_spec(
    blueprint: IsolatedBlueprint, labels: list[tuple[str, str]], shim: str = ""
) -> NativeSpec:
    """What a child of the fork server needs to build a box's root.

    `shim` is a module that the child then runs, in place of becoming the guest.
    """
    options: NativeOptions = {"shim": shim} if shim else {}
    isolation, size = blueprint.isolation, blueprint.policy.disk or 0
    mounts = isolation.layout.mounts
    return {
        **blueprint.guest_spec(),
        **options,
        "template": marshal.dumps([tuple(step) for step in mounts], wire.MARSHAL_VERSION),
        "mounts": [tuple(step) for step in mounts if step.fresh],
        "tmpfs": "" if blueprint.disk else f"mode=755,size={size},nr_inodes={size // 2048 + 256}",
        "user": isolation.user.inside,
        "lends": isolation.lends,
        "labels": labels,
    }


def describe_forked(blueprint: IsolatedBlueprint) -> dict[str, list[str]]:
    network = ", network" * (blueprint.isolation.network.mode != "host")
    return {
        "namespaces": [f"user, mount, pid, IPC, UTS, cgroup{network}"],
        "scratch space": [blueprint.disk or f"tmpfs of {format_size(blueprint.policy.disk or 0)}"],
    }
