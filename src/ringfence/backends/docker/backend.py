"""The `docker` and `podman` back ends: a container for each sandbox, made through Docker's API.

`local.py` plans for an engine that shares the caller's files, and `remote.py` for any other.
"""

from __future__ import annotations

import os
from abc import abstractmethod
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar

from ringfence.backends.blueprint import Blueprint, Driver, Finding
from ringfence.errors import Unavailable
from ringfence.extras import install_command
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.docker.client import Engine


class EngineBackend(Driver):
    level = "container"
    applies = frozenset({"image", "apparmor", "selinux"})
    variable: ClassVar[str]
    """Names the engine's address. If it is set, no other is tried."""
    how_to_start: ClassVar[str]

    @abstractmethod
    def usual_sockets(self) -> list[str]: ...

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        engine = self._engine()
        if engine.is_local:
            from ringfence.backends.docker import local

            return local.prepare(engine, policy, needs)
        from ringfence.backends.docker import remote

        return remote.prepare(engine, policy, needs)

    def diagnose(self) -> list[Finding]:
        try:
            engine = self._engine()
        except Unavailable as error:
            problem, _, fix = str(error).removeprefix("backend: ").partition(". ")
            return [Finding("engine", False, problem, fix)]
        found = [Finding("engine", True, engine.describe())]
        if not engine.is_local:
            return found  # A trial would pull an image.
        from ringfence.backends import trial

        problem, have = trial.attempt(self, Policy()), ", ".join(sorted(engine.controllers))
        delegate = "Give the engine cgroup v2, with the controllers delegated if it is rootless."
        return [
            *found,
            Finding("sandbox", not problem, problem or "it built an empty one"),
            Finding("cgroups", bool(have), have or "none; the monitor stands in", delegate),
        ]

    def _engine(self) -> Engine:
        """Connect. With no socket there, this fails before the SDK's slow import."""
        named = os.environ.get(self.variable, "")
        places = [named] if named else [f"unix://{path}" for path in self.usual_sockets()]
        there = (p for p in places if not p.startswith("unix://") or os.path.exists(p[7:]))
        if not (address := next(there, "")):
            raise Unavailable(
                f"backend: there is no engine at {' or '.join(places)}. {self.how_to_start}, or "
                f"set {self.variable} to its address."
            )
        if not find_spec("docker"):
            raise Unavailable(
                f"backend: the Docker SDK is not installed; run: {install_command('docker')}"
            )
        from ringfence.backends.docker import client

        return client.connect(self.name, address)


class Docker(EngineBackend):
    name = "docker"
    variable = "DOCKER_HOST"
    how_to_start = "Start Docker"

    def usual_sockets(self) -> list[str]:
        desktop = os.path.expanduser("~/.docker/run/docker.sock")
        return [f"{_runtime_folder()}/docker.sock", desktop, "/var/run/docker.sock"]


class Podman(EngineBackend):
    name = "podman"
    variable = "CONTAINER_HOST"
    how_to_start = "Run `systemctl --user start podman.socket`"

    def usual_sockets(self) -> list[str]:
        return [f"{_runtime_folder() if os.geteuid() else '/run'}/podman/podman.sock"]


def _runtime_folder() -> str:
    return os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
