"""The engine that runs jobs on a Ray cluster. Ray itself is imported at the first step."""

import contextlib
from typing import Any

from ringfence.batch.engine import Engine
from ringfence.batch.job import result_of
from ringfence.batch.ray import connection, messages
from ringfence.batch.ray.cluster import ROUND, Cluster, Lost
from ringfence.batch.ray.trail import Trail
from ringfence.errors import RingfenceError, SandboxError
from ringfence.policy import Policy
from ringfence.result import Result
from ringfence.sandbox.runtime import waiting

ATTEMPTS = 3


class RayEngine(Engine):
    def __init__(self, policy: Policy, workers: int | None) -> None:
        super().__init__(policy, workers)
        self._cluster = Cluster(messages.policy_for_nodes(policy), workers)
        self._round: waiting.Task[None] | None = None

    def check(self) -> None:
        connection.check()

    async def open(self) -> None:
        await waiting.offload(connection.connect)
        await self._cluster.open()

    @property
    def width(self) -> int:
        return self._cluster.width

    async def result_of(self, job: object) -> Result:
        result = await result_of(job, self._policy, self._run)
        if result.reason == "error":
            # A result for each of the jobs that are left would keep a resumed batch from them.
            self._cluster.require_nodes()
        return result

    async def progress(self, running: list[waiting.Task[Result]]) -> None:
        if not self._round or self._round.done:  # A node may have joined by then.
            self._round = waiting.start(waiting.sleep(ROUND))
        await waiting.first([*running, self._round])

    def close(self) -> list[waiting.Task[None]]:
        return self._cluster.close()

    async def _run(self, policy: Policy, **job: Any) -> Result:
        sent = messages.policy_for_nodes(policy)
        packed = await messages.pack(job)
        for _ in range(ATTEMPTS):
            trail = Trail(policy, job)
            async with self._cluster.place() as node:
                fenced = messages.shut_out(sent, self._cluster.addresses)
                try:
                    answer, events = await node.call("run", fenced, packed, bool(policy.audit))
                except Lost as lost:
                    trail.broken(problem := str(lost))
                    continue
                except BaseException as error:
                    # The first failure is the one to tell.
                    with contextlib.suppress(RingfenceError):
                        trail.broken(str(error) or "the caller was interrupted")
                    raise
            result = messages.unpack_result(answer)
            trail.ended(result, events)
            return result
        raise SandboxError(f"the job was lost {ATTEMPTS} times, lastly as {problem}; run it again")
