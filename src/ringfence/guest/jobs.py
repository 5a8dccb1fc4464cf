"""The guest's records of its jobs: what they have used, and what they have left running."""

from __future__ import annotations

import os
import resource

from ringfence.guest import tree, wire
from ringfence.guest.streams import Streams

_FEW_ENDED = 256


class GuestJob:
    def __init__(self, tag: int, pid: int, streams: Streams) -> None:
        self.number = 0  # the host's name for it; 0 until it starts and after it ends
        self.tag = tag  # the guest's name for it, which all its processes carry
        self.pid = pid
        self.streams = streams
        self.credit = wire.WINDOW
        self.hurried = False  # its success may be reported before it is reaped
        self.last = False  # nothing may outlive it
        self.alone = True  # no other job's process has existed in its time
        self.cpu_before: dict[int, float] = {}
        self.killed = False
        self.request_began = 0  # the last pid from before its present request
        self.peak = 0
        self.scripts: list[str] = []


class Ledger:
    """Accounts for the jobs' CPU time. `io` is the guest's own /proc/self/io."""

    def __init__(self, io: int) -> None:
        self.reaped_cpu: dict[int, float] = {}  # by tag
        self._io = io
        self._ended: dict[int, int] = {}  # number to tag, of jobs that may have left a process
        self._prune_at = _FEW_ENDED

    def cpu(self) -> dict[int, float]:
        used = {} if tree.table.is_empty() else tree.cpu_by_tag()
        for tag, seconds in self.reaped_cpu.items():
            used[tag] = used.get(tag, 0.0) + seconds
        return used

    def ending(self, job: GuestJob, status: int) -> bytes:
        """The payload of the job's EXIT frame."""
        used = self.reaped_cpu if job.last and job.alone else self.cpu()
        own = used.get(job.tag, 0.0)
        others = sum(used.values()) - own - sum(job.cpu_before.values())
        written = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * 512
        started = abs(tree.table.last_pid() - job.pid) + 1 if status else 0
        others = -1 if job.alone else max(0, others)
        counters = os.pread(self._io, 256, 0).split() if status and self._io >= 0 else []
        output = int(counters[3]) if counters else 0  # wchar
        return wire.ENDING.pack(status, own, others, job.peak, written, started, output)

    def measure(self, job: GuestJob) -> bytes:
        """The payload of a MEASURED frame, for a job that still runs."""
        if not job.request_began:
            return self.ending(job, 0)
        others = tree.cpu_of_others(job.tag, job.pid, job.request_began)
        others += sum(used for tag, used in self.reaped_cpu.items() if tag != job.tag)
        return wire.ENDING.pack(0, 0, others, 0, 0, 0, 0)

    def retire(self, number: int, tag: int) -> None:
        """Remember a job that has ended, for as long as it may have left a process."""
        if tree.table.is_empty():
            self.reaped_cpu.clear()
            return self._ended.clear()
        self._ended[number] = tag
        if len(self._ended) > self._prune_at:
            alive = tree.cpu_by_tag()
            self._ended = {n: tag for n, tag in self._ended.items() if tag in alive}
            self._prune_at = len(self._ended) + _FEW_ENDED

    def kill_remains(self, number: int) -> None:
        """End what a job that has ended left running."""
        if tag := self._ended.pop(number, 0):
            tree.kill(tag)
