"""The machine's counters, which its init reads from outside the guest's wall."""

from __future__ import annotations

import os
import struct
import time

from ringfence.linux.cgroup import Cgroup, Charge

# Requests. The guest itself asks with no letter, ahead of each job's end.
SAMPLE, BEGIN_RUN, SET_CLOCK = b"s", b"b", b"c"
CLOCK = struct.Struct("<Q")
# The request's letter; CPU microseconds; memory now, at its peak, and at its peak with files;
# memory kills; tasks; refused tasks; bytes on the tmpfs; whether that is full.
REPORT = struct.Struct("<c8Q?")


def ask(line: int, request: bytes) -> bytes:
    os.write(line, request or b".")
    return os.read(line, REPORT.size)


def serve(line: int, group: Cgroup, memory: int | None, tmpfs: int) -> None:
    """Returns when the guest has ended."""
    charge = Charge(group, memory, tmpfs)
    while request := os.read(line, 1 + CLOCK.size):
        kind = request[:1]
        if kind == SET_CLOCK:
            time.clock_settime_ns(time.CLOCK_REALTIME, *CLOCK.unpack(request[1:]))
        elif kind == BEGIN_RUN:
            charge.reset_peak()
        is_full = charge.read_tmpfs()
        used = *charge.read_memory(), charge.peak_with_files, group.oom_kills()
        counts = group.tasks(), group.refusals(), charge.in_tmpfs, is_full
        os.write(line, REPORT.pack(kind, int(group.cpu_time() * 1e6), *used, *counts))
