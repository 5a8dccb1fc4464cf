"""The `native` back end: Linux namespaces, Landlock, seccomp and cgroups."""

import os

from ringfence.backends.blueprint import Blueprint, Finding, LinuxBackend
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy


class Native(LinuxBackend):
    name = "native"
    level = "container"
    applies = frozenset({"image", "apparmor", "selinux"})

    def prepare_on_linux(self, policy: Policy, needs: Needs) -> Blueprint:
        from ringfence.backends.native import blueprint

        return self.prepared(policy, needs) or blueprint.prepare(policy, needs, self.plan_cache)

    def diagnose_on_linux(self) -> list[Finding]:
        from ringfence.backends import host
        from ringfence.linux import cgroup_host, landlock

        version, groups = landlock.abi(), cgroup_host.find()
        is_recent = host.kernel() >= host.OLDEST_KERNEL
        have = ", ".join(sorted(groups.controllers))
        return [
            Finding("kernel", is_recent, os.uname().release, "Upgrade to Linux 5.12."),
            self._try_namespaces(),
            Finding(
                "Landlock",
                version >= landlock.OLDEST_USABLE,
                f"ABI {version}" if version else "absent; mounts alone confine files",
                "Use Linux 5.19 or later, with landlock in the lsm= boot parameter.",
            ),
            Finding(
                "cgroups",
                not groups.problem,
                f"{groups.problem} The monitor stands in."
                if groups.problem
                else f"v{groups.version}: {have}",
                groups.fix,
            ),
        ]

    def _try_namespaces(self) -> Finding:
        """Start a whole box, since some hosts allow a namespace and refuse the mounts in it."""
        from ringfence.backends import host, trial

        if problem := trial.attempt(self, Policy()):
            fix = host.namespace_fix(in_full=True)
            return Finding("namespaces", False, problem.partition("; ")[0], fix)
        user = "as root" if host.is_privileged() else "as an ordinary user"
        return Finding("namespaces", True, user)
