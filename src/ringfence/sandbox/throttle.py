"""Holds a sandbox to `disk_rate`, and to `cpus` where no cgroup does, by pausing it."""

import time

from ringfence.backends.base import Sample
from ringfence.guest import wire
from ringfence.policy import Policy
from ringfence.sandbox.connection import Connection

_BURST = 0.1  # seconds' worth that may be saved up


class Throttle:
    def __init__(self, connection: Connection, policy: Policy) -> None:
        self.paused = False
        self._connection = connection
        self._cpus = policy.cpus if connection.blueprint.enforced.get("cpus") == "monitor" else None
        self._rate = policy.disk_rate
        self._cpu_time = 0.0
        self._written = self._written_by_ended = 0
        self._cpu_paid_at = self._disk_paid_at = 0.0

    @property
    def disk_debt(self) -> float:
        """Seconds until what was written is within the rate."""
        return max(0.0, self._disk_paid_at - time.monotonic())

    def charge(self, sample: Sample, written_by_ended: int = 0) -> None:
        floor = time.monotonic() - _BURST
        if self._cpus:
            cost = (sample.cpu_time - self._cpu_time) / self._cpus
            self._cpu_time = sample.cpu_time
            self._cpu_paid_at = max(self._cpu_paid_at, floor) + cost
        if self._rate:
            self._written_by_ended = max(self._written_by_ended, written_by_ended)
            written = max(self._written, sample.written + self._written_by_ended)
            cost = (written - self._written) / self._rate
            self._written = written
            self._disk_paid_at = max(self._disk_paid_at, floor) + cost

    def apply(self, sample: Sample) -> None:
        if not (self._cpus or self._rate):
            return
        self.charge(sample)
        in_debt = max(self._cpu_paid_at, self._disk_paid_at) > time.monotonic()
        # Pausing is repeated, for processes that have started or been continued since.
        if in_debt or self.paused:
            self._connection.send(wire.PAUSE if in_debt else wire.RESUME)
        self.paused = in_debt
