"""Counts what a box on this kernel uses: by its cgroup where there is one, else through /proc."""

import functools
import os
import time
from typing import NamedTuple

from ringfence.backends.base import Sample
from ringfence.backends.gauge import DiskGauge
from ringfence.linux import calls
from ringfence.linux.cgroup import Cgroup
from ringfence.linux.cgroup.charge import Charge
from ringfence.linux.processes import Process, ProcessTable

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
        self._charge = Charge(group, limits.memory, tmpfs)
        self._gauge = gauge
        self._scans = not {"memory", "pids", "cpuacct"} <= limits.by_cgroup
        self._kills = self._nameless = 0
        self._kernel_time = 0.0
        self._cpu = self._lost = self._last_scanned_cpu = self._next_slow_scan = 0.0
        self._victims: set[str] = set()
        self._begun = False

    def begin_run(self) -> None:
        if self._begun:
            self._charge.reset_peak()
        elif self._gauge:
            self._gauge.begin()
        self._begun = True

    def sample(self) -> Sample:
        limits, group = self._limits, self._group
        full = self._charge.read_tmpfs()
        processes = self._scan() if self._scans else []
        if "memory" in limits.by_cgroup:
            memory, peak = self._charge.read_memory()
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
            self._charge.in_tmpfs + (self._gauge.used if self._gauge else 0),
            full,
            self._charge.peak_with_files,
            self._kernel_time,
            self._table.written() if limits.count_writes else 0,
        )

    def survey_due(self, *, final: bool) -> bool:
        if self._gauge is None or self._limits.disk is None:
            return False
        return self._gauge.due(self._limits.disk - self._charge.in_tmpfs, final=final)

    def survey(self) -> None:
        if self._gauge:
            self._gauge.walk(self._table.nameless_files())

    def _scan(self) -> list[Process]:
        processes, cpu, self._kernel_time = self._table.scan()
        # The sum falls when a process ends that nobody waits for, but what it used stays used.
        # A fall that lasts for one scan is only a child that was reaped in the middle of it.
        self._lost += max(0.0, self._cpu - self._lost - max(cpu, self._last_scanned_cpu))
        self._cpu = max(self._cpu, cpu + self._lost)
        self._last_scanned_cpu = cpu
        return processes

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
