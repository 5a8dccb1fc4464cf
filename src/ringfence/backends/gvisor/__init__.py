"""The `gvisor` back end: programs run on the kernel that `runsc` starts."""
