"""Plans a `gvisor` sandbox, in the caller.

A child of the fork server builds the same root as for `native`, with ringfence's own code added.
It then runs runsc on that root (`shim.py`), and runsc starts our guest (`guest.py`).
"""

from __future__ import annotations

import os
import resource
import stat
from typing import TYPE_CHECKING

from ringfence.backends import fork_server, host, interpreter, isolated, launching
from ringfence.backends.blueprint import Blueprint, PlanCache
from ringfence.backends.box import Box, marshalled
from ringfence.backends.gvisor import box, filters, runsc
from ringfence.backends.isolated import ForkedPlan, IsolatedBlueprint, Isolation
from ringfence.backends.launching import MOUNTED_PACKAGE, PACKAGE
from ringfence.backends.meter import Limits
from ringfence.errors import Unavailable
from ringfence.linux import cgroup_host
from ringfence.linux.mounts import Mount
from ringfence.paths import within
from ringfence.plan import layout
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs
from ringfence.plan.system import Identity
from ringfence.policy import Policy, format_size

if TYPE_CHECKING:
    from ringfence.plan.spec import GvisorGuestSpec, GvisorShimSpec, RunscLaunch

_OWN_MEMORY = 192 << 20  # for gVisor, and for what a program takes before the monitor has acted
_TASK_MEMORY = 1 << 20
_MOST_TASKS = 1024  # that are given memory of their own

_UNSUPPORTED = {
    "host_network": "gvisor's network is its own; use allow_hosts, or another back end",
    "devices": "gVisor passes none of the host's; use the native back end",
    "explain": "gVisor can't report refused calls; try the policy on the native back end",
}


def refuse_unsupported(policy: Policy) -> None:
    for name, reason in _UNSUPPORTED.items():
        if getattr(policy, name):
            raise Unavailable(f"{name}: {reason}")
    isolated.refuse_kept_privilege("gvisor", policy)


def prepare(program: str, policy: Policy, needs: Needs, plan_cache: PlanCache) -> Blueprint:
    runsc.require_release(program)
    user, access = _identity(policy), resolve_access(policy)
    _refuse_sockets(access)
    plan = isolated.plan_forked(policy, needs, user, access)
    plan = plan._replace(isolation=_adapt(plan.isolation))
    granted = frozenset(grant.path for grant in access.grants)
    key = plan.isolation, granted
    return plan_cache.obtain(
        policy, needs, key, lambda: GvisorBlueprint(program, policy, plan, granted)
    )


class GvisorBlueprint(IsolatedBlueprint):
    backend = "gvisor"
    ends_terminal_input = False  # Not every supported release takes Ctrl-D.

    def __init__(
        self, program: str, policy: Policy, plan: ForkedPlan, granted: frozenset[str]
    ) -> None:
        super().__init__(policy, plan.isolation, plan.disk, cgroup_host.find())
        self._program, self._granted = program, granted
        self.landlock_abi, self.confines_programs = 0, False  # gVisor's kernel has no Landlock.
        has_cgroup = "memory" in self.groups.controllers
        self.replace_mechanisms(
            {
                "files": "gvisor+namespace",
                "read_only": "gvisor+namespace",
                "network": "gvisor+proxy" if plan.isolation.network.mode == "proxy" else "gvisor",
                "memory": "monitor+cgroup" if has_cgroup else "monitor",
                "processes": "rlimit",
                "no_new_privileges": "gvisor",
            }
        )
        self._first_launch = self._launch(is_second=False)
        spec: GvisorShimSpec = {
            **isolated.forked_spec(self, [], shim="ringfence.backends.gvisor.shim"),
            "program": program,
            "host_seccomp": filters.no_set_id(),
            "runsc": [self._first_launch, self._launch(is_second=True)],
        }
        planned = plan.isolation.layout
        self._source = fork_server.Source(
            plan.server,
            spec,
            self.groups,
            _with_gvisors_own(self.limits),
            plan.disk,
            self.written_folders,
            own_folders=layout.own_folders(planned.mounts),
            layer=planned.layer,
            git_layer=planned.git_layer,
        )

    def start(self, expected: str) -> Box:
        return box.start(self._source, expected, None, self.limits, self.isolation.carried())

    def start_beside(self, other: Box) -> Box:
        return box.start(self._source, "", other, self.limits, self.isolation.carried())

    def retain(self) -> None:
        self._source.retain()

    def retire(self) -> None:
        self._source.retire()

    def is_current(self) -> bool:
        return super().is_current() and self._source.fork_server.alive

    def describe(self) -> dict[str, list[str]]:
        most = self._source.limits.memory
        return {
            "runsc": [" ".join([self._program, *self._first_launch["argv"][1:]])],
            "memory, with gVisor's own": [format_size(most)] if most else [],
            **isolated.describe_forked(self),
            **super().describe(),
        }

    def _launch(self, *, is_second: bool) -> RunscLaunch:
        """How runsc is started, for a first box or for one that shares another's files."""
        policy, isolation, planned = self.policy, self.isolation, self.isolation.layout
        seeds = bool(planned.seed and not is_second)
        shared = layout.own_folders(planned.mounts) if isolation.lends or is_second else ()
        changing = {*self._granted, *shared, *[planned.cwd] * seeds}
        mounts = list(runsc.own_mounts(planned.mounts, changing))
        read_only = not any(step.kind == "root" and step.writable for step in planned.mounts)
        # Among an image's files or another box's, no start-up hook may run before seccomp.
        python = [self.python]
        if planned.python or is_second:
            python = [*(planned.python or [os.path.realpath(self.python)]), "-I", "-S"]
        guest = self._gvisor_guest_spec(seeds=seeds, is_second=is_second)
        return {
            "argv": runsc.command(
                self._program,
                shares_root=bool(shared) and not read_only,
                shares_mounts=any(step.target in changing for step in mounts),
            ),
            "config": runsc.config(
                [*python, launching.script(MOUNTED_PACKAGE), "backends.gvisor.guest"],
                interpreter.variables(policy),
                policy.stack,
                mounts,
                read_only=read_only,
                seeds=seeds,
            ),
            "read_only": read_only,
            "seeds": seeds,
            "guest": marshalled(guest),
        }

    def _gvisor_guest_spec(self, *, seeds: bool, is_second: bool) -> GvisorGuestSpec:
        usual = self.guest_spec()
        rlimits = dict(usual["rlimits"])
        if self.policy.processes:
            rlimits[resource.RLIMIT_NPROC] = self.policy.processes + 1  # One is the guest.
        return {
            **usual,
            "user": self.isolation.user.inside,
            "rlimits": list(rlimits.items()),
            "seccomp": [filters.for_jobs(), *self.isolation.seccomp],
            "seed": runsc.SEED_POINT if seeds else "",
            "preload": [] if is_second else list(self.policy.preload),
        }


def _refuse_sockets(access: Access) -> None:
    """runsc fails to start if it is told to mount a socket."""
    for path, mode in access.grants:
        if stat.S_ISSOCK(os.stat(path).st_mode):
            raise Unavailable(
                f"{'read' if mode == 'read' else 'write'}: gVisor can't connect to the host's "
                f"socket {path}; use the native back end"
            )


def _identity(policy: Policy) -> Identity:
    """Root inside is root only to gVisor's kernel, so it needn't be root on the host."""
    if policy.non_root or not host.is_privileged():
        return host.identity(policy.non_root)
    return host.identity(True)._replace(name="root", inside=(0, 0))


def _adapt(isolation: Isolation) -> Isolation:
    """Add ringfence's own code to the layout, and leave out the host's devices."""
    planned, found = isolation.layout, os.stat(PACKAGE)
    owner = (found.st_uid, found.st_gid) if isolation.user.switch else None
    root = [step for step in planned.mounts if step.kind == "root"]
    ours = [Mount("bind", MOUNTED_PACKAGE, PACKAGE, owner=owner)]
    ours += [Mount("carry", MOUNTED_PACKAGE, fresh=True)] * len(root)
    ours.append(Mount("text", f"{runsc.SEED_POINT}/.keep", "", folder=False))
    rest = [
        step
        for step in planned.mounts
        if step.kind != "root" and (step.target == "/dev/shm" or not within(step.target, "/dev"))
    ]
    return isolation._replace(layout=planned._replace(mounts=(*root, *ours, *rest)))


def _with_gvisors_own(limits: Limits) -> Limits:
    """The limits for all of gVisor on the host, which must leave room for its own needs."""
    tasks = limits.processes
    spare = _OWN_MEMORY + _TASK_MEMORY * min(tasks or _MOST_TASKS, _MOST_TASKS)
    return limits._replace(
        memory=limits.memory and limits.memory + limits.memory // 4 + spare,
        # On ptrace, each process may get a thread for each of gVisor's.
        processes=tasks and (tasks + 32) ** 2,
        cpus=limits.cpus and max(limits.cpus, os.cpu_count() or 1),
    )
