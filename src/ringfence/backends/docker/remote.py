"""The blueprint and box of a container on another machine, or in an engine's own VM.

No path or descriptor can be shared, so the guest's source and all its frames go through the
container's standard streams. This runs in the caller.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ringfence.backends import remote
from ringfence.backends.blueprint import REMEMBERED, Blueprint, shape
from ringfence.backends.box import Box, Sample, Storage, starting
from ringfence.backends.docker import image_layout, roots, settings
from ringfence.backends.docker.client import Engine
from ringfence.backends.docker.container import Container
from ringfence.backends.docker.image_layout import OURS
from ringfence.backends.reports import Report
from ringfence.errors import Unavailable
from ringfence.linux import RESOLVER, seccomp
from ringfence.linux.mounts import STAGE
from ringfence.plan import network_config, system
from ringfence.plan.mount_tree import SCRATCH_WORKSPACE
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import RemoteDockerSpec

_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_NOBODY = (65534, 65534)
_HOME = "/home/sandbox"
_ON_THE_HOST = ("workspace", "read", "write", "hide", "devices", "python", "host_network")
_UNSUPPORTED = ("disk_rate", "explain")
_CONTROLLERS = {"memory": "memory", "processes": "pids", "cpus": "cpu", "cpu_time": "cpuacct"}


class RemoteBlueprint(Blueprint):
    def __init__(self, engine: Engine, root: roots.Root, policy: Policy, needs: Needs) -> None:
        self.engine, self.root, self.backend = engine, root, engine.backend
        self._policy = policy.replace(env={}, pass_env=(), secrets={})
        self._network, self._tools = network_config.plan(policy, needs), needs.tools
        self.python, self.cwd = root.python, root.workdir or SCRATCH_WORKSPACE
        self._has_workspace = not (policy.read_only or (root.workdir and root.contents is None))
        self.cwd = self.cwd if self._has_workspace else root.workdir or "/tmp"
        self._tmpfs = ["/tmp", "/dev/shm", OURS]
        self._tmpfs += [_HOME] * (not policy.read_only) + [self.cwd] * self._has_workspace
        is_proxied = self._network.mode == "proxy"
        self.carried = network_config.carried(self._network, needs.tools)
        mechanisms = {
            **dict.fromkeys(("memory", "processes", "cpus"), "cgroup"),
            **dict.fromkeys(("open_files", "stack"), "rlimit"),
            "read_only": "namespace",
            "noexec": "mount",
            "disk": "tmpfs",
            "non_root": "uid",
            "drop_capabilities": "capset",
            "no_new_privileges": "prctl",
            **{name: name for name in ("seccomp", *settings.labels(engine, policy))},
        }
        self.enforced = {"files": "namespace", "network": "namespace" + "+proxy" * is_proxied}
        self.enforced |= {name: how for name, how in mechanisms.items() if getattr(policy, name)}

    def start(self, expected: str) -> Box:
        sent = remote.greeting(self._plan(expected))
        with starting():
            container = Container(self.engine, self.root, self._request(), sent)
        guest = remote.RemoteGuest(container, self.carried)
        return Box(guest, guest.transport, lambda: remote.ReportedMeter(guest, _sample), _NoLayer())

    def start_beside(self, other: Box) -> Box:
        raise Unavailable("backend: a remote engine can't elevate; open another sandbox")

    def describe(self) -> dict[str, list[str]]:
        return {
            "engine": [self.engine.describe()],
            "image": [self.root.image],
            "mounts": [f"tmpfs {path}" for path in self._tmpfs],
        }

    def _request(self) -> settings.ContainerRequest:
        engine, policy, root = self.engine, self._policy, self.root
        command = [root.python, "-c", remote.boot()]
        env = {**system.PYTHON, **root.env, "HOME": _HOME}
        env |= system.thread_counts(policy) if policy.preload else {}
        host: settings.HostConfig = {
            "Tmpfs": dict.fromkeys(self._tmpfs, settings.tmpfs(engine, policy, _NOBODY))
            | settings.empty_volumes(engine, root, self._tmpfs),
            "Dns": [] if engine.is_podman else [RESOLVER],  # Podman takes none without a network.
        }
        request = settings.container_request(engine, policy, root, command, env, _NOBODY, host)
        # When the caller's connection ends, so does the guest's input, and then the guest.
        return {**request, "AttachStdin": True, "OpenStdin": True, "StdinOnce": True}

    def _plan(self, expected: str) -> RemoteDockerSpec:
        policy, network, root = self._policy, self._network, self.root
        env = system.variables(
            policy, user="nobody", home=_HOME, temp="/tmp", path=list(system.PATH)
        )
        texts, more = remote.base_files(OURS, network, self._tools)
        machine, allowlist = _MACHINES[self.engine.architecture], policy.seccomp is not None
        return {
            **settings.for_guest(self.engine, policy),
            "guest": "ringfence.backends.docker.remote_guest",
            "env": image_layout.environment(root, env | more),
            "cwd": self.cwd,
            "contents": root.contents if self._has_workspace else None,
            "texts": texts,
            "links": {f"{OURS}/bin/python": root.python},
            "scripts": STAGE,
            "tmpfs": self._tmpfs,
            "tools": f"{STAGE}/tools" * self._tools,
            "ports": (network.ports, network.local_ports),
            "limits": remote.rlimits(policy),
            "seccomp": [seccomp.program(machine, allowlist=allowlist, noexec=policy.noexec)],
            "preload": list(policy.preload),
            "expected": expected,
            "terms": dict.fromkeys((*self._tmpfs, "/dev/mqueue", "/dev/pts"), (True, policy.noexec))
            | {"/proc": (True, False)},
            "shown": {},
            "covered": {},
            "patterns": {},
            "points": [],
        }


class _NoLayer(Storage):
    def open_layer(self) -> None:
        raise Unavailable("backend: a remote engine keeps no changes; use `files` or `collect`")


def _sample(report: Report) -> Sample:
    """The guest reads these from the container's cgroup."""
    return Sample(
        cpu_time=report.cpu_time,
        memory=report.memory,
        memory_kills=report.memory_kills,
        tasks=report.tasks,
        refused_tasks=report.refused_tasks,
        disk=report.disk,
        disk_full=report.disk_full,
    )


def _check(engine: Engine, policy: Policy) -> None:
    elsewhere = f"the engine at {engine.address} is on another machine"
    remote.refuse(policy, elsewhere, _ON_THE_HOST, _UNSUPPORTED)
    if engine.architecture not in _MACHINES:
        raise Unavailable(f"backend: it runs on amd64 and arm64, not {engine.architecture}")
    for name, controller in _CONTROLLERS.items():
        if getattr(policy, name) and controller not in engine.controllers:
            raise Unavailable(f"{name}: {elsewhere}, and has no cgroup for it; set {name}=None")


def prepare(engine: Engine, policy: Policy, needs: Needs) -> Blueprint:
    _check(engine, policy)
    settings.labels(engine, policy)
    root = roots.find(engine, policy.image or roots.DEFAULT_IMAGE)
    if not root.python:
        raise Unavailable(
            f"image: {policy.image} has no Python 3.9 or later, and yours can't be mounted on "
            "another machine; use an image that has python3 on its PATH"
        )
    known: dict[object, Blueprint] = engine.memo.setdefault("remote", {})
    key = shape(policy), policy.seccomp, root, network_config.plan(policy, needs), needs.tools
    if len(known) > REMEMBERED:
        known.clear()
    return known.get(key) or known.setdefault(key, RemoteBlueprint(engine, root, policy, needs))
