"""Counts what a box on this kernel uses: by its cgroup where there is one, else through /proc."""

from typing import NamedTuple

from ringfence.backends.base import Sample
from ringfence.backends.disk_usage import DiskUsage
from ringfence.linux.cgroup import Cgroup, Cgroups
from ringfence.linux.cgroup.charge import Charge
from ringfence.linux.processes import ProcessTable
from ringfence.linux.usage import ProcessUsage


class Limits(NamedTuple):
    memory: int | None
    processes: int | None
    cpus: float | None
    disk: int | None
    count_writes: bool
    by_cgroup: frozenset[str]  # the controllers that work

    def make_group(self, groups: Cgroups) -> Cgroup:
        # A limit that is never reached, so that tasks are counted.
        processes = self.processes or 1 << 22
        return groups.create(memory=self.memory, processes=processes, cpus=self.cpus)


class Meter:
    def __init__(
        self,
        limits: Limits,
        group: Cgroup,
        proc: int,
        tmpfs: int | None,
        gauge: DiskUsage | None,
        guest_pid: int = 1,
    ) -> None:
        self._limits = limits
        self._group = group
        self._table = ProcessTable(proc, guest_pid)
        self._charge = Charge(group, limits.memory, tmpfs)
        self._gauge = gauge
        self._scans = not {"memory", "pids", "cpuacct"} <= limits.by_cgroup
        self._tally = ProcessUsage(self._table)
        self._begun = False

    def begin_run(self) -> None:
        if self._begun:
            self._charge.reset_peak()
        elif self._gauge:
            self._gauge.begin()
        self._begun = True

    def sample(self) -> Sample:
        limits, group, tally = self._limits, self._group, self._tally
        full = self._charge.read_tmpfs()
        processes = tally.scan() if self._scans else []
        if "memory" in limits.by_cgroup:
            memory, peak = self._charge.read_memory()
            kills = group.oom_kills()
        else:
            memory, peak = tally.police_memory(processes, limits.memory), 0
            kills = tally.kills
        counted = "pids" in limits.by_cgroup
        tasks = group.tasks() if counted else sum(process.threads for process in processes)
        return Sample(
            group.cpu_time() if "cpuacct" in limits.by_cgroup else tally.cpu_time,
            memory,
            peak,
            kills,
            tasks,
            group.refusals() if counted else None,
            self._charge.in_tmpfs + (self._gauge.used if self._gauge else 0),
            full,
            self._charge.peak_with_files,
            tally.kernel_time,
            self._table.written() if limits.count_writes else 0,
        )

    def survey_due(self, *, final: bool) -> bool:
        if self._gauge is None or self._limits.disk is None:
            return False
        return self._gauge.due(self._limits.disk - self._charge.in_tmpfs, final=final)

    def survey(self) -> None:
        if self._gauge:
            self._gauge.walk(self._table.nameless_files())
