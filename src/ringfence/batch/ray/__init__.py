"""The batch engine that runs jobs on a Ray cluster. Ray is imported only when a batch starts."""

import contextlib
import os
from functools import partial
from typing import Unpack

from ringfence import waiting
from ringfence.audit import Recorder
from ringfence.batch.engine import Engine, JobArguments, result_of
from ringfence.batch.ray import messages
from ringfence.batch.ray.cluster import POLL_INTERVAL, Cluster, Lost, check_cluster, connect
from ringfence.errors import RingfenceError, SandboxError
from ringfence.policy import Policy, run_limits
from ringfence.result import Result
from ringfence.sandbox import egress, job_specs
from ringfence.sandbox.admission import Call

ATTEMPTS = 3


class RayEngine(Engine):
    def __init__(self, policy: Policy, workers: int | None) -> None:
        super().__init__(policy, workers)
        self._cluster = Cluster(messages.policy_for_nodes(policy), workers)
        self._poll: waiting.Task[None] | None = None

    def check(self) -> None:
        check_cluster()

    async def open(self) -> None:
        await waiting.offload(connect)
        await self._cluster.open()

    @property
    def width(self) -> int:
        return self._cluster.width

    async def result_of(self, job: object) -> Result:
        result = await result_of(job, self._policy, self._run)
        if result.reason == "error":
            # With no nodes left, stop. Error results for the remaining jobs would make a resumed
            # batch skip them.
            self._cluster.require_nodes()
        return result

    async def progress(self, running: list[waiting.Task[Result]]) -> None:
        if not self._poll or self._poll.done:  # A node may have joined by then.
            self._poll = waiting.start(waiting.sleep(POLL_INTERVAL))
        await waiting.first([*running, self._poll])

    def close(self) -> list[waiting.Task[None]]:
        return self._cluster.close()

    async def _run(self, policy: Policy, **job: Unpack[JobArguments]) -> Result:
        sent = messages.policy_for_nodes(policy)
        packed = await messages.pack(job)
        for _ in range(ATTEMPTS):
            log = _AttemptLog(policy, job)
            async with self._cluster.slot() as node:
                denying = messages.deny_nodes(sent, self._cluster.addresses)
                try:
                    report: messages.JobReport = await node.call(
                        "run", denying, packed, bool(policy.audit)
                    )
                except Lost as lost:
                    log.failed(problem := str(lost))
                    continue
                except BaseException as error:
                    # Raise the original error, even if the log can't be written.
                    with contextlib.suppress(RingfenceError):
                        log.failed(str(error) or "the caller was interrupted")
                    raise
            log.ended(report)
            return report.result
        raise SandboxError(f"the job was lost {ATTEMPTS} times, lastly as {problem}; run it again")


class _AttemptLog:
    """Writes one attempt at a job to the caller's audit log, if the policy names one.

    Creating this object records the start, so create it before the job is sent.
    """

    def __init__(self, policy: Policy, job: JobArguments) -> None:
        self._recorder = None
        if not policy.audit:
            return
        self._recorder = partial(
            Recorder,
            policy.audit,
            sandbox=os.urandom(8).hex(),
            policy=policy,
            secrets=egress.secret_values(policy),
        )
        self._recorder().ready()
        call = Call(
            "run_code" if "code" in job else "run",
            run_limits(policy, {}),
            stdin=job_specs.input_bytes(job.get("stdin")),
            command=job.get("command"),
            code=job.get("code"),
            language=job.get("language", "python"),
        )
        self._details = call.details | {
            "files": list(map(os.fspath, job.get("files", ()))),
            "snapshot": os.fspath(job.get("snapshot", "")),
        }
        self._details["start"] = self._recorder().start(self._details)

    def ended(self, report: messages.JobReport) -> None:
        if not self._recorder:
            return
        recorder = self._recorder(backend=report.result.backend)
        for kind, data in report.events:
            recorder.event(kind, data)
        recorder.run(self._details, report.result)

    def failed(self, problem: str) -> None:
        if self._recorder:
            self._recorder().run(self._details, None, problem)
