"""Back ends whose namespaces are made by another program, the wrapper."""

from __future__ import annotations

import os
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from ringfence.backends.base import Finding
from ringfence.backends.blueprint import Blueprint, LinuxBackend
from ringfence.errors import Unavailable
from ringfence.plan.network_config import Needs
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.wrapped.blueprint import WrappedBlueprint

# Not the caller's PATH, which often leads into a project that sandboxes can write.
FOLDERS = [
    "/usr/bin",
    "/usr/local/bin",
    "/bin",
    "/run/wrappers/bin",
    "/run/current-system/sw/bin",
]


class Wrapper(LinuxBackend):
    level = "container"
    program: ClassVar[str]

    @abstractmethod
    def blueprint_class(self) -> type[WrappedBlueprint]: ...

    @abstractmethod
    def advice(self, path: str, problem: str) -> str:
        """The fix, when the program at `path` can't build an empty sandbox."""

    @abstractmethod
    def findings(self, path: str) -> list[Finding]:
        """What it lacks here, even though it works."""

    def draw(self, policy: Policy, needs: Needs) -> Blueprint:
        if not (path := self._find()):
            raise Unavailable(f"backend: {self.program} is not installed. {self._install()}")
        from ringfence.backends.wrapped.blueprint import draw

        known = self.prepared(policy, needs)
        return known or draw(self.blueprint_class(), path, policy, needs, self.plan_cache)

    def examine(self) -> list[Finding]:
        if not (path := self._find()):
            return [Finding(self.program, False, "not installed", self._install())]
        from ringfence.backends import host

        found = Finding(self.program, True, path)
        if problem := host.attempt(self, Policy()):
            return [found, Finding("sandbox", False, problem, self.advice(path, problem))]
        return [found, Finding("sandbox", True, "it built an empty one"), *self.findings(path)]

    def _find(self) -> str:
        paths = (f"{folder}/{self.program}" for folder in FOLDERS)
        return next((path for path in paths if os.access(path, os.X_OK)), "")

    def _install(self) -> str:
        return f"Run `sudo apt install {self.name}`, or the like for your distribution."
