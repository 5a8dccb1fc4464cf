"""The `firecracker` back end."""
