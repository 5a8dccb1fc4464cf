"""Plans a container on the caller's own machine: the same layout as `native`, built by the engine.

All of this runs in the caller. `mounts.py` and `settings.py` write the engine's request.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ringfence.backends import host, interpreter, launching, scratch
from ringfence.backends.blueprint import Blueprint, PlanCache
from ringfence.backends.box import Box
from ringfence.backends.docker import (
    box,
    guest,
    image_layout,
    roots,
    settings,
    shim,  # noqa: F401  # Its bytecode gets cached.
)
from ringfence.backends.docker.client import Engine
from ringfence.backends.docker.mounts import ContainerMounts, ContainerSetup, support_folder
from ringfence.backends.isolated import IsolatedBlueprint, Isolation, PlainRuntime, plan_isolation
from ringfence.backends.wrapped import mounted, planning
from ringfence.backends.wrapped.planning import FirstBox, Wrapper
from ringfence.errors import Unavailable
from ringfence.linux.cgroup_host import Cgroups
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs
from ringfence.plan.system import Identity
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.plan.spec import DockerSpec, WrappedSpec

_NOT_MOUNTS = ("text", "copy", "link")  # the steps of a layout that an engine can't make


def prepare(engine: Engine, policy: Policy, needs: Needs) -> Blueprint:
    plan_cache: PlanCache = engine.memo.get("local") or engine.memo.setdefault("local", PlanCache())
    if known := plan_cache.recall(policy, needs):
        return known
    host.require_kernel()
    settings.labels(engine, policy)
    user, access = _identity(engine, policy), resolve_access(policy)
    root = roots.find(engine, policy.image) if policy.image else None
    python = image_layout.interpreter(root, policy) if root else interpreter.describe(policy)
    isolation = plan_isolation(policy, needs, user, access, PlainRuntime(python))
    if root:
        planned = image_layout.adapt(isolation.layout, root, policy, access)
        isolation = isolation._replace(layout=planned)
    key = isolation.without_runtime(), root, scratch.parent()
    return plan_cache.obtain(
        policy, needs, key, lambda: LocalBlueprint(engine, root, policy, isolation, access)
    )


def _identity(engine: Engine, policy: Policy) -> Identity:
    user = host.identity(policy.non_root)
    if not (policy.non_root or engine.is_rootless or host.is_privileged()):
        raise Unavailable("non_root: this engine's root is the host's, and you are not; keep it on")
    return user._replace(inside=user.switch) if user.switch else user


class LocalBlueprint(IsolatedBlueprint):
    starts_slowly = True

    def __init__(
        self,
        engine: Engine,
        root: roots.Root | None,
        policy: Policy,
        isolation: Isolation,
        access: Access,
    ) -> None:
        """`root` is the policy's image. With none, the host's programs go in an empty root."""
        if policy.processes and not ("pids" in engine.controllers or engine.is_rootless):
            raise Unavailable("processes: the engine has no pids cgroup; set processes=None")
        groups = Cgroups(None, {}, fix="Give the engine a pids cgroup.")  # The engine makes them.
        groups.controllers = engine.controllers
        super().__init__(policy, mounted.adapt(isolation), scratch.parent(), groups)
        self.backend, self.copies_files = engine.backend, planning.copies_files(access)
        reaches_in = engine.is_rootless or host.is_privileged()
        self._wrapper = Wrapper(reaches_in, binds_low_ports=True)
        planning.refuse_unsupported(self, self._wrapper)
        in_memory = policy.noexec and not reaches_in  # An engine has noexec only for a tmpfs.
        if in_memory and any(s.noexec and s.kind != "scratch" for s in self.mounts.values()):
            raise Unavailable(
                "noexec: this engine can't apply it to a folder of yours; give no workspace or "
                "`write`, or use a rootless engine or the native back end"
            )
        self.enforced |= {name: name for name in settings.labels(engine, policy)}
        self.enforced |= {"non_root": "uid"} if policy.non_root and not engine.is_rootless else {}

        files = [step for step in self.mounts.values() if step.kind in _NOT_MOUNTS]
        links = {s.target: s.source for s in files if s.kind == "link" and s.target.count("/") == 1}
        tops = {"/" + step.target.split("/")[1] for step in files} if root is None else set()
        supplied = sorted((tops | {image_layout.OURS}) - {"/dev", *links, *self.mounts})
        self._setup = ContainerSetup(
            engine, root or roots.empty(links), self.policy, access, reaches_in, in_memory, supplied
        )

    def start(self, expected: str) -> Box:
        return self._start(expected, None)

    def start_beside(self, other: Box) -> Box:
        if self._setup.in_memory:
            raise Unavailable("noexec: with it, this engine can't share a sandbox's files")
        return self._start("", FirstBox.of(other))

    def _start(self, expected: str, first: FirstBox | None) -> Box:
        setup, is_second = self._setup, first is not None
        with mounted.new_folders(self, setup.access, first) as folders:
            if first:
                mounted.refuse_new_mounts_in_shared(self, first, "use the native back end")
            translation = ContainerMounts(setup, self.isolation, folders.directories, first)
            request, host_config = translation.request()
            usual = planning.wrapped_spec(
                self, self._wrapper, request, expected, is_second=is_second
            )
            plan = self._docker_spec(usual, is_second=is_second)
            return box.start(
                planning.launch(self, "backends.docker.shim", plan, plan["cwd"], folders),
                setup.engine,
                setup.root,
                self._container(host_config, is_second=is_second),
                support_folder(folders.directories) + guest.CONTROL_SOCKET,
                plan["tmpfs"],
            )

    def describe(self) -> dict[str, list[str]]:
        return {
            "engine": [self._setup.engine.describe()],
            "image": [self._setup.root.image],
            "scratch space": ["tmpfs" if self._setup.in_memory else f"{self.disk}"],
            **super().describe(),
        }

    def _docker_spec(self, usual: WrappedSpec, *, is_second: bool) -> DockerSpec:
        engine, root, policy = self._setup.engine, self._setup.root, self.policy
        is_filled = usual["cwd"] == root.workdir and not (is_second or policy.read_only)
        return {
            **usual,
            **settings.for_guest(engine, policy),
            "nested_user": self.isolation.user.inside if engine.is_rootless else None,
            "host_network": os.stat("/proc/self/ns/net").st_ino if policy.host_network else None,
            "contents": root.contents if is_filled and not self._setup.access.workspace else None,
        }

    def _container(
        self, host_config: settings.HostConfig, *, is_second: bool
    ) -> settings.ContainerRequest:
        engine, root, policy = self._setup.engine, self._setup.root, self.policy
        python = image_layout.lend_python()[0] if policy.image else [self.python]
        # Among hostile files, no start-up hook may run before seccomp.
        flags = ["-I", "-S"] if is_second or policy.image else []
        script = launching.script(launching.MOUNTED_PACKAGE)
        if engine.is_rootless:
            # Only the container's root is the caller. The guest maps that to an ordinary id, in a
            # user namespace that takes this capability to make, and then drops the capability.
            host_config["CapAdd"] = ["SETFCAP"]
        elif "userns" in engine.security:
            host_config["UsernsMode"] = "host"  # Remapped ids could not use the caller's files.
        return settings.container_request(
            engine,
            policy,
            root,
            [*python, *flags, script, "backends.docker.guest"],
            dict.fromkeys(root.env, "") | interpreter.variables(policy),
            (0, 0) if engine.is_rootless else self.isolation.user.inside,
            host_config,
        )
