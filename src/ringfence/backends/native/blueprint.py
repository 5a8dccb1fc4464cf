"""Turns a policy into all that the launcher needs, and remembers the result."""

from __future__ import annotations

import marshal
import operator
import os
import resource
import threading
from typing import Any, NamedTuple

from ringfence.backends import scratch, spawner, wiring
from ringfence.backends.access import resolve_access, within
from ringfence.backends.base import Blueprint, Box
from ringfence.backends.meter import Limits
from ringfence.backends.native import host, layout
from ringfence.backends.native.box import NativeBox, Source
from ringfence.backends.protected import is_protected
from ringfence.backends.wiring import Needs
from ringfence.errors import Unavailable
from ringfence.guest import wire
from ringfence.linux import cgroup, landlock, seccomp
from ringfence.linux.mounts import STAGE, Mount
from ringfence.policy import Policy, format_size
from ringfence.result import Denial

REMEMBERED = 32
MAX_TMPFS = 1 << 30
_TMPFS_XATTRS = (6, 6)  # An overlay needs them in its upper layer.

_NETWORK = {"none": {"network": "namespace"}, "proxy": {"network": "namespace+proxy"}, "host": {}}
_PRIVILEGE = ("non_root", "drop_capabilities", "no_new_privileges")
_SHAPING = (
    *_PRIVILEGE,
    *("read_only", "noexec", "memory", "disk", "processes", "open_files", "stack", "cpus"),
    *("disk_rate", "python", "preload", "explain"),
)
_shape = operator.attrgetter(*_SHAPING)


class Wall(NamedTuple):
    """Two sandboxes with equal walls can stand in for each other."""

    shape: tuple[object, ...]
    layout: layout.Layout
    user: host.Identity
    seccomp: tuple[bytes, ...]
    spawner: spawner.Spawner
    wiring: wiring.Wiring
    lends: bool


class NativeBlueprint(Blueprint):
    backend = "native"

    def __init__(self, policy: Policy, wall: Wall, disk: str | None) -> None:
        self.wall = wall
        self.cwd = wall.layout.cwd
        self.python = wall.spawner.python.executable
        self.has_host_paths = not _is_plain(policy)
        self._policy = policy.replace(env={}, pass_env=(), secrets={})
        self._groups = cgroup.find()
        version = landlock.abi()
        self._landlock = version if version >= landlock.OLDEST_USABLE else 0
        mounts = [step for step in wall.layout.mounts if step.source != disk]
        self._written = [step.source for step in mounts if step.kind == "bind" and step.writable]
        self.written_folders, self.watched = self._written, wall.layout.watched
        self._disk = disk
        if wall.user.is_root and policy.processes and "pids" not in self._groups.controllers:
            raise Unavailable(
                "processes: only a cgroup can limit root's processes; keep non_root=True, or set "
                f"processes=None. {self._groups.fix}"
            )
        self.enforced = self._mechanisms()
        self.confines_programs = bool(self._landlock)
        limits = Limits(
            policy.memory,
            policy.processes,
            policy.cpus,
            policy.disk,
            policy.disk_rate is not None,
            self._groups.controllers,
        )
        self._source = Source(wall.spawner, self._plan(), self._groups, limits, disk, self._written)
        # What an upgrade or a new virtual environment replaces, and so must be looked at again.
        changing = {*wall.spawner.python_paths, "/etc/ld.so.cache", disk}
        self._watched = [(s.source, s.identity) for s in wall.layout.mounts if s.source in changing]

    def start(self, expected: str) -> Box:
        return NativeBox(self._source, expected)

    def start_beside(self, other: Box) -> Box:
        assert isinstance(other, NativeBox)
        return NativeBox(self._source, "", other)

    def explain(self, note: bytes) -> Denial | None:
        from ringfence.backends.explanation import explain

        policy = self._policy
        return explain(note, policy, self.wall.layout.hidden) if policy.explain else None

    def protected(self, path: str) -> bool:
        whole = f"{self.cwd}/{path}"
        known = self.wall.layout.protected
        return is_protected(path) or any(within(whole, p) or within(p, whole) for p in known)

    def retain(self) -> None:
        self._source.retain()

    def retire(self) -> None:
        self._source.retire()

    def is_current(self) -> bool:
        for path, identity in self._watched:
            try:
                found = os.stat(path)
            except OSError:
                return False
            if (found.st_dev, found.st_ino) != identity:
                return False
        return self.wall.spawner.alive

    def describe(self) -> dict[str, list[str]]:
        user, disk = self.wall.user, self._policy.disk
        network = self.wall.wiring
        outside = f", {user.switch[0]} on the host" if user.switch else ""
        return {
            "namespaces": [
                f"user, mount, pid, IPC, UTS, cgroup{', network' * (network.mode != 'host')}"
            ],
            "proxy's listeners": [
                *(f"*:{port}" for port in network.ports),
                *(f"localhost:{port}" for port in network.local_ports),
            ],
            "user": [f"{user.name} ({user.inside[0]}{outside})"],
            "scratch space": [self._disk or f"tmpfs of {format_size(disk or 0)}"],
            "mounts": [_describe(step) for step in self.wall.layout.mounts],
            "landlock": [
                f"{'write' if access & landlock.WRITE_FILE else 'read'} {path}"
                for path, access in self.wall.layout.rules * bool(self._landlock)
            ],
            "seccomp": [f"{len(program) // 8} instructions" for program in self.wall.seccomp],
            "environment": [f"{name}={value}" for name, value in self.wall.layout.env],
        }

    def _mechanisms(self) -> dict[str, str]:
        policy, have = self._policy, self._groups.controllers
        on_disk = self._disk or self._written
        files = "namespace+landlock" if self._landlock else "namespace"
        return {
            "files": files,
            **_NETWORK[self.wall.wiring.mode],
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

    def _plan(self) -> dict[str, Any]:
        policy, wall = self._policy, self.wall
        rlimits = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NOFILE: policy.open_files or -1,
            resource.RLIMIT_STACK: policy.stack or -1,
        }
        if policy.processes and "pids" not in self._groups.controllers:
            rlimits[resource.RLIMIT_NPROC] = policy.processes + 1  # One is the guest.
        if policy.disk and (self._disk or self._written):
            # Between two looks of the monitor, one call could reserve the whole disk.
            rlimits[resource.RLIMIT_FSIZE] = policy.disk
        size = policy.disk or 0
        template = [tuple(step) for step in wall.layout.mounts]
        return {
            "template": marshal.dumps(template, wire.MARSHAL_VERSION),
            "mounts": [tuple(step) for step in wall.layout.mounts if step.fresh],
            "tmpfs": "" if self._disk else f"mode=755,size={size},nr_inodes={size // 2048 + 256}",
            "user": wall.user.inside,
            "host_user": wall.user.switch,
            "landlock": self._landlock,
            "rules": wall.layout.rules,
            "seccomp": wall.seccomp,
            "drop_capabilities": policy.drop_capabilities,
            "no_new_privileges": policy.no_new_privileges,
            "rlimits": list(rlimits.items()),
            "env": dict(wall.layout.env),
            "cwd": wall.layout.cwd,
            "network": wall.wiring.mode,
            "ports": (wall.wiring.ports, wall.wiring.local_ports),
            "observed": seccomp.rules.path_calls(os.uname().machine) if policy.explain else None,
            "tools": wall.layout.tools,
            "lends": wall.lends,
            "own folders": layout.own_folders(wall.layout.mounts),
            "seed": wall.layout.seed,
            "layer": wall.layout.layer,
            "scripts": STAGE,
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
    return f"{step.kind} {step.target} {', '.join(filter(None, notes))}".rstrip()


def _is_plain(policy: Policy) -> bool:
    """Whether it names nothing on the host, so that its wall needn't be planned each time."""
    named = policy.workspace or policy.read or policy.write or policy.hide or policy.devices
    return not named and policy.seccomp == "default"


def _fits_in_memory(policy: Policy) -> bool:
    """A tmpfs is quick and has a hard size, but its pages are memory until the monitor looks."""
    if policy.disk is None or policy.disk_rate is not None:
        return False
    if policy.workspace and policy.workspace_mode == "overlay" and host.kernel() < _TMPFS_XATTRS:
        return False
    return policy.disk <= min(MAX_TMPFS, (policy.memory or 2 * MAX_TMPFS) // 2)


_by_wall: dict[Wall, NativeBlueprint] = {}
_plain: dict[object, NativeBlueprint] = {}
_guard = threading.Lock()


def _plain_key(policy: Policy, needs: Needs) -> object:
    return _shape(policy), os.geteuid(), os.environ.get("HOME"), wiring.plan(policy, needs), needs


def recall(policy: Policy, needs: Needs) -> Blueprint | None:
    known = _plain.get(_plain_key(policy, needs)) if _is_plain(policy) else None
    return known if known and known.is_current() else None


def draw(policy: Policy, needs: Needs) -> Blueprint:
    if known := recall(policy, needs):
        return known
    user = host.identity(policy.non_root)
    disk = None if _fits_in_memory(policy) else scratch.parent()
    access = resolve_access(policy)
    programs = seccomp.programs(policy.seccomp, noexec=policy.noexec, explain=policy.explain)
    network = wiring.plan(policy, needs)
    cgroup.find()  # On v2 this may move us, which is simplest before we have children.
    source = spawner.obtain(policy)
    wall = Wall(
        _shape(policy),
        layout.plan(policy, access, user, source, disk, network, needs.tools),
        user,
        programs,
        source,
        network,
        needs.lends,
    )
    with _guard:
        blueprint = _by_wall.pop(wall, None) or NativeBlueprint(policy, wall, disk)
        _by_wall[wall] = blueprint
        if _is_plain(policy):
            _plain[_plain_key(policy, needs)] = blueprint
        for table in (_by_wall, _plain):
            if len(table) > REMEMBERED:
                del table[next(iter(table))]  # type: ignore[arg-type]
    return blueprint


def _forget_in_child() -> None:
    global _guard
    _guard = threading.Lock()
    _by_wall.clear()
    _plain.clear()


os.register_at_fork(after_in_child=_forget_in_child)
