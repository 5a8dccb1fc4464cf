"""Putting this process under an AppArmor profile or an SELinux context.

The label changes at once, not at the next `exec`, since a job may never call that. Run as a
program, this tries one label and says what came of it, so it imports nothing of ringfence's.
"""

from __future__ import annotations

import errno
import os
import sys

TAKEN = "taken"

_STACKED = "//&"
_ENFORCING = ("enforce)", "kill)")


def take(field: str, label: str) -> None:
    """`field` is "apparmor" or "selinux". It needs one thread, and a /proc that is writable."""
    try:
        # The shared file belongs to whichever module came first, so AppArmor has its own.
        own = field == "apparmor" and os.path.isdir("/proc/self/attr/apparmor")
        fd = os.open(f"/proc/self/attr/{'apparmor/' * own}current", os.O_RDWR)
        try:
            os.write(fd, os.fsencode("changeprofile " * (field == "apparmor") + label))
            # Through the same descriptor, as the new label may forbid opening another.
            shown = os.fsdecode(os.pread(fd, 4096, 0)).rstrip("\0\n")
        finally:
            os.close(fd)
    except OSError as error:
        raise OSError(error.errno, f"{field}: can't change to {label}: {error.strerror}") from None
    if not holds(field, label, shown):
        raise OSError(errno.EPERM, f"{field}: {label} is not enforced; the kernel shows {shown}")


def holds(field: str, label: str, shown: str) -> bool:
    """Whether a process whose label the kernel shows so is held to `label`."""
    if field == "selinux":
        return shown == label
    names, _, mode = shown.rpartition(" (")
    # Ubuntu may stack the new profile on the old one, which only narrows it.
    return mode in _ENFORCING and set(label.split(_STACKED)) <= set(names.split(_STACKED))


def _try(field: str, label: str) -> None:
    try:
        take(field, label)
        outcome = TAKEN
    except OSError as error:
        outcome = f"{error.errno} {error.strerror}"
    os.write(1, os.fsencode(outcome))
    os._exit(0)  # The label may forbid what an orderly exit does.


if __name__ == "__main__":
    _try(*sys.argv[1:])
