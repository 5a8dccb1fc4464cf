"""What a relay and a worker say to each other, besides the frames of `guest.wire`.

Before each START comes a REPORT with the box's `Plan`. The worker answers with usage reports,
CONNECT for a tool call (CARRY is the answer), and an EXIT that holds only the wait status.
"""

from __future__ import annotations

import marshal
from typing import NamedTuple

SIGABRT, SIGKILL = 6, 9  # A wait status has these on every system.


class Mount(NamedTuple):
    host: str
    inside: str
    writable: bool
    seeded: bool = False  # The caller may fill it even if programs can't write it.
    identity: tuple[int, int] | None = None  # the device and inode, if others could replace it


class Plan(NamedTuple):
    mounts: list[Mount]
    cwd: str
    env: dict[str, str]
    memory: int | None
    disk: int | None
    open_files: int | None
    noexec: bool

    def pack(self) -> bytes:
        return marshal.dumps(([tuple(mount) for mount in self.mounts], *self[1:]))

    @classmethod
    def unpack(cls, data: bytes) -> Plan:
        mounts, *rest = marshal.loads(data)
        return cls([Mount(*mount) for mount in mounts], *rest)
