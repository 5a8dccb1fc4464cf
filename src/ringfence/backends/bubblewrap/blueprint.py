"""Plans a `bubblewrap` sandbox, in the caller, for what this host's bwrap can do."""

from __future__ import annotations

import functools
import os
import re
import stat
import subprocess

from ringfence.backends import host, scratch
from ringfence.backends.blueprint import Blueprint, PlanCache
from ringfence.backends.box import Box
from ringfence.backends.bubblewrap import options
from ringfence.backends.isolated import IsolatedBlueprint, Isolation
from ringfence.backends.launching import MOUNTED_PACKAGE
from ringfence.backends.wrapped import box, mounted, planning
from ringfence.backends.wrapped.planning import FirstBox, Wrapper
from ringfence.errors import Unavailable
from ringfence.linux import cgroup_host
from ringfence.plan.access import Access, resolve_access
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

FOLLOWS_NO_LINKS = (0, 12)
"""Before this version, a link on the way to a mount point leads bwrap to make files on the host."""


def prepare(program: str, policy: Policy, needs: Needs, plan_cache: PlanCache) -> Blueprint:
    host.require_kernel()
    user, access = host.identity(policy.non_root), resolve_access(policy)
    isolation = planning.plan_wrapped(policy, needs, user, access, can_supervise=True)
    key = isolation.without_runtime(), program, scratch.parent()
    return plan_cache.obtain(
        policy, needs, key, lambda: BubblewrapBlueprint(program, policy, isolation, access)
    )


class BubblewrapBlueprint(IsolatedBlueprint):
    backend = "bubblewrap"

    def __init__(self, program: str, policy: Policy, isolation: Isolation, access: Access) -> None:
        super().__init__(policy, mounted.adapt(isolation), scratch.parent(), cgroup_host.find())
        self._program, self._access = program, access
        self._wrapper = Wrapper(reaches_in=owns_namespaces(program))
        self.copies_files = planning.copies_files(access)
        planning.refuse_unsupported(self, self._wrapper)
        if policy.noexec and not self._wrapper.reaches_in:
            raise Unavailable(
                "noexec: a setuid bubblewrap can't enforce it; use the native back end"
            )
        if not (policy.non_root or self._wrapper.reaches_in):
            raise Unavailable("non_root: a setuid bubblewrap can't make a user root inside")

    def start(self, expected: str) -> Box:
        return self._start(expected, None)

    def start_beside(self, other: Box) -> Box:
        return self._start("", FirstBox.of(other))

    def _start(self, expected: str, first: FirstBox | None) -> Box:
        is_second = first is not None
        with mounted.new_folders(self, self._access, first) as folders:
            if first and version(self._program) < FOLLOWS_NO_LINKS:
                mounted.refuse_new_mounts_in_shared(self, first, "upgrade it to 0.12")
            command = planning.guest_command(self.python, MOUNTED_PACKAGE, is_second=is_second)
            translation = options.Options(self.isolation, self._wrapper, folders.directories, first)
            request = translation.request(self._program, command)
            plan = planning.wrapped_spec(
                self, self._wrapper, request, expected, is_second=is_second
            )
            return box.start(planning.launch(self, planning.SHIM, plan, plan["cwd"], folders))

    def describe(self) -> dict[str, list[str]]:
        flags = " ".join(options.namespaces(self.isolation, self._wrapper))
        return {
            "wrapper": [f"{self._program} {flags}"],
            "scratch space": [f"{self.disk}, with a copy for each overlay"],
            **super().describe(),
        }


@functools.cache
def version(program: str) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], capture_output=True, env={}, timeout=30).stdout
    return tuple(map(int, re.findall(rb"\d+", said)[:3]))


def owns_namespaces(program: str) -> bool:
    """Whether the caller will own bwrap's namespaces. Those of a setuid bwrap are root's."""
    return not os.stat(program).st_mode & stat.S_ISUID or not os.geteuid()
