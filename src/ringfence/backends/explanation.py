"""Turns the guest's notes about refused calls into denials, each with the change that allows it."""

import os
from collections.abc import Sequence

from ringfence.paths import within
from ringfence.policy import Policy
from ringfence.result import Denial


def explain(note: bytes, policy: Policy, hidden: Sequence[str]) -> Denial | None:
    """None if the host would have refused it too. The note is the sandbox's, and so hostile."""
    kind, text = note[:1], os.fsdecode(note[1:4097])
    if kind == b"c" and text.isascii() and text.isdigit() and len(text) < 5:
        from ringfence.linux.seccomp.numbers import numbers

        names = {number: name for name, number in numbers(os.uname().machine).items()}
        fix = "allow it in a profile in Docker's format, and name that in seccomp (--seccomp FILE)"
        return Denial("syscall", names.get(int(text), text), fix)
    if kind not in (b"r", b"w") or "\0" in text or not text.startswith("/"):
        return None
    path, field = os.path.normpath(text), "read" if kind == b"r" else "write"
    place = path if field == "read" or os.path.lexists(path) else os.path.dirname(path)
    usable = os.access(place, os.R_OK if field == "read" else os.W_OK)
    if not usable or place == "/" or within(path, "/proc"):
        return None
    if any(within(path, folder) for folder in hidden):
        return Denial(field, path, "remove what matches it from hide")
    if within(path, "/dev") and not within(path, "/dev/shm"):
        return Denial.fixed_by("device", path, "devices", path) if place == path else None
    if field == "write" and policy.read_only:
        return Denial(field, path, "turn read_only off, and add the path to write")
    return Denial.fixed_by(field, path, field, place)
