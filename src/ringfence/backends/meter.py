"""Measures a box on the caller's machine: by its cgroup where there is one, else through /proc.

`DiskUsage` measures what a box has written to the host's disks. Windows and macOS use that too, so
the Linux modules are imported late.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ringfence import safefs
from ringfence.backends.box import Meter, Sample

if TYPE_CHECKING:
    from ringfence.linux.cgroup import Cgroup
    from ringfence.linux.cgroup_host import Cgroups
    from ringfence.linux.usage import ProcessTable, ProcessUsage

ENTRY_COST = 256  # An empty file isn't free.


class DiskUsage:
    """How much a sandbox has added to folders on the host's disks.

    Walking them is slow, and the free space of a disk moves with everybody's writes. So the free
    space says when a walk is needed, and the walk says how much of the growth is the sandbox's.
    """

    def __init__(
        self,
        folders: Sequence[str],
        scratch: list[str],
        copies: Sequence[str] = (),
        copied_ns: int = 0,
    ) -> None:
        """All of `scratch` counts. In `folders`, only what changes after `begin` does.

        `copies` are in `scratch`, and what they held before `copied_ns` doesn't count.
        """
        self._folders = [*folders, *copies]
        self._copied_ns = copied_ns
        self._scratch = scratch
        self._disks = {os.stat(path).st_dev: path for path in (*folders, *scratch)}
        self._since = 0
        self._level = self._grown = self._grown_at_walk = 0
        self._next_walk = self._next_routine_walk = 0.0
        self.used = 0
        """As of the last walk."""

    def follow(self, other: DiskUsage) -> None:
        """Go on from the count of the box whose files this one shares."""
        other.begin()
        self.begin()
        other.ceiling()
        self._since, self.used = other._since, other.used
        self._grown, self._grown_at_walk = other._grown, other._grown_at_walk

    def begin(self) -> None:
        if self._since:
            return
        # File times come from a coarser clock.
        self._since = max(time.time_ns() - 20_000_000, self._copied_ns)
        self._level = self._read_level()
        self._next_routine_walk = time.monotonic() + 1

    def ceiling(self) -> int:
        """The most that can be in use now."""
        level = self._read_level()
        self._grown += max(0, level - self._level)
        self._level = level
        return self.used + self._grown - self._grown_at_walk

    def due(self, room: int, *, final: bool) -> bool:
        """Whether a walk is needed to tell that the sandbox is within `room` bytes."""
        if not self._since:
            return False
        ceiling, now = self.ceiling(), time.monotonic()
        if final:
            return ceiling >= 0.8 * room
        threshold = room if self.used >= 0.8 * room else 0.8 * room
        grown = ceiling > self.used and ceiling >= threshold
        # Somebody's deletions can hide the growth, so now and then there is a walk anyway.
        return now >= self._next_walk and (grown or now >= self._next_routine_walk)

    def walk(self, nameless: Iterable[os.stat_result]) -> None:
        """Bring `used` up to date. `nameless` are the files that are held but in no folder."""
        started, ceiling, grown = time.monotonic(), self.ceiling(), self._grown
        try:
            self.used = self._count(nameless)
        except OSError:
            # Something can't be walked, so all of the growth is charged to the sandbox.
            self.used = ceiling
        self._grown_at_walk = grown
        now = time.monotonic()
        self._next_walk = now + (now - started)
        self._next_routine_walk = now + max(1.0, 100 * (now - started))

    def _count(self, nameless: Iterable[os.stat_result]) -> int:
        sizes = {True: 0, False: 0}  # by whether the sandbox made the file
        seen: set[tuple[int, int]] = set()
        for found, is_new in self._changed(nameless):
            if (found.st_dev, found.st_ino) not in seen:
                seen.add((found.st_dev, found.st_ino))
                sizes[is_new] += max(found.st_blocks * 512, ENTRY_COST)
        # A big old file that was only touched is no growth.
        self.ceiling()
        return sizes[True] + min(sizes[False], max(0, self._grown - sizes[True]))

    def _changed(self, nameless: Iterable[os.stat_result]) -> Iterator[tuple[os.stat_result, bool]]:
        from ringfence.linux.calls import birth_time

        for top in _reachable(self._scratch):
            if top not in self._folders:
                yield from ((found, True) for _, _, found in safefs.walk(top))
        for top in self._folders:
            for folder, name, found in safefs.walk(top):
                if found.st_ctime_ns >= self._since:
                    yield found, (birth_time(folder, name) or 0) >= self._since
        yield from ((found, True) for found in nameless if found.st_dev in self._disks)

    def _read_level(self) -> int:
        level = 0
        for folder in self._disks.values():
            with contextlib.suppress(OSError):
                disk = os.statvfs(folder)
                level += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
                level += (disk.f_files - disk.f_ffree) * ENTRY_COST
        return level


def _reachable(scratch: list[str]) -> list[str]:
    """The parts of a scratch folder that the sandbox fills: all but an overlay's work folder."""
    paths = (f"{top}/{name}" for top in scratch for name in os.listdir(top))
    return [path for path in paths if not path.endswith((".work", ".merged"))]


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


class KernelMeter(Meter):
    """Reads a box's cgroup, and scans /proc for what the cgroup has no controller for."""

    def __init__(
        self,
        limits: Limits,
        group: Cgroup,
        proc: int,
        disk: DiskUsage | None,
        *,
        tmpfs: Sequence[int] = (),
        guest_pid: int = 1,
        pidfd: int | None = None,
        refusals: int | None = None,
    ) -> None:
        """`guest_pid` is as the /proc at `proc` shows it. The descriptors stay the box's.

        The first `tmpfs` is the one whose pages are excused from `memory`. The guest's `pidfd`
        allows activity checks. In the file `refusals`, a supervisor counts the forks it refuses.
        """
        from ringfence.linux.cgroup import Charge

        self._limits, self._group, self._disk = limits, group, disk
        self._pidfd, self._refusals = pidfd, refusals
        self._charge = Charge(group, limits.memory, next(iter(tmpfs), None))
        self._other_tmpfs = tmpfs[1:]
        self._begun = False
        self._table: ProcessTable | None = None
        self._scanned: ProcessUsage | None = None
        scans = not {"memory", "pids", "cpuacct"} <= limits.by_cgroup
        if scans or disk or limits.count_writes:
            # Not later, in the monitor's poll: a failed import there would leave the box unwatched.
            from ringfence.linux import usage

            self._table = usage.ProcessTable(proc, guest_pid)
            self._scanned = usage.ProcessUsage(self._table) if scans else None

    def begin_run(self) -> None:
        if self._begun:
            self._charge.reset_peak()
        elif self._disk:
            self._disk.begin()
        self._begun = True

    def sample(self) -> Sample:
        limits, group, scanned = self._limits, self._group, self._scanned
        is_full = self._charge.read_tmpfs()
        processes = scanned.scan() if scanned else []
        if scanned and "memory" not in limits.by_cgroup:
            memory, peak = scanned.police_memory(processes, limits.memory), 0
            kills = scanned.kills
        else:
            memory, peak = self._charge.read_memory()
            kills = group.oom_kills()
        counted = "pids" in limits.by_cgroup
        timed = "cpuacct" in limits.by_cgroup
        return Sample(
            cpu_time=scanned.cpu_time if scanned and not timed else group.cpu_time(),
            memory=memory,
            peak_memory=peak,
            memory_kills=kills,
            tasks=group.tasks() if counted else sum(process.threads for process in processes),
            refused_tasks=group.refusals() if counted else self._refused_by_supervisor(),
            disk=self._disk_used(),
            disk_full=is_full,
            peak_charge=self._charge.peak_with_files,
            kernel_time=scanned.kernel_time if scanned else 0.0,
            is_replicating=scanned.is_replicating if scanned else False,
            written=self._table.written() if self._table and limits.count_writes else 0,
        )

    def activity_check(self, tasks: int) -> Callable[[], bool] | None:
        try:
            from ringfence.linux import usage
        except (ImportError, OSError):  # Such as for want of a descriptor. Sampling then goes on.
            return None
        taken = None if self._pidfd is None else usage.take(self._pidfd, tasks)
        return taken.has_moved if taken else None

    def survey_due(self, *, final: bool) -> bool:
        if self._disk is None or self._limits.disk is None:
            return False
        return self._disk.due(self._limits.disk - self._charge.in_tmpfs, final=final)

    def survey(self) -> None:
        if self._disk and self._table:
            self._disk.walk(self._table.nameless_files())

    def _refused_by_supervisor(self) -> int | None:
        if self._refusals is None:
            return None
        return int.from_bytes(os.pread(self._refusals, 8, 0), "little")

    def _disk_used(self) -> int:
        used = self._charge.in_tmpfs + (self._disk.used if self._disk else 0)
        for space in map(os.fstatvfs, self._other_tmpfs):
            used += (space.f_blocks - space.f_bfree) * space.f_frsize
        return used
