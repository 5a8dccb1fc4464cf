"""Back ends whose namespaces are made by another program, the wrapper."""

from __future__ import annotations

import os
import sys
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from ringfence.backends.base import Backend, Blueprint, Finding
from ringfence.backends.wiring import NO_NEEDS, Needs
from ringfence.errors import Unavailable
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.native.walls import Drawings
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint

# Not the caller's PATH, which often leads into a project that sandboxes can write.
FOLDERS = [
    "/usr/bin",
    "/usr/local/bin",
    "/bin",
    "/run/wrappers/bin",
    "/run/current-system/sw/bin",
]


class Wrapper(Backend):
    level = "container"
    program: ClassVar[str]
    _drawings: Drawings | None = None

    @abstractmethod
    def blueprint_class(self) -> type[WrappedBlueprint]: ...

    @abstractmethod
    def advice(self, path: str, problem: str) -> str:
        """The fix, when the program at `path` can't build an empty sandbox."""

    @abstractmethod
    def findings(self, path: str) -> list[Finding]:
        """What it lacks here, even though it works."""

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if sys.platform != "linux":
            raise Unavailable(f"backend: {self.name} needs Linux, and this is {sys.platform}")
        if not (path := self._find()):
            raise Unavailable(f"backend: {self.program} is not installed. {self._install()}")
        from ringfence.backends.native.walls import Drawings
        from ringfence.backends.wrapped.blueprint import draw

        drawings = self._drawings = self._drawings or Drawings()
        known = drawings.recall(policy, needs)
        return known or draw(self.blueprint_class(), path, policy, needs, drawings)

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        return self._drawings.recall(policy, needs) if self._drawings else None

    def diagnose(self) -> list[Finding]:
        if sys.platform != "linux":
            return [Finding("Linux", False, f"this is {sys.platform}", "Use a Linux VM.")]
        if not (path := self._find()):
            return [Finding(self.program, False, "not installed", self._install())]
        from ringfence.backends import trial

        found = Finding(self.program, True, path)
        if problem := trial.attempt(self, Policy()):
            return [found, Finding("sandbox", False, problem, self.advice(path, problem))]
        return [found, Finding("sandbox", True, "it built an empty one"), *self.findings(path)]

    def _find(self) -> str:
        paths = (f"{folder}/{self.program}" for folder in FOLDERS)
        return next((path for path in paths if os.access(path, os.X_OK)), "")

    def _install(self) -> str:
        return f"Run `sudo apt install {self.name}`, or the like for your distribution."
