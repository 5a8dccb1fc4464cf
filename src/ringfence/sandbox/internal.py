"""What ringfence's own front ends may do with a sandbox, beyond its public methods.

The server, the command line, batches and the integrations call these functions and never touch a
sandbox's private attributes. None of this is public API. A synchronous caller gets the
`AsyncSandbox` from `unwrap`, and runs a coroutine with `waiting.block`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, TypeVar

from ringfence import loop
from ringfence.policy import RunLimits
from ringfence.sandbox.admission import Call
from ringfence.sandbox.job_specs import Command, StrPath
from ringfence.sandbox.process import AsyncProcess
from ringfence.sandbox.sandbox import AsyncSandbox

if TYPE_CHECKING:
    from ringfence.backends.box import Sample
    from ringfence.result import Change
    from ringfence.sandbox.files.transfer import Operation
    from ringfence.sandbox.sync import Sandbox
    from ringfence.workspace import Transaction
    from ringfence.workspace.pending import PendingSet

T = TypeVar("T")


def unwrap(box: Sandbox | AsyncSandbox) -> AsyncSandbox:
    """The `AsyncSandbox` that a `Sandbox` wraps, or `box` itself if it is one."""
    return box if isinstance(box, AsyncSandbox) else box._wrapped


# State


def problem(box: AsyncSandbox) -> str | None:
    """Why the sandbox can run nothing more, or None while it is alive."""
    return box._session.connection.problem or None


def has_run(box: AsyncSandbox) -> bool:
    """Whether any program was started in the sandbox."""
    return box._session.connection.has_run


def has_files(box: AsyncSandbox) -> bool:
    """Whether the files can still be read, as they can between a sandbox's end and its closing."""
    return box._session.has_files


def sample(box: AsyncSandbox) -> Sample:
    """A fresh reading of the sandbox's resource counters."""
    with loop.lock:
        return box._session.monitor.refresh()


async def narrow_network(box: AsyncSandbox, only: tuple[str, ...], deny: tuple[str, ...]) -> None:
    """Of the hosts that the policy allows, keep `only`, less `deny`. Open connections are cut."""
    await box._session.network.narrow(only, deny)


# Files


def path_inside(box: AsyncSandbox, path: str) -> str:
    """Translate a host path in the workspace, on a back end that works on a copy of it."""
    return box._session.inside(path)


def file_job(box: AsyncSandbox, operation: str, *arguments: object) -> Operation:
    """Start one of the guest's file operations. Use the result in `with`."""
    from ringfence.sandbox.files.transfer import Operation

    return Operation(box._session.connection, operation, *arguments)


def reserve_disk(
    box: AsyncSandbox, size: int | None
) -> AbstractAsyncContextManager[tuple[int | None, int | None]]:
    """Reserve disk quota for writing `size` bytes. Yields the limits to pass to the file job."""
    from ringfence.sandbox.files import quota

    return quota.reserve(box._session, size)


async def read_within(box: AsyncSandbox, path: StrPath, limit: int) -> bytes | None:
    """A file's content, or None if it is longer than `limit`."""
    return await box.files._read_within(path, limit)


async def restore_snapshot(box: AsyncSandbox, path: StrPath) -> None:
    """Fill an unused sandbox from a snapshot, without keeping a copy for a rollback."""
    from ringfence.sandbox.files import snapshots

    await snapshots.restore(box._session, path)


# Changes to the workspace


def may_have_changes(box: AsyncSandbox) -> bool:
    """A quick check that is False only if the overlay's upper layers are empty."""
    return box._review.may_have_changes()


async def with_transaction(box: AsyncSandbox, work: Callable[[Transaction], T]) -> T:
    """Call `work` with the workspace's transaction, on a thread that may block."""
    return await box._review.use(work)


async def keep_changes(box: AsyncSandbox) -> tuple[PendingSet | None, dict[str, str]]:
    """Keep a finished sandbox's changes as a pending set. This may close the sandbox.

    Also returns the reason for each path that was left out.
    """
    return await box._keep_changes()


def record_commit_approval(box: AsyncSandbox, count: int, digest: str, *, approved: bool) -> None:
    """Emit the `approval` event for a commit that a front end put to the user."""
    with loop.lock:
        box._session.reporter.emit(
            "approval",
            kind="commit",
            target=box.policy.workspace,
            details={"count": count, "digest": digest},
            approved=approved,
        )


async def commit_approved(
    box: AsyncSandbox, paths: Iterable[StrPath] | None, digest: str
) -> list[Change]:
    """Commit only if the changes are still those of the proposal that has this digest."""
    return await box._commit(paths, digest)


# Processes


async def spawn_attached(
    box: AsyncSandbox,
    command: Command,
    limits: RunLimits,
    *,
    env: Mapping[str, str],
    cwd: str | None,
    terminal: tuple[int, int] | None,
    takes_input: bool,
    preamble: str = "",
) -> AsyncProcess:
    """Like `spawn`, for a program whose pid the caller gets from `attach`.

    `preamble` is shell code to run before a `command` that is a string. The rules and the audit
    log see only `command`.
    """
    call = Call("spawn", limits, command=command, env=env, cwd=cwd)
    if preamble:
        call.prepend(preamble.encode())
    call.spec["no_input"], call.spec["tell_pid"] = not takes_input, True
    return await box._repls.spawn(call, terminal, keeps_all=limits.output is not None)


async def attach(process: AsyncProcess) -> int | None:
    """Make the program wait for this task to read its output, and return its pid inside."""
    return await process._claim()


def has_ended(process: AsyncProcess) -> bool:
    return process._ended
