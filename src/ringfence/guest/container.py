"""What the guest is told in either kind of container."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import Any, Callable  # noqa: UP035

from ringfence.guest import confine
from ringfence.guest.python import script
from ringfence.guest.worker import Setup
from ringfence.linux import calls, labels


def check_labels(wanted: dict[str, str]) -> None:
    for field, label in wanted.items():
        own = "apparmor/" * (field == "apparmor" and os.path.isdir("/proc/self/attr/apparmor"))
        with open(f"/proc/self/attr/{own}current") as file:
            shown = file.read().rstrip("\0\n")
        if not labels.holds(field, label, shown):
            raise OSError(0, f"{field}: {label} is not enforced; the kernel shows {shown}")


def setup(plan: dict[str, Any], workspace: int, io: int) -> Setup:
    script.rehearse()
    script.freeze()
    usual = confine.setup(plan, workspace, io, [], os.fork)
    return usual._replace(seal=partial(_seal, usual.seal))


def _seal(seal: Callable[[int], None], outbox: int) -> None:
    seal(outbox)
    # The guest shares the jobs' cgroup, so they must be the kernel's first choice to kill.
    with contextlib.suppress(OSError):  # Root's /proc is read-only.
        calls.write_file("/proc/self/oom_score_adj", b"1000")


def unpack(contents: bytes, folder: str) -> None:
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
                member.uid, member.gid, member.uname, member.gname = (
                    os.getuid(),
                    os.getgid(),
                    "",
                    "",
                )
                archive.extract(member, folder)
