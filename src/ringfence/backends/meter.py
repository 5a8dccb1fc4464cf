"""Counts what a box on this kernel uses: by its cgroup where there is one, else through /proc."""

import functools
import os
import time
from typing import NamedTuple

from ringfence.backends.base import Sample
from ringfence.backends.gauge import DiskGauge
from ringfence.linux import calls
from ringfence.linux.cgroup import Cgroup
from ringfence.linux.processes import Process, ProcessTable

# Below this, telling file cache from the program's own memory isn't worth a read.
_SMALL = 4 << 20
_SLOW_SCAN_EVERY = 0.1


class Limits(NamedTuple):
    memory: int | None
    processes: int | None
    cpus: float | None
    disk: int | None
    count_writes: bool
    by_cgroup: frozenset[str]  # the controllers that work


class Meter:
    def __init__(
        self,
        limits: Limits,
        group: Cgroup,
        proc: int,
        tmpfs: int | None,
        gauge: DiskGauge | None,
        guest_pid: int = 1,
    ) -> None:
        self._limits = limits
        self._group = group
        self._table = ProcessTable(proc, guest_pid)
        self._tmpfs = tmpfs
        self._gauge = gauge
        self._scans = not {"memory", "pids", "cpuacct"} <= limits.by_cgroup
        self._in_tmpfs = self._kills = self._nameless = self._cache = self._refund = 0
        self._peak_charge = 0
        self._kernel_time = 0.0
        self._cpu = self._lost = self._last_scanned_cpu = self._next_slow_scan = 0.0
        self._victims: set[str] = set()
        self._has_peak = True
        self._begun = False

    def begin_run(self) -> None:
        if self._begun:
            self._has_peak, self._cache = self._group.reset_peak(), 0
        elif self._gauge:
            self._gauge.begin()
        self._begun = True

    def sample(self) -> Sample:
        limits, group = self._limits, self._group
        full = self._read_tmpfs()
        processes = self._scan() if self._scans else []
        if "memory" in limits.by_cgroup:
            memory, peak = self._charged()
            self._kills = group.oom_kills()
        else:
            memory, peak = self._police_memory(processes), 0
        counted = "pids" in limits.by_cgroup
        tasks = group.tasks() if counted else sum(process.threads for process in processes)
        return Sample(
            group.cpu_time() if "cpuacct" in limits.by_cgroup else self._cpu,
            memory,
            peak,
            self._kills,
            tasks,
            group.refusals() if counted else None,
            self._in_tmpfs + (self._gauge.used if self._gauge else 0),
            full,
            self._peak_charge,
            self._kernel_time,
            self._table.written() if limits.count_writes else 0,
        )

    def survey_due(self, *, final: bool) -> bool:
        if self._gauge is None or self._limits.disk is None:
            return False
        return self._gauge.due(self._limits.disk - self._in_tmpfs, final=final)

    def survey(self) -> None:
        if self._gauge:
            self._gauge.walk(self._table.nameless_files())

    def _read_tmpfs(self) -> bool:
        if self._tmpfs is None:
            return False
        space = os.fstatvfs(self._tmpfs)
        self._in_tmpfs = (space.f_blocks - space.f_bfree) * space.f_frsize
        return space.f_bfree <= space.f_blocks // 100 or not space.f_ffree

    def _scan(self) -> list[Process]:
        processes, cpu, self._kernel_time = self._table.scan()
        # The sum falls when a process ends that nobody waits for, but what it used stays used.
        # A fall that lasts for one scan is only a child that was reaped in the middle of it.
        self._lost += max(0.0, self._cpu - self._lost - max(cpu, self._last_scanned_cpu))
        self._cpu = max(self._cpu, cpu + self._lost)
        self._last_scanned_cpu = cpu
        return processes

    def _charged(self) -> tuple[int, int]:
        """The program's memory now and at its peak: the cgroup's charge, less its files."""
        group = self._group
        memory, peak = group.memory(), (self._has_peak and group.peak()) or 0
        self._peak_charge = peak
        if max(memory, peak) > _SMALL or self._refund:
            cache, shared = group.memory_detail()
            refund = min(shared, self._in_tmpfs)
            if self._limits.memory is not None and refund != self._refund:
                # Files on tmpfs are charged as memory, but they have their own limit.
                group.set_memory(self._limits.memory + refund)
            self._refund = refund
            self._cache = max(self._cache, cache + refund)
            memory, peak = memory - cache - refund, peak - self._cache
        return max(0, memory), max(0, peak)

    def _police_memory(self, processes: list[Process]) -> int:
        """Do what the kernel does in a cgroup: while there is too much, kill the largest."""
        limit = self._limits.memory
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
            self._kills += 1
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
