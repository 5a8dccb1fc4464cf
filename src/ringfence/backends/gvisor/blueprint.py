"""What gVisor is asked for: `native`'s root, with runsc and our own code in it."""

from __future__ import annotations

import marshal
import os
import resource
from typing import Any

from ringfence.backends import fork_server, host, interpreter
from ringfence.backends.blueprint import Blueprint, PlanCache
from ringfence.backends.box import Box
from ringfence.backends.gvisor import filters, runsc
from ringfence.backends.gvisor.box import GvisorBox
from ringfence.backends.isolated import Isolation
from ringfence.backends.launching import MOUNTED_PACKAGE, PACKAGE
from ringfence.backends.meter import Limits
from ringfence.backends.native.blueprint import NativeBlueprint, plan_isolation
from ringfence.errors import Unavailable
from ringfence.guest import wire
from ringfence.linux.mounts import Mount
from ringfence.paths import within
from ringfence.plan import layout, network_config
from ringfence.plan.access import resolve_access
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy, format_size

# Only this package becomes importable, and not the working folder.
_START = f"""import sys
sys.path[:] = filter(None, sys.path)
package = sys.modules["ringfence"] = type(sys)("ringfence")
package.__path__ = [{MOUNTED_PACKAGE!r}]
from ringfence.backends.gvisor.guest import main
main()()"""
_OWN_MEMORY = 192 << 20  # for gVisor, and for what a program takes before the monitor has acted
_TASK_MEMORY = 1 << 20
_MOST_TASKS = 1024  # that are given memory of their own

_IMPOSSIBLE = {
    "host_network": "gvisor's network is its own; use allow_hosts, or another back end",
    "devices": "gVisor passes none of the host's; use the native back end",
    "explain": "gVisor can't report refused calls; try the policy on the native back end",
}


class GvisorBlueprint(NativeBlueprint):
    backend = "gvisor"
    ends_terminal_input = False

    def __init__(
        self,
        policy: Policy,
        isolation: Isolation,
        disk: str | None,
        parent: fork_server.ForkServer,
        program: str,
        granted: frozenset[str],
    ) -> None:
        self._program, self._granted = program, granted
        super().__init__(policy, isolation, disk, parent)
        self.confines_programs = False
        self._landlock = 0
        self._source.limits = _with_gvisors_own(self.limits)
        self._carried = network_config.carried(
            isolation.network_config, bool(isolation.layout.tools)
        )

    def start(self, expected: str) -> Box:
        return GvisorBox(self._source, expected, None, self.limits, self._carried)

    def start_beside(self, other: Box) -> Box:
        assert isinstance(other, GvisorBox)
        return GvisorBox(self._source, "", other, self.limits, self._carried)

    def describe(self) -> dict[str, list[str]]:
        most = self._source.limits.memory
        return {
            "runsc": [" ".join([self._program, *self._launch(is_second=False)["argv"][1:]])],
            "memory, with gVisor's own": [format_size(most)] if most else [],
            **super().describe(),
        }

    def _mechanisms(self) -> dict[str, str]:
        has_cgroup = "memory" in self.groups.controllers
        ours = {
            "files": "gvisor+namespace",
            "read_only": "gvisor+namespace",
            "network": "gvisor+proxy"
            if self.isolation.network_config.mode == "proxy"
            else "gvisor",
            "memory": "monitor+cgroup" if has_cgroup else "monitor",
            "processes": "rlimit",
            "no_new_privileges": "gvisor",
        }
        return {name: ours.get(name, how) for name, how in super()._mechanisms().items()}

    def _plan(self) -> dict[str, Any]:
        return super()._plan() | {
            "program": self._program,
            "host_seccomp": filters.no_set_id(),
            "runsc": [self._launch(is_second=False), self._launch(is_second=True)],
        }

    def _launch(self, *, is_second: bool) -> dict[str, Any]:
        policy, isolation, planned = self.policy, self.isolation, self.isolation.layout
        seeds = bool(planned.seed and not is_second)
        shared = layout.own_folders(planned.mounts) if isolation.lends or is_second else ()
        changing = {*self._granted, *shared, *[planned.cwd] * seeds}
        # Among an image's files or another box's, no start-up hook may run before seccomp.
        python = [self.python]
        if planned.python or is_second:
            python = [*(planned.python or [os.path.realpath(self.python)]), "-I", "-S"]
        plan = self._guest_plan()
        rlimits = dict(plan["rlimits"])
        if policy.processes:
            rlimits[resource.RLIMIT_NPROC] = policy.processes + 1  # One is the guest.
        plan |= {
            "user": isolation.user.inside,
            "rlimits": list(rlimits.items()),
            "seccomp": [filters.for_jobs(), *isolation.seccomp],
            "seed": runsc.SEED_POINT * seeds,
            "preload": [] if is_second else list(policy.preload),
        }
        read_only = not any(step.kind == "root" and step.writable for step in planned.mounts)
        mounts = list(runsc.own_mounts(planned.mounts, changing))
        return {
            "argv": runsc.command(
                self._program,
                shares_root=bool(shared) and not read_only,
                shares_mounts=any(step.target in changing for step in mounts),
            ),
            "config": runsc.config(
                [*python, "-c", _START],
                interpreter.variables(policy),
                policy.stack,
                mounts,
                read_only=read_only,
                seeds=seeds,
            ),
            "read_only": read_only,
            "seeds": seeds,
            "guest": marshal.dumps(plan, wire.MARSHAL_VERSION),
        }


def refuse_the_impossible(policy: Policy) -> None:
    for name, reason in _IMPOSSIBLE.items():
        if getattr(policy, name):
            raise Unavailable(f"{name}: {reason}")
    for name in ("drop_capabilities", "no_new_privileges"):
        if not getattr(policy, name):
            raise Unavailable(f"{name}: it is always on with gvisor; use native")


def draw(program: str, policy: Policy, needs: Needs, plan_cache: PlanCache) -> Blueprint:
    runsc.require_release(program)
    user, access = _identity(policy), resolve_access(policy)
    isolation, disk, source = plan_isolation(policy, needs, user, access)
    isolation = isolation._replace(layout=_adapt(isolation.layout, user))
    granted = frozenset(grant.path for grant in access.grants)
    return plan_cache.obtain(
        policy,
        needs,
        (isolation, granted),
        lambda: GvisorBlueprint(policy, isolation, disk, source, program, granted),
    )


def _identity(policy: Policy) -> host.Identity:
    """Root inside is gVisor's own, so it needs no root on the host."""
    if policy.non_root or not host.is_privileged():
        return host.identity(policy.non_root)
    return host.identity(True)._replace(name="root", inside=(0, 0))


def _adapt(planned: layout.Layout, user: host.Identity) -> layout.Layout:
    """With our own code, and without the host's devices."""
    found = os.stat(PACKAGE)
    owner = (found.st_uid, found.st_gid) if user.switch else None
    root = [step for step in planned.mounts if step.kind == "root"]
    ours = [Mount("bind", MOUNTED_PACKAGE, PACKAGE, owner=owner)]
    ours += [Mount("carry", MOUNTED_PACKAGE, fresh=True)] * len(root)
    ours.append(Mount("text", f"{runsc.SEED_POINT}/.keep", "", folder=False))
    rest = [
        step
        for step in planned.mounts
        if step.kind != "root" and (step.target == "/dev/shm" or not within(step.target, "/dev"))
    ]
    return planned._replace(mounts=(*root, *ours, *rest))


def _with_gvisors_own(limits: Limits) -> Limits:
    tasks = limits.processes
    spare = _OWN_MEMORY + _TASK_MEMORY * min(tasks or _MOST_TASKS, _MOST_TASKS)
    return limits._replace(
        memory=limits.memory and limits.memory + limits.memory // 4 + spare,
        # On ptrace, each process may get a thread for each of gVisor's.
        processes=tasks and (tasks + 32) ** 2,
        cpus=limits.cpus and max(limits.cpus, os.cpu_count() or 1),
    )
