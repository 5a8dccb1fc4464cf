"""The `gvisor` back end: programs run on gVisor's kernel, which `runsc` starts."""

from __future__ import annotations

import os

from ringfence.backends import programs
from ringfence.backends.blueprint import Blueprint, Finding, LinuxBackend
from ringfence.errors import Unavailable
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

_INSTALL = "Install it, with your distribution's package or gVisor's own:\nsudo apt install runsc"


class Gvisor(LinuxBackend):
    name = "gvisor"
    level = "container"
    applies = frozenset({"image"})

    def prepare_on_linux(self, policy: Policy, needs: Needs) -> Blueprint:
        if not (program := _find()):
            raise Unavailable("backend: runsc is not installed; run `sudo apt install runsc`")
        from ringfence.backends.gvisor import blueprint

        blueprint.refuse_unsupported(policy)
        known = self.prepared(policy, needs)
        return known or blueprint.prepare(program, policy, needs, self.plan_cache)

    def diagnose_on_linux(self) -> list[Finding]:
        if not (program := _find()):
            return [Finding("runsc", False, "not installed", _INSTALL)]
        from ringfence.backends import trial
        from ringfence.backends.gvisor import runsc
        from ringfence.linux import cgroup_host

        found = Finding("runsc", True, program)
        if problem := trial.attempt(self, Policy()):
            return [found, Finding("sandbox", False, problem, runsc.advice(problem))]
        groups = cgroup_host.find()
        detail = f"{groups.problem} The monitor stands in." if groups.problem else "writable"
        return [
            found,
            Finding("sandbox", True, f"it built an empty one, on {runsc.platform(program)}"),
            Finding("cgroups", not groups.problem, detail, groups.fix),
        ]


def _find() -> str:
    path = programs.find("runsc")
    return path and os.path.realpath(path)
