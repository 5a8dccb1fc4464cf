"""The `qemu` back end."""
