"""The caller's side of one virtual machine."""

from __future__ import annotations

import contextlib
import marshal
import math
import os
import signal
import time
from typing import TYPE_CHECKING

from ringfence.backends.base import Sample
from ringfence.backends.meter import DiskUsage
from ringfence.backends.vm import reports
from ringfence.backends.wrapped.box import WrappedBox
from ringfence.errors import SandboxError
from ringfence.guest import wire
from ringfence.linux import calls
from ringfence.linux.proc import ProcessTable
from ringfence.plan import network_config

if TYPE_CHECKING:
    from ringfence.backends.vm.blueprint import MachineBlueprint

_READING_TIME = 60.0  # for a plan that is larger than the channel's buffer
_RESTS = 4  # times as long as its last answer took
_LONGEST_REST = 0.15  # seconds, by which a run may pass `cpu_time`


class MachineBox(WrappedBox):
    """The host measures the disk. The other counters are the machine's word."""

    has_own_kernel = True
    interval = 0.05
    blueprint: MachineBlueprint

    def __init__(
        self, blueprint: MachineBlueprint, expected: str, beside: MachineBox | None
    ) -> None:
        self._heard = Sample()
        self._asked_at = self._next_ask = 0.0
        self._gauge: DiskUsage | None = None
        self._table: ProcessTable | None = None
        super().__init__(blueprint, expected, beside)
        self.polices_memory = False
        self.carried = network_config.carried(
            blueprint.isolation.network_config, bool(blueprint.isolation.layout.tools)
        )
        try:
            plan = blueprint.machine_plan(self.directories, expected)
            self.channel.settimeout(_READING_TIME)
            with contextlib.suppress(OSError):  # Reading the channel tells what went wrong.
                payload = marshal.dumps(plan, wire.MARSHAL_VERSION)
                self.channel.sendall(wire.frame(wire.START, 0, payload))
        except BaseException:
            self.release()
            raise

    def adopt(self, names: list[str], fds: list[int]) -> None:
        self._fds = [proc := os.open("/proc", os.O_RDONLY), *fds]
        self._table = ProcessTable(proc, self._pid)
        if self.blueprint.limits.disk:
            self._gauge = self.directories.gauge(list(self.blueprint.written_folders))
        # The time in the plan is as old as the machine took to start.
        self.tell(reports.SET_CLOCK + reports.CLOCK.pack(time.time_ns()))

    def hear(self, report: bytes) -> None:
        if len(report) != reports.REPORT.size:
            raise SandboxError("a damaged report of its usage")
        asked, cpu, memory, peak, charge, kills, tasks, refused, disk, is_full = (
            reports.REPORT.unpack(report)
        )
        if asked == reports.SAMPLE:
            # Answering takes the machine's own CPU, which may be emulated and busy.
            now = time.monotonic()
            self._next_ask = now + min(_RESTS * (now - self._asked_at), _LONGEST_REST)
        self._heard = Sample(cpu / 1e6, memory, peak, kills, tasks, refused, disk, is_full, charge)

    def sample(self) -> Sample:
        if self._table is None:
            return self._heard
        if (now := time.monotonic()) >= self._next_ask:
            self._asked_at, self._next_ask = now, math.inf
            self.tell(reports.SAMPLE)
        return self._heard._replace(
            disk=self._heard.disk + (self._gauge.used if self._gauge else 0),
            written=self._table.written() if self.blueprint.limits.count_writes else 0,
        )

    def begin_run(self) -> None:
        if self._gauge:
            self._gauge.begin()
        self._heard = self._heard._replace(peak_memory=0, peak_charge=0)
        self.tell(reports.BEGIN_RUN)

    def survey_due(self, *, final: bool) -> bool:
        room = (self.blueprint.limits.disk or 0) - self._heard.disk
        return self._gauge is not None and self._gauge.due(room, final=final)

    def survey(self) -> None:
        if self._gauge and (table := self._table):
            self._gauge.walk(table.nameless_files())

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            for keeper in self._shim:
                calls.pidfd_send_signal(keeper, signal.SIGTERM)
        if self._mount_points and self._fds:
            self._mount_points.erase()

    def release(self) -> None:
        self._table = None
        super().release()
