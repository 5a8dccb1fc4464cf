"""Usage reports in a virtual machine: the guest passes each request on, and init answers it.

Init reads the programs' cgroup from outside the namespaces that confine them.
"""

from __future__ import annotations

import os
import struct
import time

from ringfence.backends.reports import SIZE, Report
from ringfence.linux.cgroup import Cgroup, Charge

# Requests. The guest itself asks with no letter, ahead of each job's end.
SAMPLE, BEGIN_RUN, SET_CLOCK = b"s", b"b", b"c"
CLOCK = struct.Struct("<Q")


def ask(line: int, request: bytes) -> bytes:
    """Runs in the guest. `line` leads to `serve`."""
    os.write(line, request or b".")
    return os.read(line, SIZE)


def serve(line: int, group: Cgroup, memory: int | None, tmpfs: int) -> None:
    """Runs in init, and returns when the guest has ended."""
    charge = Charge(group, memory, tmpfs)
    while request := os.read(line, 1 + CLOCK.size):
        kind = request[:1]
        if kind == SET_CLOCK:
            time.clock_settime_ns(time.CLOCK_REALTIME, *CLOCK.unpack(request[1:]))
        elif kind == BEGIN_RUN:
            charge.reset_peak()
        is_full = charge.read_tmpfs()
        used, peak = charge.read_memory()
        report = Report(
            request=kind,
            cpu_time=group.cpu_time(),
            memory=used,
            peak_memory=peak,
            peak_charge=charge.peak_with_files,
            memory_kills=group.oom_kills(),
            tasks=group.tasks(),
            refused_tasks=group.refusals(),
            disk=charge.in_tmpfs,
            disk_full=is_full,
        )
        os.write(line, report.pack())
