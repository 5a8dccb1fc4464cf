"""Reports a script's success ahead of its process's teardown, which is a third of a short run.

The worker notes its success in a resource limit that only real-time tasks use, and closes its
output. A program that fakes this gains nothing over exiting: the guest kills it at once.
"""

from __future__ import annotations

import os
import resource
import time

from ringfence.platform import HAS_PRLIMIT

_MAILBOX = 15  # RLIMIT_RTTIME
_MARK = 0x5246 << 44


def leave() -> None:
    """Called in the worker, just before it exits."""
    if not HAS_PRLIMIT:
        return
    try:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        resource.setrlimit(_MAILBOX, (_MARK | peak, resource.RLIM_INFINITY))
        os.closerange(1, 3)
    except (OSError, ValueError):
        pass


def read(pid: int) -> tuple[float, int] | None:
    """The CPU seconds and peak bytes of a worker that has called `leave`, or None."""
    if not HAS_PRLIMIT:
        return None
    try:
        note = resource.prlimit(pid, _MAILBOX)[0] ^ _MARK
        if not 0 <= note < 1 << 44:
            return None
        cpu_clock = ~pid << 3 | 2  # as clock_getcpuclockid makes it
        return time.clock_gettime(cpu_clock), note * 1024
    except OSError:
        return None
