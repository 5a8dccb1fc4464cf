"""Where a batch's jobs run."""

import os

from ringfence.backends import selection
from ringfence.batch.job import result_of
from ringfence.policy import Policy
from ringfence.result import Result
from ringfence.sandbox.runtime import waiting


class Engine:
    """Runs the jobs of one batch on this machine. Another engine overrides what differs."""

    def __init__(self, policy: Policy, workers: int | None) -> None:
        self._policy, self._workers = policy, workers

    def check(self) -> None:
        """Raise one exception now, in place of the same failure for every job."""
        selection.choose(self._policy)

    async def open(self) -> None:
        """Get ready for the first job."""
        self._workers = self._workers or cores()

    @property
    def width(self) -> int:
        """How many jobs may run at a time, just now."""
        return self._workers or 1

    async def result_of(self, job: object) -> Result:
        return await result_of(job, self._policy)

    async def progress(self, running: list[waiting.Task[Result]]) -> None:
        """Return when a job has ended, or `width` may have grown."""
        await waiting.first(running)

    def close(self) -> list[waiting.Task[None]]:
        """Start to end what `open` made, however far it got. Returns what to wait for."""
        return []


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
