"""Counts what a box on this kernel uses: by its cgroup where there is one, else through /proc.

Measures what a sandbox has written to the host's disks.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ringfence.backends.box import Sample

if TYPE_CHECKING:
    from ringfence.linux.cgroup import Cgroup
    from ringfence.linux.cgroup_host import Cgroups

_MAX_DEPTH = 128
ENTRY_COST = 256  # An empty file isn't free.


class DiskUsage:
    """How much a sandbox has added to folders on the host's disks.

    Walking them is slow, and the free space of a disk moves with everybody's writes. So the free
    space says when a walk is needed, and the walk says how much of the growth is the sandbox's.
    """

    def __init__(
        self, folders: list[str], scratch: list[str], copies: Sequence[str] = (), copied_ns: int = 0
    ) -> None:
        """What the `copies`, which are in `scratch`, held before `copied_ns` doesn't count."""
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
        """Go on from the count of a box whose files we share."""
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
        started, ceiling, grown = time.monotonic(), self.ceiling(), self._grown
        try:
            self.used = self._count(nameless)
        except OSError:
            # It has put something out of our sight, so all of the growth is taken to be its own.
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
        from ringfence.linux.calls import birth_time  # Windows uses the rest of this class.

        for top in _reachable(self._scratch):
            if top not in self._folders:
                yield from ((found, True) for _, _, found in _stats(top, None, 0))
        for top in self._folders:
            for folder, name, found in _stats(top, None, 0):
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


def _stats(
    name: str, parent: int | None, depth: int
) -> Iterator[tuple[int | None, str, os.stat_result]]:
    try:
        found = os.lstat(name, dir_fd=parent)
        yield parent, name, found
        if not stat.S_ISDIR(found.st_mode):
            return
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:
        if os.lstat(name, dir_fd=parent).st_uid != os.geteuid():
            return  # Somebody else's folder is closed to the sandbox too.
        raise
    try:
        if depth > _MAX_DEPTH:
            raise OSError(errno.ELOOP, "too deep")
        for entry in os.listdir(folder):
            yield from _stats(entry, folder, depth + 1)
    finally:
        os.close(folder)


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
        # Windows and macOS use the rest of this module.
        from ringfence.linux.cgroup import Charge
        from ringfence.linux.proc import ProcessTable, ProcessUsage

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
