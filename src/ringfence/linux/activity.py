"""Tells whether any process of a sandbox has run, for a hundredth of the cost of a sample.

Processes that haven't run can't have forked, so their own clocks are all there is to read.
"""

from __future__ import annotations

import os
from time import clock_gettime_ns

from ringfence.linux.processes import ProcessTable

_SCHEDULER_CLOCK = 2  # the kind that `clock_getcpuclockid` gives


class ActivityCheck:
    def __init__(self, pids: list[int]) -> None:
        self._clocks = [~pid << 3 | _SCHEDULER_CLOCK for pid in pids]
        self._times = [*map(clock_gettime_ns, self._clocks)]

    def has_moved(self) -> bool:
        try:
            return [*map(clock_gettime_ns, self._clocks)] != self._times
        except OSError:  # One has ended.
            return True


def take(guest: int, tasks: int) -> ActivityCheck | None:
    """Of the process behind the pidfd `guest`, and its descendants, which have `tasks` threads.

    None if they are changing, or if this /proc doesn't show them all.
    """
    try:
        proc = os.open("/proc", os.O_RDONLY)
        try:
            return _take(proc, guest, tasks)
        finally:
            os.close(proc)
    except (OSError, ValueError):
        return None


def _take(proc: int, guest: int, tasks: int) -> ActivityCheck | None:
    if os.readlink("self", dir_fd=proc) != str(os.getpid()):
        return None  # Its numbers are another namespace's.
    with open(f"/proc/self/fdinfo/{guest}", "rb") as file:
        pid = int(file.read().partition(b"\nPid:")[2].partition(b"\n")[0])
    if pid <= 1:
        return None
    table = ProcessTable(proc, pid)
    found = table.scan()[0]
    activity_check = ActivityCheck(
        [pid, *(int(process.pid.partition("/")[0]) for process in found)]
    )
    # A fork before a clock was read is in the second scan, and one after it moves that clock.
    is_whole = table.scan()[0] == found and sum(process.threads for process in found) >= tasks
    return activity_check if is_whole else None
