"""Assembles a box for a virtual machine, whose shim is the VM supervisor. It runs in the caller."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Mapping

from ringfence import safefs
from ringfence.backends.box import Box, Meter, Sample, marshalled, unnamed
from ringfence.backends.reports import Report, parse
from ringfence.backends.vm import reports
from ringfence.backends.wrapped import box as wrapped
from ringfence.backends.wrapped.box import Launch, Shim
from ringfence.guest import wire
from ringfence.linux import calls
from ringfence.linux.usage import ProcessTable

_READING_TIME = 60.0  # for a plan that is larger than the channel's buffer
_RESTS = 4  # times as long as the last answer took
_LONGEST_REST = 0.15  # seconds, by which a run may pass `cpu_time`


class _Supervisor(Shim):
    def __init__(self, launch: Launch, jail: str | None) -> None:
        super().__init__(launch)
        self._jail = jail

    def kill(self) -> None:
        if (pidfd := self.exit_fd) is not None:
            with contextlib.suppress(OSError):
                calls.pidfd_send_signal(pidfd, signal.SIGTERM)

    def wait(self) -> None:
        super().wait()
        if self._jail:
            with contextlib.suppress(OSError):  # What stays is swept with the caller's folder.
                safefs.remove(self._jail)

    def _first_process(self) -> list[int]:
        return []  # It is in another kernel.


class _MachineMeter(Meter):
    """The host measures its own disk. The other counters are what the machine's init reports."""

    def __init__(self, supervisor: Shim) -> None:
        launch, transport = supervisor.launch, supervisor.transport
        self._limits, self._tell = launch.limits, transport.tell
        self._table = ProcessTable(transport.keep(os.open("/proc", os.O_RDONLY)), supervisor.pid)
        self._disk = launch.directories.disk_usage(launch.written) if launch.limits.disk else None
        self._heard = Report()
        self._asked_at = self._next_ask = 0.0
        # The time in the plan is as old as the machine took to start.
        self._tell(reports.SET_CLOCK + reports.CLOCK.pack(time.time_ns()))

    def hear(self, report: bytes) -> None:
        self._heard = parse(report)
        if self._heard.request == reports.SAMPLE:
            # Answering takes the machine's own CPU, which may be emulated and busy.
            now = time.monotonic()
            self._next_ask = now + min(_RESTS * (now - self._asked_at), _LONGEST_REST)

    def sample(self) -> Sample:
        if (now := time.monotonic()) >= self._next_ask:
            self._asked_at, self._next_ask = now, math.inf
            self._tell(reports.SAMPLE)
        heard = self._heard
        return Sample(
            cpu_time=heard.cpu_time,
            memory=heard.memory,
            peak_memory=heard.peak_memory,
            peak_charge=heard.peak_charge,
            memory_kills=heard.memory_kills,
            tasks=heard.tasks,
            refused_tasks=heard.refused_tasks,
            disk=heard.disk + (self._disk.used if self._disk else 0),
            disk_full=heard.disk_full,
            written=self._table.written() if self._limits.count_writes else 0,
        )

    def begin_run(self) -> None:
        if self._disk:
            self._disk.begin()
        self._heard = self._heard._replace(peak_memory=0, peak_charge=0)
        self._tell(reports.BEGIN_RUN)

    def survey_due(self, *, final: bool) -> bool:
        room = (self._limits.disk or 0) - self._heard.disk
        return self._disk is not None and self._disk.due(room, final=final)

    def survey(self) -> None:
        if self._disk:
            self._disk.walk(self._table.nameless_files())


def start(
    launch: Launch,
    machine_plan: Mapping[str, object],
    carried: frozenset[str],
    jail: str | None = None,
) -> Box:
    """`machine_plan` is for the machine's init. The folder `jail` is removed with the box."""
    first_frame = wire.frame(wire.START, 0, marshalled(machine_plan))
    supervisor = _Supervisor(launch, jail)
    transport = supervisor.transport
    transport.carried, transport.rename = carried, unnamed
    box = Box(
        supervisor,
        transport,
        lambda: _MachineMeter(supervisor),
        wrapped.storage_of(launch),
        has_own_kernel=True,
    )
    try:
        transport.channel.settimeout(_READING_TIME)
        with contextlib.suppress(OSError):  # Reading the channel tells what went wrong.
            transport.channel.sendall(first_frame)
    except BaseException:
        box.release()
        raise
    return box
