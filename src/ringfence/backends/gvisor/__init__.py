"""The `gvisor` back end: programs run on gVisor's kernel, which `runsc` starts."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from ringfence.backends.base import Backend, Blueprint, Finding
from ringfence.backends.wiring import NO_NEEDS, Needs
from ringfence.backends.wrapped import FOLDERS
from ringfence.errors import Unavailable
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.native.walls import Drawings

_INSTALL = "Install it, with your distribution's package or gVisor's own:\nsudo apt install runsc"


class Gvisor(Backend):
    name = "gvisor"
    level = "container"
    applies = frozenset({"image"})
    _drawings: Drawings | None = None

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if sys.platform != "linux":
            raise Unavailable(f"backend: gvisor needs Linux, and this is {sys.platform}")
        if not (program := _find()):
            raise Unavailable("backend: runsc is not installed; run `sudo apt install runsc`")
        from ringfence.backends.gvisor import blueprint
        from ringfence.backends.native.walls import Drawings

        blueprint.refuse_the_impossible(policy)
        drawings = self._drawings = self._drawings or Drawings()
        return drawings.recall(policy, needs) or blueprint.draw(program, policy, needs, drawings)

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        return self._drawings.recall(policy, needs) if self._drawings else None

    def diagnose(self) -> list[Finding]:
        if sys.platform != "linux":
            return [Finding("Linux", False, f"this is {sys.platform}", "Use a Linux VM.")]
        if not (program := _find()):
            return [Finding("runsc", False, "not installed", _INSTALL)]
        from ringfence.backends import trial
        from ringfence.backends.gvisor import runsc
        from ringfence.linux import cgroup

        found = Finding("runsc", True, program)
        if problem := trial.attempt(self, Policy()):
            return [found, Finding("sandbox", False, problem, runsc.advice(problem))]
        groups = cgroup.find()
        detail = f"{groups.problem} The monitor stands in." if groups.problem else "writable"
        return [
            found,
            Finding("sandbox", True, f"it built an empty one, on {runsc.platform(program)}"),
            Finding("cgroups", not groups.problem, detail, groups.fix),
        ]


def _find() -> str:
    paths = (f"{folder}/runsc" for folder in FOLDERS)
    return next((os.path.realpath(path) for path in paths if os.access(path, os.X_OK)), "")
