"""Assembles a box on E2B. The caller keeps a copy of the workspace that it has uploaded."""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Callable

from ringfence.backends import remote
from ringfence.backends.box import Box, Sample
from ringfence.backends.directories import Directories, DirectoryStorage
from ringfence.backends.e2b.lease import Lease
from ringfence.backends.replica import COPY_LESS
from ringfence.backends.reports import Report
from ringfence.errors import PolicyError
from ringfence.policy import format_size

OURS = "/tmp/.ringfence"  # Any user can make it, and `rm -r /tmp/*` leaves it.
WORKSPACE = f"{OURS}/workspace"
MAX_UPLOAD = 256 << 20
# Seconds that a request for usage may go unanswered. A stream can stall with no error, and a
# program can stop the shim.
SILENCE = 60.0


class _UploadedCopy(DirectoryStorage):
    is_remote = True

    def open_git_layer(self) -> None:
        """Only the workspace is uploaded."""


def start(directories: Directories, rent: Callable[[bytes], Lease], carried: frozenset[str]) -> Box:
    """The box takes over `directories`. `rent` is given an archive of the workspace."""
    try:
        lease = rent(_pack(directories) if directories.copies else b"")
    except BaseException:
        directories.remove()
        raise
    guest = remote.RemoteGuest(lease, carried)
    return Box(
        guest,
        guest.transport,
        lambda: remote.ReportedMeter(guest, _sample, SILENCE),
        _UploadedCopy(directories, WORKSPACE),
        interval=0.1,  # Each sample is a request.
        has_own_kernel=True,
    )


def _pack(directories: Directories) -> bytes:
    replica, left = directories.open_layer(), MAX_UPLOAD
    assert replica
    os.close(replica.fd)
    omitted = {f"./{path}" for path in replica.stand_ins()}

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        nonlocal left
        if (left := left - member.size - tarfile.BLOCKSIZE) < 0:
            raise PolicyError(
                f"workspace: it is uploaded, and has more than {format_size(MAX_UPLOAD)}; "
                f"{COPY_LESS}"
            )
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if member.name in omitted else member

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        archive.add(directories.cwd, ".", filter=admit)
    return packed.getvalue()


def _sample(report: Report) -> Sample:
    """The shim reads these from /proc, where refused forks aren't counted."""
    return Sample(
        cpu_time=report.cpu_time,
        kernel_time=report.kernel_time,
        is_replicating=report.is_replicating,
        memory=report.memory,
        memory_kills=report.memory_kills,
        tasks=report.tasks,
        refused_tasks=None,
        disk=report.disk,
    )
