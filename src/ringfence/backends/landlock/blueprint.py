"""The `landlock` blueprint: the seccomp filters, rlimits and path rules that its boxes share."""

from __future__ import annotations

import functools
import os
import resource

from ringfence.backends import direct, fork_server, scratch
from ringfence.backends.blueprint import Blueprint, PlanCache
from ringfence.backends.box import Box
from ringfence.backends.landlock import box, host
from ringfence.backends.landlock.installed import InstalledLayer
from ringfence.backends.landlock.path_rules import PathRules, SupervisorSettings
from ringfence.backends.meter import Limits
from ringfence.guest.supervisor import view
from ringfence.linux import cgroup_host, seccomp
from ringfence.linux.seccomp import supervised
from ringfence.plan import file_guard, python_files
from ringfence.plan.network_config import Needs
from ringfence.plan.python_files import PythonFiles
from ringfence.plan.system import Identity
from ringfence.policy import Policy, wanted_home
from ringfence.result import Denial

KEPT_ROOT = "uid 0 kept, with no capabilities"
_ROOM_FOR_FOLDERS = 256 << 10
_SUPERVISED = "landlock+supervisor"
_NETWORK = {"none": {"network": "supervisor"}, "proxy": {"network": "supervisor+proxy"}, "host": {}}


class LandlockBlueprint(Blueprint):
    backend = "landlock"
    confines_programs = True

    def __init__(
        self, isolation: direct.Isolation, parent: fork_server.ForkServer, python: PythonFiles
    ) -> None:
        self.isolation, access, network = isolation, isolation.access, isolation.network
        self.cwd = access.workspace or ""
        self.python = isolation.interpreter.executable
        self.has_host_paths = bool(access.grants)
        self.copies_files = bool(isolation.granted("overlay"))
        self.written_folders, self.watched = isolation.written_folders(), access.watched
        self.git_folder, self.protected_paths = access.git_folder, access.protected
        policy, version, groups = isolation.policy, host.require_landlock(), cgroup_host.find()
        other = host.other_user(policy, isolation.access, python.paths)
        ids = other or (os.geteuid(), os.getegid())
        self._user = Identity("sandbox" if other else direct.user_name(), ids, other, not ids[0])
        paced, have = policy.disk_rate is not None, groups.controllers
        processes = None if "pids" in have else policy.processes
        settings = SupervisorSettings(network, processes, version)
        self._path_rules = PathRules(policy, access, python, self._user, settings)
        self.holds_back = bool(self._path_rules.guard.written)
        self.held_checkout = self._path_rules.guard.checkout
        limits = Limits(policy.memory, policy.processes, policy.cpus, policy.disk, paced, have)
        self.enforced = isolation.limits_enforced() | self._mechanisms(have)
        self._source = box.Source(
            isolation,
            parent,
            self._path_rules,
            InstalledLayer(self._path_rules.shared_view),
            self._user,
            groups,
            limits,
            version,
            self._filters(version),
            _rlimits(policy),
        )
        self._python = python
        self._identities = [(path, _identity(path)) for path in _changing(python)]

    def start(self, expected: str) -> Box:
        return box.start(self._source, expected)

    def start_beside(self, other: Box) -> Box:
        return box.start(self._source, "", other)

    def retain(self) -> None:
        self._source.fork_server.hold()
        self._source.installed.retain()

    def retire(self) -> None:
        self._source.fork_server.drop()
        self._source.installed.retire()

    def is_current(self) -> bool:
        same = all(_identity(path) == identity for path, identity in self._identities)
        return same and self._python.is_current() and self._source.fork_server.alive

    def protected(self, path: str) -> bool:
        return self.isolation.access.protects(path)

    def explain(self, note: bytes) -> Denial | None:
        from ringfence.backends.explanation import explain

        return explain(note, self.isolation.policy, self.isolation.access.hidden)

    def describe(self) -> dict[str, list[str]]:
        words = {view.WRITE: "write", view.READ: "read", view.DEVICE: "device", 0: "withhold"}
        return self.isolation.describe() | {
            "user": [f"{self._user.name} ({self._user.inside[0]})"],
            "landlock": [
                f"{next(word for bit, word in words.items() if rights & bit == bit)} {path}"
                for path, rights in sorted(self._path_rules.rights.items())
            ],
            "seccomp": [f"{len(program) // 8} instructions" for program in self._source.seccomp],
        }

    def _mechanisms(self, controllers: frozenset[str]) -> dict[str, str]:
        policy = self.isolation.policy
        by_cgroup = {"memory": "memory", "processes": "pids", "cpus": "cpu"}
        optional = {
            "read_only": _SUPERVISED,
            "noexec": _SUPERVISED,
            "processes": "supervisor",
            **{name: "cgroup" for name, needed in by_cgroup.items() if needed in controllers},
            "non_root": KEPT_ROOT if self._user.is_root else "uid",
        }
        return {
            "files": _SUPERVISED,
            **_NETWORK[self.isolation.network.mode],
            **{name: how for name, how in optional.items() if getattr(policy, name)},
            # The confinement rests on these, so they hold even if the policy would do without.
            "drop_capabilities": "capset",
            "no_new_privileges": "prctl",
            "seccomp": "seccomp",
        }

    def _filters(self, version: int) -> tuple[bytes, ...]:
        """The seccomp program that hands calls to the supervisor, then the policy's own."""
        policy = self.isolation.policy
        others = ("getcwd",) * self.copies_files
        others = file_guard.FOR_PRIVATE_LAYER if self._path_rules.guard.has_layer else others
        ours = supervised.Host(version, bool(policy.devices), policy.noexec, policy.explain, others)
        own = seccomp.programs(policy.seccomp, noexec=policy.noexec)[1:]
        return _program(seccomp.machine(), ours), *own


_program = functools.cache(supervised.program)


def _rlimits(policy: Policy) -> list[tuple[int, int]]:
    disk = policy.disk
    return [
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_NOFILE, policy.open_files or -1),
        (resource.RLIMIT_STACK, policy.stack or -1),
        # A program that fills one file gets an error that it can handle, short of being killed.
        (resource.RLIMIT_FSIZE, disk - min(disk // 32, _ROOM_FOR_FOLDERS) if disk else -1),
    ]


def _changing(python: PythonFiles) -> list[str]:
    """What an upgrade or a new virtual environment replaces."""
    return [*python.paths, "/etc/ld.so.cache"]


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def prepare(policy: Policy, needs: Needs, plan_cache: PlanCache) -> Blueprint:
    host.require_landlock()
    cgroup_host.find()  # On v2 this may move us, which is simplest before we have children.
    scratch.parent()  # It has to exist to be withheld.
    parent = fork_server.obtain(policy, fork_server.LANDLOCK)
    profile = seccomp.programs(policy.seccomp, noexec=policy.noexec)
    homes = os.environ.get("HOME"), wanted_home(policy)  # Equal policies may differ in the second.
    isolation, key = direct.plan(policy, needs)
    python = python_files.of(parent.python)
    key = key, parent, python, profile, tuple(map(_identity, _changing(python))), homes
    return plan_cache.obtain(
        policy, needs, key, lambda: LandlockBlueprint(isolation, parent, python)
    )
