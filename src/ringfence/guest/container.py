"""What the guests of containers share, on this machine or on another, and with E2B's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from ringfence.linux import calls, labels


def check_labels(wanted: dict[str, str]) -> None:
    """Raise unless the engine has applied these AppArmor and SELinux labels."""
    for field, label in wanted.items():
        own = "apparmor/" * (field == "apparmor" and os.path.isdir("/proc/self/attr/apparmor"))
        with open(f"/proc/self/attr/{own}current") as file:
            shown = file.read().rstrip("\0\n")
        if not labels.holds(field, label, shown):
            raise OSError(0, f"{field}: {label} is not enforced; the kernel shows {shown}")


def restrict_job(restrict: Callable[[int], None], outbox: int) -> None:
    """Call `restrict`, and have the OOM killer prefer the job to the guest in the same cgroup."""
    restrict(outbox)
    with contextlib.suppress(OSError):  # Root's /proc is read-only.
        calls.write_file("/proc/self/oom_score_adj", b"1000")


def unpack(contents: bytes | None, folder: str) -> None:
    """Fill the workspace from an archive of the image's working folder, with no privilege."""
    if not contents:
        return
    import io
    import tarfile

    with tarfile.open(fileobj=io.BytesIO(contents)) as archive:
        archive.extraction_filter = lambda member, _: member
        for member in archive:
            member.name = member.name.lstrip("/").partition("/")[2]
            if member.islnk():
                member.linkname = member.linkname.lstrip("/").partition("/")[2]
            if member.name and not member.isdev():
                member.mode = member.mode & 0o777 | (0o700 if member.isdir() else 0o600)
                member.uid, member.gid = os.getuid(), os.getgid()
                member.uname = member.gname = ""
                archive.extract(member, folder)
