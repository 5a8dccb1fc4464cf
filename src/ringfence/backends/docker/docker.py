"""The `docker` back end: a container for each sandbox."""

import os

from ringfence.backends.docker.backend import EngineBackend, runtime_folder


class Docker(EngineBackend):
    name = "docker"
    variable = "DOCKER_HOST"
    how_to_start = "Start Docker"

    def usual_sockets(self) -> list[str]:
        desktop = os.path.expanduser("~/.docker/run/docker.sock")
        return [f"{runtime_folder()}/docker.sock", desktop, "/var/run/docker.sock"]
