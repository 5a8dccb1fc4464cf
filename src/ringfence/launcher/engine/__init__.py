"""A guest in a container that Docker or Podman has made."""
