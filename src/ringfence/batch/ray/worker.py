"""The Ray actor that runs jobs on one node. Its process holds the node's pool of sandboxes."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Unpack

from ringfence import __version__
from ringfence.backends import selection
from ringfence.batch.engine import JobArguments, result_of
from ringfence.batch.ray.messages import JobReport, PackedJob
from ringfence.errors import RingfenceError, Unavailable
from ringfence.events import Event
from ringfence.policy import Policy
from ringfence.policy.fields import parse_fields
from ringfence.result import Result
from ringfence.sandbox import pool
from ringfence.sandbox.one_shot import run_job

MAX_EVENTS = 10_000  # for the audit log, from one job


class Worker:
    def __init__(self) -> None:
        self._jobs: set[asyncio.Task[Result]] = set()

    async def version(self) -> str:
        """Also the liveness check. Every release must keep this call, so callers can compare."""
        return __version__

    async def refusal(self, policy: Policy) -> str:
        """Why this node can't take the batch, or ""."""
        try:
            await asyncio.to_thread(_check, policy, policy.named)
        except RingfenceError as error:
            return str(error)
        return ""

    async def run(self, policy: Policy, job: PackedJob, is_audited: bool) -> JobReport:
        events: list[tuple[str, dict[str, object]]] = []
        loop = asyncio.get_running_loop()

        def keep(event: Event) -> None:
            if len(events) < MAX_EVENTS:
                events.append((event.kind, dict(event.data)))
            else:
                loop.call_soon_threadsafe(task.cancel)

        run = partial(_run, on_event=keep if is_audited else None)
        with contextlib.ExitStack() as stack:
            if (snapshot := job.pop("snapshot_data")) is not None:
                # An unnamed file can't be left behind.
                file = stack.enter_context(tempfile.TemporaryFile())
                file.write(snapshot)
                file.seek(0)
                job["snapshot"] = f"/dev/fd/{file.fileno()}"
            task = asyncio.create_task(result_of(job, policy, run))
            self._jobs.add(task)
            await asyncio.wait([task])
            self._jobs.remove(task)
        if not task.cancelled():
            return JobReport(task.result(), events)
        flood = f"it had over {MAX_EVENTS:,} events for the audit log"
        why = flood if len(events) == MAX_EVENTS else "its worker was stopped"
        return JobReport(Result(reason="error", message=f"the job was ended: {why}"), events)

    async def stop(self) -> None:
        """Cancel the jobs, then exit normally, so that the process cleans up its sandboxes."""
        import ray.actor

        for task in self._jobs:
            task.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await asyncio.to_thread(pool.drain)
        ray.actor.exit_actor()  # type: ignore[no-untyped-call]


async def _run(
    policy: Policy, on_event: Callable[[Event], None] | None, **job: Unpack[JobArguments]
) -> Result:
    await asyncio.to_thread(_check, policy, policy.named)
    return await run_job(policy, on_event=on_event, **job)


@lru_cache(maxsize=256)
def _check(policy: Policy, named: frozenset[str]) -> None:
    """Raise unless this node can enforce the policy.

    `named` is there only as part of the cache key, since the equality of policies ignores it.
    """
    # So far these paths were checked only on the caller's machine.
    parse_fields({name: getattr(policy, name) for name in ("python", "devices", "allow_commands")})
    backend = selection.choose(policy)
    if "network" not in selection.prepare(policy).enforced:
        raise Unavailable(
            f"backend: {backend.name} would leave Ray's own ports within a sandbox's "
            "reach; name another, or use auto"
        )
