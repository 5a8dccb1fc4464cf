"""The caller's side of one sandbox on gVisor."""

from __future__ import annotations

import contextlib
import math
import os
import time

from ringfence.backends.base import Sample
from ringfence.backends.gvisor import guest  # noqa: F401  # Its bytecode gets cached.
from ringfence.backends.gvisor.agent import REPORT, REQUEST
from ringfence.backends.meter import Limits
from ringfence.backends.native.box import NativeBox, Source
from ringfence.errors import SandboxError
from ringfence.linux.proc import ProcessTable

_RECLAIM_TIME = 0.1  # seconds that gVisor may take to hand back a dead process's memory
_KILL_TIME = 5.0
_HONEST_TIME = 0.25  # seconds in the kernel that a full box may spend before it is suspected
_COUNT_AFTER_CPU, _COUNT_AFTER = 0.02, 1.0  # seconds


class GvisorBox(NativeBox):
    """The meter sees gVisor as a whole, and holds it to the source's wider limits.

    The host's kernel can't end one of gVisor's processes without ending them all. So the policy's
    `memory` is watched here, in the file that holds the programs' pages, and the guest kills.
    """

    def __init__(
        self,
        source: Source,
        expected: str,
        beside: GvisorBox | None,
        wanted: Limits,
        carried: frozenset[str],
    ) -> None:
        self._wanted, self.carried = wanted, carried
        self._has_run = False
        self._own_memory = 0
        self._own_cpu = self._cpu_time = self._kernel_time = 0.0
        self._kernel_time_seen: float | None = None
        self._pages = -1
        self._tasks = self._kills = self._held = 0
        self._counted = 0.0, 0.0  # when the guest was last asked, and the CPU time then
        self._is_counting = False
        self._kill_asked_at = self._kill_done_at = 0.0
        super().__init__(source, expected, beside)
        self.polices_memory = wanted.memory is not None
        self.interval = 0.01

    def adopt(self, names: list[str], fds: list[int]) -> None:
        # The shim sent these, so the guest has no say in what they are.
        last = [*["mounts"] * self._source.lends, "proc", "scratch"]
        super().adopt(["pid", *["template"] * (len(fds) > len(last) + 1), *last], fds)
        self._table = ProcessTable(self._named["proc"])
        self._fds.append(pages := _open_pages(self._named["proc"]))
        self._pages = pages
        self._own_memory, self._own_cpu = self._read_pages(), super().sample().cpu_time

    def begin_run(self) -> None:
        if self._meter is None:
            return
        # What was used since the last sample was the guest's, as no program was left to use it.
        self._own_cpu = super().sample().cpu_time - self._cpu_time
        if not self._has_run:
            self._has_run, self._own_memory = True, self._read_pages()
            if self._wanted.cpus:  # Only now, or it would slow the start.
                self._group.set_cpus(self._wanted.cpus)
        super().begin_run()

    def activity_check(self, tasks: int) -> None:
        """The host's processes are gVisor's, and not the programs that it counts."""

    def sample(self) -> Sample:
        if self._meter is None:
            return Sample(refused_tasks=None)
        whole, now = super().sample(), time.monotonic()
        if whole.memory_kills:
            self.kill()
        memory = max(0, self._read_pages() - self._own_memory)
        self._cpu_time = max(self._cpu_time, whole.cpu_time - self._own_cpu)
        self._police(memory, now)
        self._count(self._cpu_time, now)
        self._time_the_kernel()
        return whole._replace(
            cpu_time=self._cpu_time,
            memory=memory,
            peak_memory=0,
            peak_charge=0,
            memory_kills=whole.memory_kills + self._kills,
            tasks=self._tasks,
            refused_tasks=None,
            kernel_time=self._kernel_time,
        )

    def hear(self, report: bytes) -> None:
        if len(report) != REPORT.size:
            raise SandboxError("a damaged report")
        self._tasks, has_killed = REPORT.unpack(report)
        self._is_counting = False
        if has_killed and self._kill_asked_at:
            self._kill_asked_at, self._kill_done_at = 0.0, time.monotonic()

    def _read_pages(self) -> int:
        return os.fstat(self._pages).st_blocks * 512

    def _police(self, memory: int, now: float) -> None:
        # Only a victim's memory is waited for, or freeing a page at a time would do.
        is_falling, self._held = (
            memory < self._held and now < self._kill_done_at + _KILL_TIME,
            memory,
        )
        if self._wanted.memory is None or memory <= self._wanted.memory or is_falling:
            return
        if self._kill_asked_at:
            if now > self._kill_asked_at + _KILL_TIME:
                self.kill()
        elif now > self._kill_done_at + _RECLAIM_TIME:
            self._kill_asked_at = now
            self._kills += 1
            self.tell(REQUEST.pack(self._cpu_time, True))

    def _time_the_kernel(self) -> None:
        """The monitor's sign of a fork bomb. Forks that succeed and exits must not give it."""
        if self._tasks < (self._wanted.processes or math.inf):
            self._kernel_time_seen = None
            return
        now = self._table.scan()[2]
        seen = now + _HONEST_TIME if self._kernel_time_seen is None else self._kernel_time_seen
        self._kernel_time += max(0.0, now - seen)
        self._kernel_time_seen = max(now, seen)

    def _count(self, cpu_time: float, now: float) -> None:
        """Asking takes CPU time that a run is charged for, so an idle box is seldom asked."""
        then, cpu_then = self._counted
        is_due = cpu_time > cpu_then + _COUNT_AFTER_CPU or now > then + _COUNT_AFTER
        if is_due and self._has_run and not self._is_counting:
            self._counted, self._is_counting = (now, cpu_time), True
            self.tell(REQUEST.pack(cpu_time, False))

    @property
    def slow_to_release(self) -> bool:
        return True


def _open_pages(proc: int) -> int:
    """gVisor's memory file, among the descriptors of the processes in `proc`."""
    top = f"/proc/self/fd/{proc}"
    for pid in sorted(filter(str.isdigit, os.listdir(top)), key=int):
        with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
            for name in os.listdir(folder := f"{top}/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(f"{folder}/{name}") == "/memfd:runsc-memory (deleted)":
                        return os.open(f"{folder}/{name}", os.O_PATH)
    raise SandboxError("memory: this runsc's use of it can't be watched; use another back end")
