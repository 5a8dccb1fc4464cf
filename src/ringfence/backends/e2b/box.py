"""A remote sandbox, with a copy here of the workspace that it was sent."""

from __future__ import annotations

import io
import math
import os
import tarfile
import time
from collections.abc import Callable

from ringfence.backends import distant
from ringfence.backends.base import Sample
from ringfence.backends.e2b.rental import Rental
from ringfence.backends.grounds import Grounds
from ringfence.backends.replica import COPY_LESS, Replica
from ringfence.errors import PolicyError, SandboxError
from ringfence.launcher.e2b.keeper import REPORT
from ringfence.policy import format_size

OURS = "/tmp/.ringfence"  # Any user can make it, and `rm -r /tmp/*` leaves it.
WORKSPACE = f"{OURS}/workspace"
MAX_UPLOAD = 256 << 20
SILENCE = 60.0  # seconds that a question about usage may go unanswered


class E2BBox(distant.DistantBox):
    cwd = WORKSPACE
    interval = 0.1  # Each sample is a request.
    has_own_kernel = has_remote_files = True

    def __init__(
        self, grounds: Grounds, rent: Callable[[bytes], Rental], carried: frozenset[str]
    ) -> None:
        """It owns `grounds`. `rent` is given an archive of the workspace."""
        self._grounds, self._asked_at = grounds, 0.0
        try:
            self._rental = rent(self._pack() if grounds.copies else b"")
        except BaseException:
            grounds.remove()
            raise
        super().__init__(self._rental.peer, carried)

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
            archive.add(self._grounds.cwd, ".", filter=admit)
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
        replica = self._grounds.open_layer()
        assert replica
        return replica

    def release(self) -> None:
        self._rental.end()
        self._rental.wait()
        self.forget()
        self._grounds.remove()
