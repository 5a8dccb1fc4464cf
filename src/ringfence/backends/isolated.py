"""What the back ends that give a sandbox its own mounts have in common."""

from __future__ import annotations

import marshal
import os
import resource
from typing import Any, NamedTuple

from ringfence.backends import host
from ringfence.backends.blueprint import CachedBlueprint, is_plain
from ringfence.backends.meter import Limits
from ringfence.errors import Unavailable
from ringfence.linux import cgroup_host, landlock, seccomp
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import nearest, within
from ringfence.plan import layout, mount_tree
from ringfence.plan.network_config import NetworkConfig
from ringfence.plan.protected import covers
from ringfence.policy import Policy
from ringfence.result import Denial

_NETWORK = {"none": {"network": "namespace"}, "proxy": {"network": "namespace+proxy"}, "host": {}}


class Isolation(NamedTuple):
    """Two sandboxes with equal walls can stand in for each other."""

    shape: tuple[object, ...]
    layout: layout.Layout
    user: host.Identity
    seccomp: tuple[bytes, ...]
    runtime: layout.Runtime
    network_config: NetworkConfig
    lends: bool
    supervisor: bytes = b""  # its plan, marshalled


class IsolatedBlueprint(CachedBlueprint):
    def __init__(self, policy: Policy, isolation: Isolation, disk: str | None) -> None:
        """`disk` is the host folder for scratch space, if that isn't to be a tmpfs."""
        self.isolation = isolation
        self.cwd = isolation.layout.cwd
        self.python = (
            isolation.layout.python[-1]
            if isolation.layout.python
            else isolation.runtime.python.executable
        )
        self.has_host_paths = not is_plain(policy)
        self.policy = policy.replace(env={}, pass_env=(), secrets={})
        self.groups = self.find_groups()
        version = landlock.abi()
        self._landlock = version if version >= landlock.OLDEST_USABLE else 0
        mounts = [step for step in isolation.layout.mounts if step.source != disk]
        self._written = [step.source for step in mounts if step.kind == "bind" and step.writable]
        self.written_folders, self.watched = self._written, isolation.layout.watched
        self.git_folder, self.protected_paths = (
            isolation.layout.git_folder,
            isolation.layout.protected,
        )
        self._supervisor = marshal.loads(isolation.supervisor) if isolation.supervisor else None
        if self._supervisor and self._supervisor["guards"]:
            if private := self._supervisor["private"]:
                self.holds_back, self.held_checkout = True, os.fsdecode(private["checkout"]) or None
        else:
            self.mounted_over = _mounted_over(isolation.layout.mounts, policy)
        self.git_files = isolation.layout.git_files
        self._disk = disk
        if isolation.user.is_root and policy.processes and "pids" not in self.groups.controllers:
            raise Unavailable(
                "processes: only a cgroup can limit root's processes; keep non_root=True, or set "
                f"processes=None. {self.groups.fix}"
            )
        self.enforced = self._mechanisms()
        self.confines_programs = bool(self._landlock)
        self.limits = Limits(
            policy.memory,
            policy.processes,
            policy.cpus,
            policy.disk,
            policy.disk_rate is not None,
            self.groups.controllers,
        )
        # What an upgrade or a new virtual environment replaces, and so must be looked at again.
        changing = {*isolation.layout.python_files.paths, "/etc/ld.so.cache"}
        self._watched = [
            (s.source, s.identity) for s in isolation.layout.mounts if s.source in changing
        ]
        self._watched += [(disk, mount_tree.identity(disk))] if disk else []

    def find_groups(self) -> cgroup_host.Cgroups:
        return cgroup_host.find()

    def explain(self, note: bytes) -> Denial | None:
        from ringfence.backends.explanation import explain

        if note.startswith(b"m"):
            # A missing folder is the host's own lack, unless it is missing from scratch space.
            kinds = {step.target: step.kind for step in self.isolation.layout.mounts}
            if kinds.get(nearest(os.fsdecode(note[1:]), kinds)) in ("bind", "overlay", "pin"):
                return None
            note = b"w" + note[1:]
        return explain(note, self.policy, self.isolation.layout.hidden)

    def protected(self, path: str) -> bool:
        layout = self.isolation.layout
        return covers((*layout.protected, *layout.absent, *layout.hidden), self.cwd, path)

    def is_current(self) -> bool:
        for path, identity in self._watched:
            try:
                found = os.stat(path)
            except OSError:
                return False
            if (found.st_dev, found.st_ino) != identity:
                return False
        return self.isolation.layout.python_files.is_current()

    def _description(self) -> dict[str, list[str]]:
        user, network = self.isolation.user, self.isolation.network_config
        outside = f", {user.switch[0]} on the host" if user.switch else ""
        return {
            "proxy's listeners": [
                *(f"*:{port}" for port in network.ports),
                *(f"localhost:{port}" for port in network.local_ports),
            ],
            "user": [f"{user.name} ({user.inside[0]}{outside})"],
            "mounts": [
                _describe(step) for step in self.isolation.layout.mounts if step.kind != "carry"
            ],
            "landlock": [
                f"{'write' if access & landlock.WRITE_FILE else 'read'} {path}"
                for path, access in self.isolation.layout.rules * bool(self._landlock)
            ],
            "seccomp": [f"{len(program) // 8} instructions" for program in self.isolation.seccomp],
            "environment": [f"{name}={value}" for name, value in self.isolation.layout.env],
        }

    def _mechanisms(self) -> dict[str, str]:
        policy, have = self.policy, self.groups.controllers
        on_disk = self._disk or self._written
        files = "namespace+landlock" if self._landlock else "namespace"
        return {
            "files": files,
            **_NETWORK[self.isolation.network_config.mode],
            **({"read_only": files} if policy.read_only else {}),
            **({"noexec": "mount"} if policy.noexec else {}),
            **{
                name: mechanism
                for name, mechanism in {
                    "memory": "cgroup" if "memory" in have else "monitor",
                    "processes": "cgroup" if "pids" in have else "rlimit",
                    "cpus": "cgroup" if "cpu" in have else "monitor",
                    "disk": "monitor" if on_disk else "tmpfs",
                    "disk_rate": "monitor",
                    "open_files": "rlimit",
                    "stack": "rlimit",
                    "non_root": "namespace",
                    "drop_capabilities": "capset",
                    "no_new_privileges": "prctl",
                    "seccomp": "seccomp",
                }.items()
                if getattr(policy, name)
            },
        }

    def _guest_plan(self) -> dict[str, Any]:
        """What the guest needs once its mounts stand."""
        policy, isolation = self.policy, self.isolation
        rlimits = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NOFILE: policy.open_files or -1,
            resource.RLIMIT_STACK: policy.stack or -1,
        }
        if policy.processes and "pids" not in self.groups.controllers:
            rlimits[resource.RLIMIT_NPROC] = policy.processes + 1  # One is the guest.
        if policy.disk and (self._disk or self._written):
            # Between two looks of the monitor, one call could reserve the whole disk.
            rlimits[resource.RLIMIT_FSIZE] = policy.disk
        return {
            "host_user": isolation.user.switch,
            "landlock": self._landlock,
            "rules": isolation.layout.rules,
            "seccomp": isolation.seccomp,
            "drop_capabilities": policy.drop_capabilities,
            "no_new_privileges": policy.no_new_privileges,
            "rlimits": list(rlimits.items()),
            "env": dict(isolation.layout.env),
            "cwd": isolation.layout.cwd,
            "network": isolation.network_config.mode,
            "ports": (isolation.network_config.ports, isolation.network_config.local_ports),
            "observed": seccomp.path_calls(os.uname().machine) if policy.explain else None,
            "supervisor": self._supervisor,
            "tools": isolation.layout.tools,
            "seed": isolation.layout.seed,
            "scripts": STAGE,
            "python": isolation.layout.python,
        }


def _mounted_over(mounts: tuple[Mount, ...], policy: Policy) -> dict[str, tuple[int, int]]:
    """The files in granted folders that have a mount on them. In an overlay, one can't fall off."""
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
