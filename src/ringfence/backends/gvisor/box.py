"""Assembles a box on gVisor: a native box with a meter of its own. It runs in the caller."""

from __future__ import annotations

import contextlib
import math
import os
import time

from ringfence.backends import fork_server, reports
from ringfence.backends.box import Box, Meter, Sample, Transport
from ringfence.backends.gvisor import guest  # noqa: F401  # Its bytecode gets cached.
from ringfence.backends.gvisor.agent import REQUEST
from ringfence.backends.meter import Limits
from ringfence.errors import SandboxError
from ringfence.linux.proc import fd_path
from ringfence.linux.usage import ProcessTable

_RECLAIM_TIME = 0.1  # seconds that gVisor may take to hand back a dead process's memory
_KILL_TIME = 5.0
_HONEST_TIME = 0.25  # seconds in the kernel that a full box may spend before it is suspected
_COUNT_AFTER_CPU, _COUNT_AFTER = 0.02, 1.0  # seconds


class _GvisorMeter(Meter):
    """The host's kernel sees gVisor as a whole, and holds it to wider limits than the policy's.

    That kernel can't end one of gVisor's processes without ending them all. So the policy's
    `memory` is watched here, in the file that holds the programs' pages, and the guest kills.
    """

    def __init__(
        self, whole: Meter, launcher: fork_server.ForkedGuest, transport: Transport, wanted: Limits
    ) -> None:
        self._whole, self._launcher, self._wanted = whole, launcher, wanted
        self._tell = transport.tell
        self._table = ProcessTable(transport.named["proc"])
        self._pages = transport.keep(_open_pages(transport.named["proc"]))
        self._own_memory, self._own_cpu = self._read_pages(), whole.sample().cpu_time
        self._has_run = False
        self._cpu_time = self._kernel_time = 0.0
        self._kernel_time_seen: float | None = None
        self._tasks = self._kills = self._held = 0
        self._counted = 0.0, 0.0  # when the guest was last asked, and the CPU time then
        self._is_counting = False
        self._kill_asked_at = self._kill_done_at = 0.0

    def begin_run(self) -> None:
        # What was used since the last sample was the guest's, as no program was left to use it.
        self._own_cpu = self._whole.sample().cpu_time - self._cpu_time
        if not self._has_run:
            self._has_run, self._own_memory = True, self._read_pages()
            if self._wanted.cpus:  # Only now, or it would slow the start.
                self._launcher.group.set_cpus(self._wanted.cpus)
        self._whole.begin_run()

    def survey_due(self, *, final: bool) -> bool:
        return self._whole.survey_due(final=final)

    def survey(self) -> None:
        self._whole.survey()

    def sample(self) -> Sample:
        whole, now = self._whole.sample(), time.monotonic()
        if whole.memory_kills:
            self._launcher.kill()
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
        heard = reports.parse(report)
        self._tasks = heard.tasks
        self._is_counting = False
        if heard.memory_kills and self._kill_asked_at:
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
                self._launcher.kill()
        elif now > self._kill_done_at + _RECLAIM_TIME:
            self._kill_asked_at = now
            self._kills += 1
            self._tell(REQUEST.pack(self._cpu_time, True))

    def _time_the_kernel(self) -> None:
        """Count kernel time only while the box is full: the monitor takes it for a fork bomb."""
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
            self._tell(REQUEST.pack(cpu_time, False))


def start(
    source: fork_server.Source,
    expected: str,
    beside: Box | None,
    wanted: Limits,
    carried: frozenset[str],
) -> Box:
    """`wanted` are the policy's limits. The source's have room for gVisor itself."""
    launcher, transport, storage = fork_server.fork(source, expected, beside)

    def rename(words: list[str], count: int) -> list[str]:
        # The shim sent the descriptors, so the guest has no say in what they are.
        last = [*["mounts"] * source.lends, "proc", "scratch"]
        return ["pid", *["template"] * (count > len(last) + 1), *last]

    def open_meter() -> Meter:
        whole = fork_server.open_meter(source, launcher, transport, storage)
        return _GvisorMeter(whole, launcher, transport, wanted)

    transport.carried, transport.rename = carried, rename
    polices_memory = wanted.memory is not None
    return Box(
        launcher, transport, open_meter, storage, interval=0.01, polices_memory=polices_memory
    )


def _open_pages(proc: int) -> int:
    """gVisor's memory file, among the descriptors of the processes in `proc`."""
    top = fd_path(proc)
    for pid in sorted(filter(str.isdigit, os.listdir(top)), key=int):
        with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
            for name in os.listdir(folder := f"{top}/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(f"{folder}/{name}") == "/memfd:runsc-memory (deleted)":
                        return os.open(f"{folder}/{name}", os.O_PATH)
    raise SandboxError("memory: this runsc's use of it can't be watched; use another back end")
