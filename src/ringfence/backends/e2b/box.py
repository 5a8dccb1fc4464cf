"""A remote sandbox, with a copy here of the workspace that it was sent."""

from __future__ import annotations

import io
import math
import os
import tarfile
import time
from collections.abc import Callable

from ringfence.backends import remote
from ringfence.backends.base import Sample
from ringfence.backends.directories import Directories
from ringfence.backends.e2b.lease import Lease
from ringfence.backends.e2b.shim import REPORT
from ringfence.backends.replica import COPY_LESS, Replica
from ringfence.errors import PolicyError, SandboxError
from ringfence.policy import format_size

OURS = "/tmp/.ringfence"  # Any user can make it, and `rm -r /tmp/*` leaves it.
WORKSPACE = f"{OURS}/workspace"
MAX_UPLOAD = 256 << 20
SILENCE = 60.0  # seconds that a question about usage may go unanswered


class E2BBox(remote.DistantBox):
    cwd = WORKSPACE
    interval = 0.1  # Each sample is a request.
    has_own_kernel = has_remote_files = True

    def __init__(
        self, directories: Directories, rent: Callable[[bytes], Lease], carried: frozenset[str]
    ) -> None:
        """It owns `directories`. `rent` is given an archive of the workspace."""
        self._directories, self._asked_at = directories, 0.0
        try:
            self._lease = rent(self._pack() if directories.copies else b"")
        except BaseException:
            directories.remove()
            raise
        super().__init__(self._lease.peer, carried)

    def _pack(self) -> bytes:
        replica, left = self.open_layer(), MAX_UPLOAD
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
            archive.add(self._directories.cwd, ".", filter=admit)
        return packed.getvalue()

    def sample(self) -> Sample:
        """A stream can stall with no error, and a program can stop the keeper."""
        if not self._has_asked:
            self._asked_at = time.monotonic()
        elif time.monotonic() - self._asked_at > SILENCE:
            self._asked_at = math.inf
            self.kill()
            raise SandboxError(f"it has not answered for {SILENCE:g} s")
        return super().sample()

    def decode(self, report: bytes) -> Sample:
        cpu, kernel, memory, kills, tasks, disk = REPORT.unpack(report)
        return Sample(cpu / 1e6, memory, 0, kills, tasks, None, disk, kernel_time=kernel / 1e6)

    def open_layer(self) -> Replica:
        replica = self._directories.open_layer()
        assert replica
        return replica

    def release(self) -> None:
        self._lease.end()
        self._lease.wait()
        self.forget()
        self._directories.remove()
