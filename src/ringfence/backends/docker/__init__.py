"""The `docker` and `podman` back ends: a container for each sandbox."""
