"""Plans a sandbox on E2B, in the caller: what its guest is told, and what enforces the policy."""

from __future__ import annotations

import functools
import os
import shlex
from typing import TYPE_CHECKING

from ringfence.backends import remote, scratch
from ringfence.backends.blueprint import Blueprint
from ringfence.backends.box import Box, starting
from ringfence.backends.direct import PER_RUN
from ringfence.backends.directories import Directories
from ringfence.backends.e2b import box
from ringfence.backends.e2b.box import OURS, WORKSPACE
from ringfence.backends.e2b.guest import TAG_LIMIT
from ringfence.backends.e2b.lease import Lease
from ringfence.backends.e2b.service import Service
from ringfence.backends.replica import COPY_LESS
from ringfence.errors import Unavailable
from ringfence.linux import seccomp
from ringfence.linux.seccomp.bpf import MACHINES
from ringfence.paths import within
from ringfence.plan import network_config, system
from ringfence.plan.access import Access, Grant, resolve_access
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import E2BSpec

_ELSEWHERE = "an e2b sandbox is on another machine"
_ON_THE_HOST = ("read", "write", "devices", "python")
_UNSUPPORTED = ("host_network", "read_only", "noexec", "cpus", "disk_rate", "explain")
_MECHANISMS = {
    **dict.fromkeys(("memory", "disk"), "remote monitor"),
    **dict.fromkeys(("processes", "open_files", "stack"), "rlimit"),
    "non_root": "uid",
    "drop_capabilities": "capset",
    "no_new_privileges": "prctl",
    "seccomp": "seccomp",
}


class E2BBlueprint(Blueprint):
    backend = "e2b"
    python = f"{OURS}/bin/python"
    starts_slowly = is_billed = True

    def __init__(
        self, service: Service, template: str, policy: Policy, needs: Needs, access: Access
    ) -> None:
        self._service, self._template, self._policy = service, template, policy
        self._network, self._tools = network_config.plan(policy, needs), needs.tools
        self._access = access
        self.cwd = access.workspace or WORKSPACE
        self.has_host_paths = self.copies_files = bool(access.workspace)
        holder = "e2b" if service.is_e2b else "remote server"
        self.enforced = {
            "files": holder,
            "network": holder + "+proxy" * (self._network.mode == "proxy"),
            **{name: how for name, how in _MECHANISMS.items() if getattr(policy, name)},
        }

    def start(self, expected: str) -> Box:
        command = f"exec python3 -c {shlex.quote(remote.boot())}"

        def lease(contents: bytes) -> Lease:
            greeting = remote.greeting(self._guest_spec(expected, contents))
            return Lease(self._service, self._template, command, greeting)

        with starting():
            directories = Directories(
                self._policy, self._access, scratch.parent(), advice=COPY_LESS
            )
            return box.start(directories, lease, network_config.carried(self._network, self._tools))

    def start_beside(self, other: Box) -> Box:
        raise Unavailable("backend: e2b can't elevate; open another sandbox")

    def protected(self, path: str) -> bool:
        return self._access.protects(path)

    def describe(self) -> dict[str, list[str]]:
        return {
            "service": [self._service.name],
            "template": [self._template],
            "uploaded": [path for path, _ in self._access.grants],
            "left out": [*self._access.hidden, *self._access.withheld],
        }

    def _guest_spec(self, expected: str, contents: bytes) -> E2BSpec:
        policy, network = self._policy, self._network
        texts, fixed = remote.base_files(OURS, network, self._tools)
        tools = f"{OURS}/run/tools" * self._tools
        fixed |= {"PATH": f"{OURS}/bin"} | ({"RINGFENCE_TOOLS": tools} if tools else {})
        return {
            "guest": "ringfence.backends.e2b.guest",
            "env": system.variables(
                policy, user="user", home="/home/user", temp="/tmp", path=list(system.PATH)
            ),
            "fixed": fixed | system.thread_counts(policy),
            "cwd": WORKSPACE,
            "interpreter": self.python,
            "texts": texts,
            "links": {},
            "scripts": f"{OURS}/run",
            "tools": tools,
            "ports": (network.ports, network.local_ports),
            "memory": policy.memory,
            "processes": policy.processes,
            # Between two samples of the monitor, one call could reserve the whole disk.
            "limits": remote.rlimits(policy) | {"FSIZE": policy.disk or -1},
            "filters": _filters(policy.seccomp is not None),
            "preload": list(policy.preload),
            "expected": expected,
            "contents": contents,
        }


@functools.cache
def _filters(allowlist: bool) -> dict[str, bytes]:
    """A seccomp program for each architecture, since only the guest knows which it is on."""
    decide = functools.partial(seccomp.decisions, allowlist=allowlist, noexec=False)
    return {name: seccomp.assemble(name, decide(name, tag_limit=TAG_LIMIT)) for name in MACHINES}


@functools.lru_cache(maxsize=32)
def _without_workspace(
    service: Service, template: str, policy: Policy, needs: Needs
) -> E2BBlueprint:
    return E2BBlueprint(service, template, policy, needs, resolve_access(policy))


def _refuse_hiding_the_system(policy: Policy) -> None:
    """`hide` only keeps the caller's files from being uploaded, so the template's would show."""
    for path in map(os.path.normpath, policy.hide):
        if system.is_system(path) and not (policy.workspace and within(path, policy.workspace)):
            raise Unavailable(
                f"hide: {_ELSEWHERE}, where {path!r} can't be hidden; leave it out of the template"
            )


def prepare(service: Service, policy: Policy, needs: Needs) -> Blueprint:
    remote.refuse(policy, _ELSEWHERE, _ON_THE_HOST, _UNSUPPORTED)
    _refuse_hiding_the_system(policy)
    if policy.workspace and policy.workspace_mode != "overlay":
        raise Unavailable(f'workspace_mode: {_ELSEWHERE}; use "overlay", and commit the changes')
    if policy.isolation in ("container", "vm") and not service.is_e2b:
        raise Unavailable(
            f"isolation: {service.name} is not E2B's service, and nothing shows what its "
            "sandboxes are; leave `isolation` out if you trust it"
        )
    template = policy.image or os.environ.get("RINGFENCE_E2B_TEMPLATE") or "base"
    policy = policy.replace(**PER_RUN)
    if not policy.workspace:
        return _without_workspace(service, template, policy, needs)
    access = resolve_access(policy)
    # Only the workspace is uploaded, and not the repository of a linked worktree.
    access = access._replace(grants=[Grant(access.workspace or "", "overlay")])
    return E2BBlueprint(service, template, policy, needs, access)
