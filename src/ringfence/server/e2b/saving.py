"""Saves a sandbox's files, with the packages that pip installed, and puts them in another."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from pathlib import Path

from ringfence.errors import RingfenceError
from ringfence.policy import Policy
from ringfence.sandbox import internal
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.server.e2b import installs
from ringfence.server.e2b.instance import Instance
from ringfence.server.http import HttpError, unsupported

_TIME = 120
_PACE = 2 << 20  # A save has one more second for each so many bytes of `disk`.
_LARGE = 10 << 30  # The size assumed for a `disk` with no limit.


def require_support(policy: Policy) -> None:
    if policy.workspace and policy.workspace_mode == "write":
        raise unsupported(
            "saving a template that writes the operator's folder", "its files last as they are"
        )


async def save(instance: Instance, path: Path, since: float) -> None:
    """`since` is the sandbox's start. Each step has a time limit, as programs could stall it."""
    box = instance.box
    require_support(box.policy)
    try:
        await _run_installs(box, "pack", since)
        async with asyncio.timeout(_TIME + (box.policy.disk or _LARGE) / _PACE):
            await box.snapshot(path)
    except (HttpError, RingfenceError, OSError) as error:
        if instance.ended.is_set():
            raise HttpError(404, f"the sandbox {instance.id} was killed meanwhile") from None
        if not isinstance(error, OSError):
            raise
        cause = error.strerror or "it took too long; stop the sandbox's programs first"
        raise HttpError(500, f"the files could not be saved: {cause}") from None
    finally:
        with contextlib.suppress(RingfenceError, OSError):
            async with asyncio.timeout(_TIME):
                await box.files.remove(installs.ARCHIVE)


async def restore(box: AsyncSandbox, path: Path) -> None:
    # Unlike `Sandbox(snapshot=...)`, this keeps no second copy for a rollback.
    await internal.restore_snapshot(box, path)
    with contextlib.suppress(FileNotFoundError):
        await box.files.stat(installs.ARCHIVE)
        await _run_installs(box, "unpack", 0)


async def _run_installs(box: AsyncSandbox, action: str, since: float) -> None:
    policy = box.policy
    if policy.read_only or policy.restricted or policy.allow_imports is not None:
        return
    # The clock that stamps files runs up to a tick behind.
    arguments = f"{action}\0{box.cwd}/{installs.ARCHIVE}\0{int((since - 0.02) * 1e9)}"
    result = await box.run_code(
        _program(), stdin=arguments, cwd="/", timeout=_TIME, cpu_time=None, output="64KiB"
    )
    if not result.ok:
        cause = result.stderr.strip().rpartition("\n")[2][:200] or result.message
        raise HttpError(500, f"could not {action} the packages that pip installed: {cause}")


@functools.cache
def _program() -> str:
    return Path(installs.__file__).read_text()
