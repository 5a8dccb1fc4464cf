"""A container on the caller's own machine: `native`'s layout, with the engine as the wrapper."""

from __future__ import annotations

import os
from typing import Any

from ringfence.backends import host, interpreter, launching, scratch
from ringfence.backends.blueprint import Blueprint, PlanCache, shape
from ringfence.backends.box import Box
from ringfence.backends.directories import Directories
from ringfence.backends.docker import guest, imaged, roots, settings, shim  # noqa: F401  # Their bytecode gets cached.
from ringfence.backends.docker.box import LocalBox
from ringfence.backends.docker.client import Engine
from ringfence.backends.docker.mounts import Mounts
from ringfence.backends.isolated import Isolation
from ringfence.backends.wrapped.blueprint import JobSpecs, Runtime
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.backends.wrapped.mounted import MountedBlueprint
from ringfence.errors import Unavailable
from ringfence.linux import seccomp
from ringfence.linux.cgroup_host import Cgroups
from ringfence.paths import within
from ringfence.plan import layout, network_config
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

_STATIC = ("text", "copy", "link")


class LocalBlueprint(MountedBlueprint):
    binds_low_ports = True
    starts_slowly = True

    def __init__(
        self,
        engine: Engine,
        root: roots.Root | None,
        policy: Policy,
        isolation: Isolation,
        access: Access,
    ) -> None:
        self.engine, self.backend = engine, engine.backend
        self.reaches_in = engine.is_rootless or host.is_privileged()
        self.in_memory = policy.noexec and not self.reaches_in
        """An engine has noexec only for a tmpfs."""
        if policy.processes and not ("pids" in engine.controllers or engine.is_rootless):
            raise Unavailable("processes: the engine has no pids cgroup; set processes=None")
        super().__init__(engine.address, policy, isolation, access)
        if self.in_memory and any(s.noexec and s.kind != "scratch" for s in self.mounts.values()):
            raise Unavailable(
                "noexec: this engine can't apply it to a folder of yours; give no workspace or "
                "`write`, or use a rootless engine or the native back end"
            )
        self.enforced |= {name: name for name in settings.labels(engine, policy)}
        self.enforced |= {"non_root": "uid"} if policy.non_root and not engine.is_rootless else {}
        static = [s for s in self.mounts.values() if s.kind in _STATIC]
        top = {s.target: s.source for s in static if s.kind == "link" and s.target.count("/") == 1}
        self.root = root or roots.empty(top)
        tops = {"/" + step.target.split("/")[1] for step in static} if root is None else set()
        self.kit_folders = sorted((tops | {imaged.OURS}) - {"/dev", *top, *self.mounts})

    def find_groups(self) -> Cgroups:
        groups = Cgroups(None, {}, fix="Give the engine a pids cgroup.")  # The engine makes them.
        groups.controllers = self.engine.controllers
        return groups

    def is_granted(self, path: str) -> bool:
        return any(within(path, grant.path) for grant in self.access.grants)

    def start(self, expected: str) -> Box:
        return LocalBox(self, expected, None)

    def start_beside(self, other: Box) -> Box:
        assert isinstance(other, LocalBox)
        if self.in_memory:
            raise Unavailable("noexec: with it, this engine can't share a sandbox's files")
        return LocalBox(self, "", other)

    def shim_command(self) -> list[str]:
        return launching.command("backends.docker.shim")

    def specs(self, directories: Directories, beside: WrappedBox | None) -> JobSpecs:
        engine, policy, root, user = self.engine, self.policy, self.root, self.isolation.user
        first = self._of(beside).mounts if beside else None
        self._refuse_within_shared(first, "use the native back end")
        specs, extra = Mounts(self, directories, first).specs()
        python = imaged.lend_python()[0] if policy.image else [self.python]
        # Among hostile files, no start-up hook may run before seccomp.
        isolated = ["-I", "-S"] * bool(beside or policy.image)
        command = [*python, *isolated, launching.script(launching.MOUNTED_PACKAGE)]
        if engine.is_rootless:
            # Only the container's root is the caller. The guest maps that to an ordinary id, in a
            # user namespace that takes this capability to make, and then drops it.
            extra["CapAdd"] = ["SETFCAP"]
        elif "userns" in engine.security:
            extra["UsernsMode"] = "host"  # Remapped ids could not use the caller's files.
        env = dict.fromkeys(root.env, "") | interpreter.variables(policy)
        ids = (0, 0) if engine.is_rootless else user.inside
        is_filled = specs.cwd == root.workdir and not (beside or policy.read_only)
        specs.overrides = {
            **settings.for_guest(engine, policy),
            "container": settings.container(
                engine, policy, root, [*command, "backends.docker.guest"], env, ids, **extra
            ),
            "nested_user": user.inside if engine.is_rootless else None,
            "host_network": os.stat("/proc/self/ns/net").st_ino if policy.host_network else None,
            "contents": root.contents if is_filled and not self.access.workspace else None,
        }
        return specs

    def describe(self) -> dict[str, list[str]]:
        return {
            "engine": [self.engine.describe()],
            "image": [self.root.image],
            "scratch space": ["tmpfs" if self.in_memory else f"{self._disk}"],
            **self._description(),
        }


def _identity(engine: Engine, policy: Policy) -> host.Identity:
    user = LocalBlueprint.identity(policy)
    if not (policy.non_root or engine.is_rootless or host.is_privileged()):
        raise Unavailable("non_root: this engine's root is the host's, and you are not; keep it on")
    return user._replace(inside=user.switch) if user.switch else user


def draw(engine: Engine, policy: Policy, needs: Needs) -> Blueprint:
    plan_cache: PlanCache = engine.memo.get("local") or engine.memo.setdefault("local", PlanCache())
    if known := plan_cache.recall(policy, needs):
        return known
    host.require_kernel()
    settings.labels(engine, policy)
    user, access = _identity(engine, policy), resolve_access(policy)
    programs = seccomp.programs(policy.seccomp, noexec=policy.noexec, explain=policy.explain)
    network = network_config.plan(policy, needs)
    root = roots.find(engine, policy.image) if policy.image else None
    runtime = imaged.runtime(root, policy) if root else Runtime(interpreter.describe(policy))
    planned = layout.plan(policy, access, user, runtime, None, network, needs.tools)
    planned = imaged.adapt(planned, root, policy, access) if root else planned
    isolation = Isolation(shape(policy), planned, user, programs, runtime, network, needs.lends)
    key: Any = isolation._replace(runtime=None), root, scratch.parent()  # type: ignore[arg-type]
    return plan_cache.obtain(
        policy, needs, key, lambda: LocalBlueprint(engine, root, policy, isolation, access)
    )
