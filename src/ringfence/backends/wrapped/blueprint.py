"""What every wrapper is asked for, before that is put in its own words."""

from __future__ import annotations

import os
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

from ringfence.backends import host, interpreter, launching, scratch
from ringfence.backends.blueprint import Blueprint, PlanCache, shape
from ringfence.backends.box import Box
from ringfence.backends.directories import Directories
from ringfence.backends.isolated import IsolatedBlueprint, Isolation
from ringfence.backends.wrapped import guest, shim  # noqa: F401  # Their bytecode gets cached.
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.errors import Unavailable
from ringfence.linux import cgroup_host, seccomp
from ringfence.linux.listeners import FIRST_FREE_PORT
from ringfence.linux.mounts import Mount
from ringfence.plan import layout, network_config, supervision, system
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import EXPLICIT_ADDRESS, Needs
from ringfence.plan.supervised import Supervision
from ringfence.policy import Policy

_REFUSED = ("namespaces are switched off", "AppArmor")


@dataclass
class JobSpecs:
    """One box's plan. The guest checks `terms` and what follows, whatever the wrapper says."""

    argv: list[str]
    cwd: str
    env: dict[str, str]
    files: list[bytes] = field(default_factory=list)  # for the wrapper, as descriptors
    stage: list[Mount] = field(default_factory=list)  # what a root caller hands to its user
    amendments: list[Mount] = field(default_factory=list)  # mounts that the shim adds
    tmpfs: list[str] = field(default_factory=list)  # those that count towards `disk`
    overrides: dict[str, Any] = field(default_factory=dict)  # of the guest's plan
    terms: dict[str, tuple[bool, bool]] = field(default_factory=dict)  # writable, noexec
    points: list[str] = field(default_factory=list)  # must be mount points
    shown: dict[str, tuple[int, int]] = field(default_factory=dict)  # must be this inode
    covered: dict[str, tuple[int, int]] = field(default_factory=dict)  # must not be
    patterns: dict[str, str] = field(default_factory=dict)  # may match only their path


class Runtime:
    def __init__(self, python: system.Interpreter) -> None:
        self.python = python


class WrappedBlueprint(IsolatedBlueprint):
    reaches_in: bool
    """The caller owns the sandbox's namespaces, so the shim can finish them."""
    can_supervise = False
    """Its programs see `native`'s layout, and the guest can read their memory."""
    binds_low_ports = False
    """The guest may listen on any port, with no capability."""

    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        super().__init__(policy, isolation, scratch.parent())
        self.program = program
        self.access = access
        self.copies_files = any(mode == "overlay" for _, mode in access.grants)
        for name in ("drop_capabilities", "no_new_privileges"):
            if not getattr(policy, name):
                raise Unavailable(f"{name}: it is always on with {self.backend}; use native")
        # RLIMIT_NPROC counts by user namespace. A setuid wrapper's would be root's, and would hide
        # the programs' open files from the monitor, so there the guest makes one.
        self._by_rlimit = self.enforced.get("processes") == "rlimit"
        self._makes_user_namespace = self._by_rlimit and not self.reaches_in
        if self._makes_user_namespace and host.namespace_fix().startswith(_REFUSED):
            raise Unavailable(
                f"processes: {self.backend} needs a cgroup or a user namespace to count them; use "
                f"the landlock back end. {self.groups.fix}"
            )
        low = [port for port in isolation.network_config.local_ports if port < FIRST_FREE_PORT]
        if low and not (self.reaches_in or self.binds_low_ports):
            raise Unavailable(
                f"allow_hosts: here {self.backend} can't listen on localhost:{low[0]}; "
                "use a port above 1023, or the native back end"
            )

    @staticmethod
    @abstractmethod
    def identity(policy: Policy) -> host.Identity: ...

    @abstractmethod
    def lay_directories(self, beside: Directories | None) -> Directories: ...

    @abstractmethod
    def specs(self, directories: Directories, beside: WrappedBox | None) -> JobSpecs: ...

    def mount_points(self, beside: WrappedBox) -> Any:
        """What a second box will leave in the folders of the first, if anything."""
        return None

    def stand_ins(self, directories: Directories) -> dict[str, str]:
        """The scratch folders that stand in for the host's own, by the path inside."""
        return {}

    def start(self, expected: str) -> Box:
        return WrappedBox(self, expected, None)

    def start_beside(self, other: Box) -> Box:
        assert isinstance(other, WrappedBox)
        return WrappedBox(self, "", other)

    def guest_command(self, package: str, beside: WrappedBox | None) -> list[str]:
        # A second box starts among hostile files, so no start-up hook may run before seccomp.
        return [
            self.python,
            *(["-I", "-S"] if beside else []),
            launching.script(package),
            "backends.wrapped.guest",
        ]

    def shim_command(self) -> list[str]:
        return launching.command("backends.wrapped.shim")

    def plan(
        self, directories: Directories, expected: str, beside: WrappedBox | None
    ) -> dict[str, Any]:
        """All that the shim and the guest are told."""
        policy, network = self.policy, self.isolation.network_config
        specs = self.specs(directories, beside)
        if network.mode == "proxy":
            specs.env |= self._proxy_variables()
        kinds = ["mnt", "pid", "ipc", *["net"] * (network.mode != "host")]
        kinds += ["user"] * (self._by_rlimit and not self._makes_user_namespace)
        seeds = bool(self.isolation.layout.seed and self.reaches_in and not beside)
        needy = {
            "allow_hosts": network.mode == "proxy",
            "noexec": policy.noexec,
            "read_only": seeds,
        }
        return {
            **self._guest_plan(),
            **vars(specs),
            "stage": [tuple(step) for step in specs.stage],
            "amendments": [tuple(step) for step in specs.amendments],
            "outside": {kind: os.stat(f"/proc/self/ns/{kind}").st_ino for kind in kinds},
            "privileged": host.is_privileged(),
            "reaches_in": self.reaches_in,
            "needs_reach": next((name for name, needs in needy.items() if needs), ""),
            "seed": seeds,
            "makes_user_namespace": self._makes_user_namespace,
            "stack": -1 if policy.stack is None else policy.stack,
            "preload": [] if beside else list(policy.preload),
            "boot_env": interpreter.variables(policy),
            "expected": expected,
            **specs.overrides,
        }

    def _proxy_variables(self) -> dict[str, str]:
        env = {"RINGFENCE_PROXY": EXPLICIT_ADDRESS}
        # Nothing can listen at the addresses that programs dial, so they have to be told.
        return (
            env
            if self.reaches_in or self.binds_low_ports
            else env | network_config.proxy_variables()
        )


def draw(
    kind: type[WrappedBlueprint], program: str, policy: Policy, needs: Needs, plan_cache: PlanCache
) -> Blueprint:
    host.require_kernel()
    user = kind.identity(policy)
    access = resolve_access(policy)
    programs = seccomp.programs(policy.seccomp, noexec=policy.noexec, explain=policy.explain)
    network = network_config.plan(policy, needs)
    cgroup_host.find()  # On v2 this may move us, which is simplest before we have children.
    runtime = Runtime(interpreter.describe(policy))
    supervised = Supervision(policy, access) if kind.can_supervise else None
    mounted = supervised.mounted() if supervised else supervision.masked(access)
    planned = layout.plan(policy, mounted, user, runtime, None, network, needs.tools)
    isolation = Isolation(shape(policy), planned, user, programs, runtime, network, needs.lends)
    isolation = supervised.added_to(isolation) if supervised else isolation
    key = isolation._replace(runtime=None), program, scratch.parent()  # type: ignore[arg-type]
    return plan_cache.obtain(policy, needs, key, lambda: kind(program, policy, isolation, access))
