"""Counts what a box uses on macOS, and ends the processes that take it past a limit."""

import contextlib
import os
import signal
import threading

from ringfence.backends.box import Meter, Sample
from ringfence.backends.meter import DiskUsage, Limits
from ringfence.platform import darwin
from ringfence.platform.darwin_processes import Family


class MacMeter(Meter):
    def __init__(
        self, limits: Limits, disk: DiskUsage | None, guest_pid: int, mark: str = ""
    ) -> None:
        self._limits = limits
        self._disk = disk
        self._guest = guest_pid
        self._family = Family(guest_pid, mark)
        self._guard = threading.Lock()
        self._begun = False
        self._memory_kills = self._refused = self._written = 0
        self._cpu = self._lost = self._last_sum = 0.0
        self._victims: set[int] = set()  # by serial
        self._writers: dict[int, int] = {}  # bytes by serial

    def begin_run(self) -> None:
        if self._disk and not self._begun:
            self._disk.begin()
        self._begun = True

    def sample(self) -> Sample:
        used = {each: darwin.usage(each.pid) for each in self._scan()}
        self._victims &= {each.serial for each in used}
        living = [each for each in used if not each.ended and each.serial not in self._victims]
        memory = {each: used[each].memory for each in living}
        threads = {each: darwin.threads(each.pid) for each in living}
        self._memory_kills += self._cut(
            memory, self._limits.memory, sorted(living, key=memory.__getitem__)
        )
        self._refused += self._cut(threads, self._limits.processes, living)
        # The guest is what pauses the jobs for `cpus`, and a job is able to stop it.
        if (guest := darwin.process(self._guest)) and guest.stopped:
            self.kill_all()
            _signal(self._guest, signal.SIGCONT)
        writers = {each.serial: usage.written for each, usage in used.items()}
        self._written += sum(max(0, n - self._writers.get(key, 0)) for key, n in writers.items())
        self._writers = writers
        return Sample(
            cpu_time=self._count_cpu(list(used.values())),
            memory=sum(memory.values()),
            memory_kills=self._memory_kills,
            tasks=sum(threads.values()),
            refused_tasks=self._refused,
            disk=self._disk.used if self._disk else 0,
            written=self._written,
        )

    def survey_due(self, *, final: bool) -> bool:
        room = self._limits.disk
        return bool(self._disk and room and self._disk.due(room, final=final))

    def survey(self) -> None:
        if self._disk:
            self._disk.walk(f for each in self._scan() for f in darwin.nameless_files(each.pid))

    def kill_all(self) -> bool:
        """Send SIGKILL to every process but the guest. False if there was none."""
        living = [each for each in self._scan() if not each.ended]
        # By group too, which takes the children that were forked since the scan.
        for group in {each.group for each in living} - {self._guest, os.getpgrp(), 0, 1}:
            _signal(-group)
        for each in living:
            _signal(each.pid)
        return bool(living)

    def _scan(self) -> list[darwin.Process]:
        with self._guard:
            return list(self._family.scan().values())

    def _cut(
        self, shares: dict[darwin.Process, int], limit: int | None, victims: list[darwin.Process]
    ) -> int:
        """Kill from the end of `victims` until the rest are within `limit`, and count them."""
        total, count = sum(shares.values()), 0
        for each in reversed(victims):
            if limit is None or total <= limit:
                break
            _signal(each.pid)
            self._victims.add(each.serial)
            total, count = total - shares[each], count + 1
        return count

    def _count_cpu(self, used: list[darwin.Usage]) -> float:
        total = sum(each.cpu_time + each.children_cpu_time for each in used)
        total += darwin.usage(self._guest).children_cpu_time
        # An orphan takes its time with it when launchd reaps it. A fall that lasts for one sample
        # is only a child that was reaped in the middle of it.
        self._lost += max(0.0, self._cpu - self._lost - max(total, self._last_sum))
        self._cpu, self._last_sum = max(self._cpu, total + self._lost), total
        return self._cpu


def _signal(target: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)
