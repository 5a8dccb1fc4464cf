"""Saves a sandbox's files, with the packages that pip installed, and puts them in another."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

from ringfence.policy import Policy
from ringfence.sandbox import snapshots
from ringfence.sandbox.lasting import AsyncSandbox
from ringfence.server import installs
from ringfence.server.errors import HttpError, unsupported

_TIME = 120


def require_support(policy: Policy) -> None:
    if policy.workspace and policy.workspace_mode == "write":
        raise unsupported(
            "saving a template that writes the operator's folder", "its files last as they are"
        )


async def save(box: AsyncSandbox, path: Path, since: float) -> None:
    """`since` is when the sandbox started."""
    require_support(box.policy)
    try:
        await _carry(box, "pack", since)
        await box.snapshot(path)
    except OSError as error:
        raise HttpError(500, f"the files could not be saved: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            await box.files.remove(installs.ARCHIVE)


async def restore(box: AsyncSandbox, path: Path) -> None:
    # Unlike `Sandbox(snapshot=...)`, this keeps no second copy for a rollback.
    await snapshots.restore(box._session, path)
    with contextlib.suppress(FileNotFoundError):
        await box.files.stat(installs.ARCHIVE)
        await _carry(box, "unpack", 0)


async def _carry(box: AsyncSandbox, action: str, since: float) -> None:
    policy = box.policy
    if policy.read_only or policy.restricted or policy.allow_imports is not None:
        return
    # The clock that stamps files runs up to a tick behind.
    order = f"{action}\0{box.cwd}/{installs.ARCHIVE}\0{int((since - 0.02) * 1e9)}"
    result = await box.run_code(
        _program(), stdin=order, cwd="/", timeout=_TIME, cpu_time=None, output="64KiB"
    )
    if not result.ok:
        cause = result.stderr.strip().rpartition("\n")[2][:200] or result.message
        raise HttpError(500, f"could not {action} the packages that pip installed: {cause}")


@functools.cache
def _program() -> str:
    return Path(installs.__file__).read_text()
