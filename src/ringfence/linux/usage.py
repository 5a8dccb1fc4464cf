"""What a cgroup would count and enforce, worked out from /proc."""

from __future__ import annotations

import functools
import os
import time

from ringfence.linux import calls
from ringfence.linux.processes import Process, ProcessTable

_SLOW_SCAN_EVERY = 0.1


class ProcessUsage:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self.cpu_time = self.kernel_time = 0.0
        self.kills = self._nameless = 0
        self._lost = self._last_scanned_cpu = self._next_slow_scan = 0.0
        self._victims: set[str] = set()

    def scan(self) -> list[Process]:
        processes, cpu, self.kernel_time = self._table.scan()
        # The sum falls when a process ends that nobody waits for, but what it used stays used.
        # A fall that lasts for one scan is only a child that was reaped in the middle of it.
        self._lost += max(0.0, self.cpu_time - self._lost - max(cpu, self._last_scanned_cpu))
        self.cpu_time = max(self.cpu_time, cpu + self._lost)
        self._last_scanned_cpu = cpu
        return processes

    def police_memory(self, processes: list[Process], limit: int | None) -> int:
        """Do what the kernel does in a cgroup: while there is too much, kill the largest."""
        if (now := time.monotonic()) >= self._next_slow_scan and processes:
            files = self._table.nameless_files()
            self._nameless = sum(f.st_blocks * 512 for f in files if f.st_dev == _memfd_device())
            self._next_slow_scan = now + max(_SLOW_SCAN_EVERY, 10 * (time.monotonic() - now))
        self._victims &= {process.pid for process in processes}
        living = [process for process in processes if process.pid not in self._victims]
        shares = sorted((self._table.memory(process), process) for process in living)
        # A mapped memfd is in both figures, so only the larger of the two can be relied on.
        total = used = max(sum(size for size, _ in shares), self._nameless if living else 0)
        while limit is not None and used > limit and shares:
            size, process = shares.pop()
            self._table.kill(process)
            self._victims.add(process.pid)
            self.kills += 1
            used -= size
            self._nameless = 0
        return total


@functools.cache
def _memfd_device() -> int:
    probe = calls.memfd_create("probe")
    try:
        return os.fstat(probe).st_dev
    finally:
        os.close(probe)
