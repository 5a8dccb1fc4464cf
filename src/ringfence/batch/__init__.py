"""`run_many`: runs many jobs, each in its own sandbox, and yields the results in order."""

import os
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from typing import Any

from ringfence import loop, waiting
from ringfence.batch.engine import Engine
from ringfence.errors import PolicyError
from ringfence.policy import Policy, resolve
from ringfence.policy.kinds import quote, suggest
from ringfence.result import Result
from ringfence.waiting import iterate

# For each worker, how many jobs may start beyond the oldest result not yet taken. This bounds how
# many results wait in memory behind a slow job.
WINDOW = 64


def run_many(
    jobs: Iterable[Mapping[str, Any]],
    policy: Policy | None = None,
    *,
    workers: int | None = None,
    engine: str = "local",
    **fields: object,
) -> Generator[Result, None, None]:
    """Run each job in a fresh sandbox, `workers` at a time, and yield the results in order.

    A job has `code` (with `language`) or `command`, and optionally `id`, `stdin`, `files`,
    `collect`, `snapshot` and `policy`. A bad job gives a result whose reason is "invalid", and
    a failure of ours "error". Jobs are taken as workers come free; closing the iterator ends
    those running. With `engine="ray"` they run on the nodes of an existing Ray cluster.
    """
    return iterate(results(jobs, resolve(policy, fields), workers, engine))


def results(
    jobs: Iterable[object], policy: Policy, workers: int | None, engine: str
) -> AsyncGenerator[Result, None]:
    """The generator behind the sync and async `run_many`. Checks its arguments when called."""
    is_count = isinstance(workers, int) and not isinstance(workers, bool) and workers > 0
    if workers is not None and not is_count:
        raise PolicyError(f"workers: {quote(workers)} is not a whole number of 1 or more")
    if isinstance(jobs, str | bytes | Mapping):
        raise PolicyError('jobs: expected a list or iterator of jobs, like [{"code": "print(1)"}]')
    chosen = _engine_named(engine)(policy, workers)
    chosen.check()
    return _in_order(iter(jobs), chosen)


def _engine_named(name: str) -> type[Engine]:
    if name == "local":
        return Engine
    if name == "ray":
        from ringfence.batch.ray import RayEngine

        return RayEngine
    raise PolicyError(f"engine: {quote(name)} is not a choice; {suggest(name, ('local', 'ray'))}")


async def _in_order(jobs: Iterator[object], engine: Engine) -> AsyncGenerator[Result, None]:
    started: deque[waiting.Task[Result]] = deque()
    running: list[waiting.Task[Result]] = []
    pid = os.getpid()  # In a forked child of the caller, the tasks never end.
    more = True
    failure = None
    try:
        await engine.open()
        while more or started:
            workers = engine.width
            running = [task for task in running if not task.done]
            while more and len(running) < workers and len(started) < workers * WINDOW:
                try:
                    job = next(jobs)
                except StopIteration:
                    more = False
                except Exception as error:
                    # Raised after the results of the earlier jobs, so that those aren't lost.
                    more, failure = False, error
                else:
                    # A generator may change and yield the same dict again.
                    job = dict(job) if isinstance(job, Mapping) else job
                    started.append(waiting.start(engine.result_of(job)))
                    running.append(started[-1])
            if started and started[0].done:
                yield await started.popleft()
            elif started:
                await engine.progress(running)
    finally:
        for task in running:
            task.cancel()
        if os.getpid() == pid:
            ending: list[waiting.Task[Any]] = [*running, *engine.close()]
            for task in ending if loop.can_block() else ():
                await waiting.first([task])
    if failure:
        raise failure
