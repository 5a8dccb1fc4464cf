"""ringfence for asyncio: the same calls, awaited. No sandbox takes a thread.

Cancelling a call kills its run.
"""

from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any

from ringfence.batch import results as _results
from ringfence.policy import Policy, resolve
from ringfence.result import Result
from ringfence.sandbox.one_shot import run, run_code
from ringfence.sandbox.sandbox import AsyncSandbox

__all__ = ["AsyncSandbox", "run", "run_code", "run_many"]


def run_many(
    jobs: Iterable[Mapping[str, Any]],
    policy: Policy | None = None,
    *,
    workers: int | None = None,
    engine: str = "local",
    **fields: object,
) -> AsyncGenerator[Result, None]:
    """Run each job in its own sandbox. Use it with `async for`; results come in order."""
    return _results(jobs, resolve(policy, fields), workers, engine)
