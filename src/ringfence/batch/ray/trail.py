"""The caller's audit log of what ran on other machines."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from ringfence.audit import Recorder
from ringfence.batch.ray.worker import Events
from ringfence.policy import Policy, run_limits
from ringfence.result import Result
from ringfence.sandbox import egress, job_specs
from ringfence.sandbox.admission import Call


class Trail:
    """Records one attempt at a job, if its policy has a log. Make it before the job is sent."""

    def __init__(self, policy: Policy, job: Mapping[str, Any]) -> None:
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
            **{key: job[key] for key in ("command", "code", "language") if key in job},
        )
        self._details = call.details | {
            "files": list(map(os.fspath, job.get("files", ()))),
            "snapshot": os.fspath(job.get("snapshot", "")),
        }
        self._details["start"] = self._recorder().start(self._details)

    def ended(self, result: Result, events: Events) -> None:
        if not self._recorder:
            return
        recorder = self._recorder(backend=result.backend)
        for kind, data in events:
            recorder.event(kind, data)
        recorder.run(self._details, result)

    def broken(self, problem: str) -> None:
        if self._recorder:
            self._recorder().run(self._details, None, problem)
