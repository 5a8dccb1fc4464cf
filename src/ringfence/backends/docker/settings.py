"""Translates a policy's limits and privileges into the engine's request for a container."""

from __future__ import annotations

import os
import resource
from typing import TYPE_CHECKING, Literal, TypedDict

from ringfence.backends.docker.client import Engine
from ringfence.backends.docker.roots import LABELS, Root
from ringfence.errors import Unavailable
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import EngineChecks

GUEST_MEMORY = 12 << 20  # The guest is in the container's cgroup, and isn't the program's.
_USUAL_STACK = 8 << 20
_PERIOD = 100_000
_LEAST_QUOTA = 1000
_MOST_PIDS = 1 << 22
_SELINUX_PARTS = ("user", "role", "type", "level")


# The parts of the Docker Engine API's ContainerCreate that are used.


class BindMount(TypedDict):
    Type: Literal["bind"]
    Source: str
    Target: str
    ReadOnly: bool


class Device(TypedDict):
    PathOnHost: str
    PathInContainer: str
    CgroupPermissions: str


class Ulimit(TypedDict):
    Name: str
    Soft: int
    Hard: int


class HostConfig(TypedDict, total=False):
    AutoRemove: bool
    ReadonlyRootfs: bool
    Mounts: list[BindMount]
    Tmpfs: dict[str, str]  # mount options, by target
    Devices: list[Device]
    CapDrop: list[str]
    CapAdd: list[str]
    SecurityOpt: list[str]
    UsernsMode: Literal["host"]
    NetworkMode: Literal["host", "none"]
    Dns: list[str]
    Sysctls: dict[str, str]
    IpcMode: Literal["private"]
    Init: bool
    LogConfig: dict[str, str]
    CgroupParent: str
    Memory: int
    MemorySwap: int
    MemorySwappiness: int
    PidsLimit: int | None
    CpuQuota: int
    CpuPeriod: int
    Ulimits: list[Ulimit]


class _Input(TypedDict, total=False):
    AttachStdin: bool
    OpenStdin: bool
    StdinOnce: bool


class ContainerRequest(_Input):
    Image: str
    Entrypoint: list[str]
    Cmd: list[str]
    Env: list[str]
    User: str
    WorkingDir: str
    Hostname: str
    Labels: dict[str, str]
    NetworkDisabled: bool
    Healthcheck: dict[str, list[str]]
    StopSignal: str
    StopTimeout: int
    HostConfig: HostConfig


def cgroup_parent() -> str:
    """The operator's setting. A path in /sys/fs/cgroup is turned into a cgroup's name."""
    named = os.environ.get("RINGFENCE_CGROUP_PARENT", "")
    if not named.startswith("/sys/fs/cgroup/"):
        return named
    from ringfence.linux import cgroup_host

    return next(
        filter(None, (each.group(named) for each in cgroup_host.hierarchies().values())), named
    )


def labels(engine: Engine, policy: Policy) -> dict[str, str]:
    wanted = {name: label for name in ("apparmor", "selinux") if (label := getattr(policy, name))}
    for name in wanted.keys() - engine.security:
        raise Unavailable(f"{name}: the engine has none; turn it on there, or remove {name}")
    return wanted


def cgroup_limits(engine: Engine, policy: Policy) -> dict[str, tuple[str, int]]:
    """By controller: the field, and the figure that the kernel is to have."""
    wanted = {
        "memory": ("memory", policy.memory and min(policy.memory + GUEST_MEMORY, 1 << 62)),
        "pids": ("processes", policy.processes and min(policy.processes + 1, _MOST_PIDS)),
        "cpu": ("cpus", policy.cpus and max(round(policy.cpus * _PERIOD), _LEAST_QUOTA)),
    }
    return {
        controller: (field, int(most))
        for controller, (field, most) in wanted.items()
        if most and controller in engine.controllers
    }


def for_guest(engine: Engine, policy: Policy) -> EngineChecks:
    """What the guest needs to check the engine's work, and to read the cgroups' counters."""
    return {
        "controllers": sorted(engine.controllers),
        "cgroup_limits": cgroup_limits(engine, policy),
        "engine_labels": labels(engine, policy),
    }


def container_request(
    engine: Engine,
    policy: Policy,
    root: Root,
    command: list[str],
    env: dict[str, str],
    user: tuple[int, int],
    added: HostConfig,
) -> ContainerRequest:
    """The request for a container. `added` goes in its HostConfig, and must have "Tmpfs"."""
    most = {name: figure for name, (_, figure) in cgroup_limits(engine, policy).items()}
    host: HostConfig = {
        "AutoRemove": True,
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "SecurityOpt": _security(engine, policy),
        "NetworkMode": "host" if policy.host_network else "none",
        "Sysctls": {} if policy.host_network else {"net.ipv4.ip_unprivileged_port_start": "0"},
        "IpcMode": "private",
        "Init": False,
        "LogConfig": {"Type": "none"},
        "CgroupParent": cgroup_parent() if engine.controllers or not engine.is_rootless else "",
        "Memory": most.get("memory", 0),
        "MemorySwap": most.get("memory", 0) * engine.limits_swap,
        "PidsLimit": most.get("pids", -1 if "pids" in engine.controllers else None),
        "CpuQuota": most.get("cpu", 0),
        "CpuPeriod": _PERIOD * ("cpu" in most),
        "Ulimits": _first_limits(engine, policy),
        **added,
    }
    if engine.is_podman:  # Podman would make these writable, with no limit.
        taken = [*host["Tmpfs"], *(mount["Target"] for mount in host.get("Mounts", ()))]
        unused = (path for path in ("/run", "/var/tmp") if path not in taken)
        host["Tmpfs"] = host["Tmpfs"] | dict.fromkeys(unused, "ro,nosuid,nodev,noexec")
    if "memory" in most and not engine.limits_swap:
        host["MemorySwappiness"] = 0
    return {
        "Image": root.image,
        "Entrypoint": command,
        "Cmd": [],
        "Env": [f"{name}={value}" for name, value in env.items()],
        "User": "{}:{}".format(*user),
        "WorkingDir": "/",
        "Hostname": "sandbox",
        "Labels": LABELS,
        # This spares Docker a slow hook, and leaves /etc/resolv.conf to us.
        "NetworkDisabled": engine.is_local and not (engine.is_podman or policy.host_network),
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGKILL",
        "StopTimeout": 0,
        "HostConfig": host,
    }


def empty_volumes(engine: Engine, root: Root, mounted: list[str]) -> dict[str, str]:
    """An empty tmpfs for each of the image's volumes.

    The engine would give each a writable folder with no limit, filled from the image. Behind a
    link, that could put the image's files over the guest's own.
    """
    options = "ro,nosuid,nodev,noexec,size=4096" + ",notmpcopyup" * engine.is_podman
    return {path: options for path in map(os.path.normpath, root.volumes) if path not in mounted}


def tmpfs(engine: Engine, policy: Policy, user: tuple[int, int]) -> str:
    size = f",size={max(policy.disk, 4096)}" if policy.disk else ""
    run = "noexec" if policy.noexec else "exec"
    # Over a folder of the image's it gets that one's mode, so it has to be the user's.
    owner = "U,notmpcopyup" if engine.is_podman else "uid={},gid={}".format(*user)
    return f"rw,nosuid,nodev,{run},mode=1777,{owner}{size}"


def _first_limits(engine: Engine, policy: Policy) -> list[Ulimit]:
    """The address space and threads' stacks are laid out by the limit that holds at exec."""
    if policy.stack in (None, _USUAL_STACK):
        return []
    limits = {"stack": max(policy.stack or 0, 1 << 20)}
    if engine.is_podman:  # Given one limit, it resets these two, maybe to more than it has.
        for name, which in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
            hard = resource.getrlimit(which)[1]
            limits[name] = hard if 0 < hard < 1 << 20 else 1 << 20
    return [{"Name": name, "Soft": most, "Hard": most} for name, most in limits.items()]


def _security(engine: Engine, policy: Policy) -> list[str]:
    options = ["no-new-privileges"]
    # Each job gets our filter. The engine's own stays too, unless it would refuse what the policy's
    # profile allows, or the user namespace that a rootless engine's guest makes.
    if policy.seccomp != "default" or (engine.is_rootless and engine.is_local):
        options.append("seccomp=unconfined")
    if policy.apparmor:
        options.append(f"apparmor={policy.apparmor}")
    if policy.selinux:
        parts = zip(_SELINUX_PARTS, policy.selinux.split(":", 3), strict=False)
        options += [f"label={part}:{value}" for part, value in parts]
    elif engine.is_local and "selinux" in engine.security:
        options.append("label=disable")  # Or the host's files would have to be relabelled.
    return options
