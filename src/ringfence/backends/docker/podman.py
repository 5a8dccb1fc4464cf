"""The `podman` back end: the same as `docker`, through Podman's service."""

import os

from ringfence.backends.docker.backend import EngineBackend, runtime_folder


class Podman(EngineBackend):
    name = "podman"
    variable = "CONTAINER_HOST"
    how_to_start = "Run `systemctl --user start podman.socket`"

    def usual_sockets(self) -> list[str]:
        return [f"{runtime_folder() if os.geteuid() else '/run'}/podman/podman.sock"]
