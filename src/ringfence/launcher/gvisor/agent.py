"""Where the guest's loop must differ on gVisor."""

from __future__ import annotations

import marshal
import os

from ringfence.guest import tree, wire, worker
from ringfence.guest.agent import Agent
from ringfence.guest.jobs import Job, Ledger


class GvisorAgent(Agent):
    def __init__(self, setup: worker.Setup, channel: int, expected: str) -> None:
        super().__init__(setup, channel, expected)
        self._ledger = _Ledger(setup.io)
        self._may_seed = True

    def _obey(self, kind: int, number: int, payload: bytes) -> None:
        job = self._jobs.get(number)
        if kind == wire.INTERRUPT and job and job.streams.terminal >= 0:
            # Its terminals tell their foreground only to those in their session.
            tree.interrupt(job.tag, job.pid, job.turn_began, wire.NUMBER.unpack(payload)[0])
        elif kind == wire.BEGIN_TURN:
            super()._obey(kind, number, payload)
            self._waiting_on_terminal.clear()  # Nothing reads it.
        else:
            super()._obey(kind, number, payload)

    def _start(self, number: int, payload: bytes) -> None:
        order = marshal.loads(payload)
        if self._may_seed and not worker.is_seed(order):
            # Any process here can open another's descriptors, and this one is always writable.
            self._may_seed = False
            os.dup2(0, self._setup.workspace, inheritable=False)
        if order.pop("cpu", None):  # See `_Ledger`.
            payload = marshal.dumps(order, wire.MARSHAL_VERSION)
        super()._start(number, payload)


class _Ledger(Ledger):
    """gVisor takes all the time that a process is ready to run for its CPU time.

    On a busy host, or under `cpus`, that is far too much, so the host's figure is left to count.
    """

    def ending(self, job: Job, status: int) -> bytes:
        status, own, others, *rest = wire.ENDING.unpack(super().ending(job, status))
        return wire.ENDING.pack(status, 0.0 if job.alone else own, others, *rest)
