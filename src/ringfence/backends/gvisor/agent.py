"""The guest's event loop on gVisor, where terminals and CPU accounting differ from Linux."""

from __future__ import annotations

import marshal
import os
import struct

from ringfence.guest import tree, wire, worker
from ringfence.guest.agent import Agent
from ringfence.guest.jobs import GuestJob, Ledger

REQUEST = struct.Struct("<d?")  # the box's CPU seconds, and whether to kill the largest process


class GvisorAgent(Agent):
    def __init__(self, setup: worker.Setup, channel: int, expected: str) -> None:
        super().__init__(setup, channel, expected)
        self._ledger: _Ledger = _Ledger(setup.io)
        self._may_seed = True

    def _obey(self, kind: int, number: int, payload: bytes) -> None:
        job = self._jobs.get(number)
        if kind == wire.INTERRUPT and job and job.streams.terminal >= 0:
            # gVisor tells a terminal's foreground group only to processes in its session.
            tree.interrupt(job.tag, job.pid, job.request_began, wire.NUMBER.unpack(payload)[0])
        elif kind == wire.BEGIN_REQUEST:
            super()._obey(kind, number, payload)
            self._waiting_on_terminal.clear()  # Nothing reads it.
        else:
            super()._obey(kind, number, payload)

    def _start(self, number: int, payload: bytes) -> None:
        spec = marshal.loads(payload)
        if self._may_seed and not worker.is_seed(spec):
            # Any process here can open another's descriptors, and this one is always writable.
            self._may_seed = False
            os.dup2(0, self._setup.workspace, inheritable=False)
        if spec.pop("cpu", None):  # See `_Ledger`.
            payload = marshal.dumps(spec, wire.MARSHAL_VERSION)
        super()._start(number, payload)
        if (job := self._jobs.get(number)) and job.pid:
            self._ledger.total_before[job.tag] = self._ledger.total

    def _report(self, request: bytes) -> None:
        if request:
            self._ledger.total = REQUEST.unpack(request)[0]
        super()._report(request)


class _Ledger(Ledger):
    """gVisor takes all the time that a process is ready to run for its CPU time.

    On a busy host, or under `cpus`, that is far too much. So its figures only share out the host's.
    """

    def __init__(self, io: int) -> None:
        super().__init__(io)
        self.total = 0.0  # CPU seconds of the whole box, as the host last said
        self.total_before: dict[int, float] = {}  # by tag
        # By tag, as of its last `measure`: the total; gVisor's for all and for others; our answer.
        self._measured: dict[int, tuple[float, float, float, float]] = {}

    def ending(self, job: GuestJob, status: int) -> bytes:
        status, own, others, *rest = wire.ENDING.unpack(super().ending(job, status))
        if job.alone:
            return wire.ENDING.pack(status, 0.0, others, *rest)
        scale = _share(self.total - self.total_before.get(job.tag, 0.0), own + others)
        return wire.ENDING.pack(status, own * scale, others * scale, *rest)

    def measure(self, job: GuestJob) -> bytes:
        if not job.request_began:
            return self.ending(job, 0)
        others, everyone = wire.ENDING.unpack(super().measure(job))[2], sum(self.cpu().values())
        now = self.total, everyone, others
        total, all_then, others_then, answer = self._measured.get(job.tag, (*now, 0.0))
        answer += (self.total - total) * _share(others - others_then, everyone - all_then)
        self._measured[job.tag] = (*now, answer)
        return wire.ENDING.pack(0, 0, answer, 0, 0, 0, 0)

    def retire(self, number: int, tag: int) -> None:
        self.total_before.pop(tag, None)
        self._measured.pop(tag, None)
        super().retire(number, tag)


def _share(part: float, whole: float) -> float:
    return min(1.0, max(0.0, part / whole)) if whole > 0 else 0.0
