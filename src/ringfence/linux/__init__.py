"""Linux's mechanisms, called through ctypes: mounts, privilege, seccomp, Landlock, cgroups, /proc.

These modules know nothing of policies. Most run both on the host and in guests.
"""

RESOLVER = "127.0.0.53"
"""The address at which a sandbox finds its DNS resolver."""
