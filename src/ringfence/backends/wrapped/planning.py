"""Planning for the back ends whose namespaces are made by another program, the wrapper.

The wrappers are bubblewrap, firejail and a container engine. A back end writes a `WrapperRequest`
for each box, and `wrapped_spec` makes the plan for our shim and our guest from it. Virtual machines
use `plan_wrapped` and `launch` too. All of this runs in the caller.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ringfence.backends import host, interpreter, isolated, launching
from ringfence.backends.box import Box
from ringfence.backends.directories import Directories
from ringfence.backends.isolated import IsolatedBlueprint, Isolation, PlainRuntime, plan_isolation
from ringfence.backends.scratch import MountPoints
from ringfence.backends.wrapped import guest, shim  # noqa: F401  # Their bytecode gets cached.
from ringfence.backends.wrapped.box import Launch, launch_of
from ringfence.errors import Unavailable
from ringfence.linux import cgroup_host
from ringfence.linux.listeners import FIRST_FREE_PORT
from ringfence.linux.mounts import Mount
from ringfence.plan import file_guard, network_config
from ringfence.plan.access import Access
from ringfence.plan.mount_supervisor import MountSupervisor
from ringfence.plan.network_config import EXPLICIT_ADDRESS, Needs
from ringfence.plan.system import Identity
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import WrappedSpec

SHIM = "backends.wrapped.shim"
_NAMESPACES_REFUSED = ("namespaces are switched off", "AppArmor")  # from `host.namespace_fix`


class Wrapper(NamedTuple):
    """What a wrapper allows on this host."""

    reaches_in: bool
    """The caller owns the sandbox's namespaces, so the shim can enter them to finish the set-up."""
    binds_low_ports: bool = False
    """The guest may listen on any port, with no capability."""

    @property
    def can_listen_anywhere(self) -> bool:
        return self.reaches_in or self.binds_low_ports


@dataclass
class WrapperRequest:
    """What a wrapper is asked to build for one box, and what the guest then checks."""

    argv: list[str]
    cwd: str
    env: dict[str, str]
    files: list[bytes] = field(default_factory=list)  # for the wrapper, as descriptors
    stage: list[Mount] = field(default_factory=list)  # what a root caller hands to its user
    amendments: list[Mount] = field(default_factory=list)  # mounts that the shim adds
    tmpfs: list[str] = field(default_factory=list)  # those that count towards `disk`
    # The guest checks the rest, whatever the wrapper says. See `plan.spec.MountChecks`.
    terms: dict[str, tuple[bool, bool]] = field(default_factory=dict)  # writable, noexec
    points: list[str] = field(default_factory=list)  # must be mount points
    shown: dict[str, tuple[int, int]] = field(default_factory=dict)  # must be this inode
    covered: dict[str, tuple[int, int]] = field(default_factory=dict)  # must not be this inode
    patterns: dict[str, str] = field(default_factory=dict)  # may match only their path


class FirstBox(NamedTuple):
    """The running box whose files a second box is to share."""

    blueprint: IsolatedBlueprint
    directories: Directories

    @classmethod
    def of(cls, box: Box) -> FirstBox:
        launched = launch_of(box)
        assert isinstance(launched.origin, IsolatedBlueprint)
        return cls(launched.origin, launched.directories)


class BoxFolders(NamedTuple):
    """What one box keeps on the host."""

    directories: Directories
    stand_ins: dict[str, str]  # the scratch folders that replace the host's own, by path inside
    mount_points: MountPoints | None  # those that a second box will leave in the first's folders


def plan_wrapped(
    policy: Policy, needs: Needs, user: Identity, access: Access, *, can_supervise: bool = False
) -> Isolation:
    """`can_supervise`: programs see the planned layout, and the guest can read their memory."""
    cgroup_host.find()  # On v2 this may move the caller, which is simplest before it has children.
    runtime = PlainRuntime(interpreter.describe(policy))
    if not can_supervise:
        return plan_isolation(policy, needs, user, file_guard.masked(access), runtime)
    supervised = MountSupervisor(policy, access)
    return plan_isolation(policy, needs, user, supervised.mounted(), runtime).supervised(supervised)


def copies_files(access: Access) -> bool:
    """A wrapper makes no overlay, so each box gets a copy in its place."""
    return any(mode == "overlay" for _, mode in access.grants)


def refuse_unsupported(blueprint: IsolatedBlueprint, wrapper: Wrapper) -> None:
    backend = blueprint.backend
    isolated.refuse_kept_privilege(backend, blueprint.policy)
    needs_namespace = _guest_makes_user_namespace(blueprint, wrapper)
    if needs_namespace and host.namespace_fix().startswith(_NAMESPACES_REFUSED):
        raise Unavailable(
            f"processes: {backend} needs a cgroup or a user namespace to count them; use "
            f"the landlock back end. {blueprint.groups.fix}"
        )
    low = [port for port in blueprint.isolation.network.local_ports if port < FIRST_FREE_PORT]
    if low and not wrapper.can_listen_anywhere:
        raise Unavailable(
            f"allow_hosts: here {backend} can't listen on localhost:{low[0]}; "
            "use a port above 1023, or the native back end"
        )


def _counts_by_rlimit(blueprint: IsolatedBlueprint) -> bool:
    return blueprint.enforced.get("processes") == "rlimit"


def _guest_makes_user_namespace(blueprint: IsolatedBlueprint, wrapper: Wrapper) -> bool:
    """RLIMIT_NPROC counts by user namespace, so the sandbox needs one of its own.

    A setuid wrapper's would belong to root, and hide the programs' open files from the monitor.
    """
    return _counts_by_rlimit(blueprint) and not wrapper.reaches_in


def guest_command(python: str, package: str, *, is_second: bool) -> list[str]:
    """`package` is the path of ringfence's own code inside."""
    # A second box starts among hostile files, so no start-up hook may run before seccomp.
    flags = ["-I", "-S"] if is_second else []
    return [python, *flags, launching.script(package), "backends.wrapped.guest"]


def wrapped_spec(
    blueprint: IsolatedBlueprint,
    wrapper: Wrapper,
    request: WrapperRequest,
    expected: str,
    *,
    is_second: bool,
) -> WrappedSpec:
    """All that the shim and the guest of one box are told."""
    policy, network = blueprint.policy, blueprint.isolation.network
    env = dict(request.env)
    if network.mode == "proxy":
        env["RINGFENCE_PROXY"] = EXPLICIT_ADDRESS
        if not wrapper.can_listen_anywhere:
            # The guest can't listen at the addresses that programs dial, so they have to be told.
            env |= network_config.proxy_variables()
    makes_user_namespace = _guest_makes_user_namespace(blueprint, wrapper)
    namespaces = ["mnt", "pid", "ipc", *["net"] * (network.mode != "host")]
    namespaces += ["user"] * (_counts_by_rlimit(blueprint) and not makes_user_namespace)
    seed = blueprint.isolation.layout.seed if wrapper.reaches_in and not is_second else ""
    needs_reach = {
        "allow_hosts": network.mode == "proxy",
        "noexec": policy.noexec,
        "read_only": bool(seed),
    }
    return {
        **blueprint.guest_spec(),
        "argv": request.argv,
        "cwd": request.cwd,
        "env": env,
        "files": request.files,
        "stage": [tuple(step) for step in request.stage],
        "amendments": [tuple(step) for step in request.amendments],
        "tmpfs": request.tmpfs,
        "terms": request.terms,
        "points": request.points,
        "shown": request.shown,
        "covered": request.covered,
        "patterns": request.patterns,
        "outside": {kind: os.stat(f"/proc/self/ns/{kind}").st_ino for kind in namespaces},
        "privileged": host.is_privileged(),
        "reaches_in": wrapper.reaches_in,
        "needs_reach": next((name for name, needs in needs_reach.items() if needs), ""),
        "seed": seed,
        "makes_user_namespace": makes_user_namespace,
        "shield": b"",
        "stack": -1 if policy.stack is None else policy.stack,
        "preload": [] if is_second else list(policy.preload),
        "boot_env": interpreter.variables(policy),
        "expected": expected,
    }


def launch(
    blueprint: IsolatedBlueprint,
    module: str,
    plan: Mapping[str, object],
    cwd: str,
    folders: BoxFolders,
) -> Launch:
    """How to start a box whose shim, `module`, is given `plan`."""
    return Launch(
        command=launching.command(module),
        plan=plan,
        lang=interpreter.variables(blueprint.policy)["LANG"],
        cwd=cwd,
        directories=folders.directories,
        limits=blueprint.limits,
        groups=blueprint.groups,
        written=blueprint.written_folders,
        origin=blueprint,
        stand_ins=folders.stand_ins,
        mount_points=folders.mount_points,
    )
