"""The caller's connection to one engine: what the engine can enforce, and its errors explained."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import docker
import docker.errors
import docker.utils

from ringfence.errors import Unavailable
from ringfence.platform import HAS_NAMESPACES

GREETING_TIME = 5  # seconds; "auto" waits this long for an engine that doesn't answer
REQUEST_TIME = 50
FAILURES = (docker.errors.DockerException, OSError)  # The HTTP library's are OSErrors.

_OLDEST_API = "1.41"
_CONNECTIONS = 64
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_CONTROLLERS = {"memory": "MemoryLimit", "pids": "PidsLimit", "cpu": "CpuCfsQuota"}

_known: dict[object, Engine] = {}


class Engine:
    def __init__(self, backend: str, address: str) -> None:
        self.backend, self.address = backend, address
        if not address.startswith(("unix://", "tcp://", "http://", "https://")):
            raise Unavailable(
                f"backend: {address} is not a unix:// or tcp:// address. For ssh, forward the "
                "engine's socket with `ssh -L`."
            )
        with self.asking("backend"):
            self.api = open_api(address)
            self._version = self.api.version()
            info = self.api.info()
        if info.get("OSType") != "linux":
            raise Unavailable("backend: the engine runs no Linux containers. Switch it to those.")
        options = [each.split(",")[0] for each in info.get("SecurityOptions") or ()]
        self.security = {option.removeprefix("name=") for option in options}
        self.is_rootless = "rootless" in self.security or bool(info.get("Rootless"))
        self.is_podman = "Podman" in str(self._version.get("Components"))
        self.architecture: str = _ARCHITECTURES.get(info["Architecture"], info["Architecture"])
        self.limits_swap = bool(info.get("SwapLimit"))
        self.controllers = self._controllers(info)
        self.is_local = self._shares_our_files(info)
        self.importing = threading.Lock()
        self.memo: dict[object, Any] = {}
        """What other modules have worked out for this engine."""

    def describe(self) -> str:
        kind = "Podman" if self.is_podman else "Docker"
        notes = ", rootless" * self.is_rootless + ", remote" * (not self.is_local)
        return f"{kind} {self._version.get('Version')} at {self.address}{notes}"

    def explain(self, error: Exception) -> str:
        if isinstance(error, docker.errors.APIError):
            return " ".join(f"the engine says: {error.explanation or error}".split())
        if "Permission denied" in str(error):
            return f"this user may not use the engine at {self.address}. Use a rootless one."
        if "SSL" in str(error) or isinstance(error, docker.errors.TLSParameterError):
            return f"TLS to the engine at {self.address} failed. Check DOCKER_CERT_PATH."
        return f"the engine at {self.address} has stopped, or does not answer. Start it again."

    @contextlib.contextmanager
    def asking(self, field: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            blamed = field if isinstance(error, docker.errors.APIError) else "backend"
            raise Unavailable(f"{blamed}: {self.explain(error)}") from None

    def _controllers(self, info: dict[str, Any]) -> frozenset[str]:
        on_v1 = info.get("CgroupVersion") != "2"
        if info.get("CgroupDriver") == "none" or (self.is_rootless and on_v1):
            return frozenset()
        return frozenset(
            {"cpuacct", *(name for name, key in _CONTROLLERS.items() if info.get(key))}
        )

    def _shares_our_files(self, info: dict[str, Any]) -> bool:
        """The guest checks each mount, so a wrong "yes" can only make a start fail."""
        if not HAS_NAMESPACES or os.environ.get("RINGFENCE_ENGINE") == "remote":
            return False
        here = os.uname()
        is_here = (info.get("Name"), info.get("KernelVersion")) == (here.nodename, here.release)
        if not (is_here and self.address.startswith("unix://")):
            return False
        if self.is_rootless:
            return os.stat(self.address.removeprefix("unix://")).st_uid == os.geteuid()
        from ringfence.backends import host

        return bool(os.geteuid()) or host.is_privileged()


def open_api(address: str) -> Any:
    """Not `from_env`, which would hand the user's proxy settings to each container."""
    environment = {**os.environ, "DOCKER_HOST": address}
    options = {} if address.startswith("unix://") else docker.utils.kwargs_from_env(environment)
    tls = options.get("tls", False)

    def speaking(version: str) -> Any:
        api = docker.APIClient(address, version, REQUEST_TIME, tls, max_pool_size=_CONNECTIONS)
        api.trust_env = False  # The web's proxy and authorities are not the engine's.
        return api

    with speaking(_OLDEST_API) as first:  # Podman is slow to answer anything but this.
        answer = first.get(f"{first.base_url}/_ping", timeout=GREETING_TIME)
        return speaking(answer.headers.get("API-Version", _OLDEST_API))


def connect(backend: str, address: str) -> Engine:
    key = backend, address, os.geteuid(), os.environ.get("RINGFENCE_ENGINE")
    return _known.get(key) or _known.setdefault(key, Engine(backend, address))


os.register_at_fork(after_in_child=_known.clear)
