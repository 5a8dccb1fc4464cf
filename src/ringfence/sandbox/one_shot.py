"""`run` and `run_code`: one run, in a sandbox that is made for it and closed after it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ringfence import waiting
from ringfence.errors import PolicyError
from ringfence.policy import Policy, format_size, resolve, run_limits
from ringfence.result import Denial, Result
from ringfence.sandbox import job_specs
from ringfence.sandbox.admission import Call
from ringfence.sandbox.job_specs import Command, StrPath
from ringfence.sandbox.session import Hooks, OnEvent, OnOutput, Session

if TYPE_CHECKING:
    from ringfence.gate import Grant
    from ringfence.sandbox.approver import Approve
    from ringfence.sandbox.files.transfer import Content

COLLECT_WITHOUT_LIMIT = 4 << 30


async def run(
    command: Command,
    policy: Policy | None = None,
    *,
    stdin: str | bytes | None = None,
    files: Mapping[str, Content] | None = None,
    collect: Iterable[str] = (),
    snapshot: StrPath | None = None,
    on_output: OnOutput | None = None,
    on_event: OnEvent | None = None,
    approve: Approve | None = None,
    grant: Grant | None = None,
    **fields: object,
) -> Result:
    """Run a command in a fresh sandbox. A list is argv; a string goes to the shell.

    A `snapshot` and then `files` go into the workspace first, and what the globs in `collect`
    match comes back in `Result.files`. Any policy field can be given as a keyword.
    """
    policy = resolve(policy, fields)
    call = Call("run", run_limits(policy, {}), command=command, stdin=job_specs.input_bytes(stdin))
    return await _run_in_new_sandbox(
        policy, call, files, collect, snapshot, on_output, Hooks(on_event, approve, grant)
    )


async def run_code(
    code: str,
    policy: Policy | None = None,
    *,
    language: str = "python",
    stdin: str | bytes | None = None,
    files: Mapping[str, Content] | None = None,
    collect: Iterable[str] = (),
    snapshot: StrPath | None = None,
    on_output: OnOutput | None = None,
    on_event: OnEvent | None = None,
    approve: Approve | None = None,
    grant: Grant | None = None,
    **fields: object,
) -> Result:
    """Run code in a fresh sandbox, as `python script.py` would. The rest is as for `run`."""
    policy, data = resolve(policy, fields), job_specs.input_bytes(stdin)
    call = Call(
        "run_code", run_limits(policy, {}), code=job_specs.text(code), language=language, stdin=data
    )
    return await _run_in_new_sandbox(
        policy, call, files, collect, snapshot, on_output, Hooks(on_event, approve, grant)
    )


# These two are `ringfence.run` and `ringfence.run_code`. They are here, and not in sync.py, so that
# a single run doesn't import `Sandbox`.
run_blocking = waiting.function(run)
run_code_blocking = waiting.function(run_code)


async def run_job(
    policy: Policy,
    *,
    command: Command | None = None,
    code: str | None = None,
    language: str = "python",
    stdin: str | bytes | None = None,
    files: Mapping[str, Content] | None = None,
    collect: Iterable[str] = (),
    snapshot: StrPath | None = None,
    on_event: OnEvent | None = None,
) -> Result:
    """One job of a batch, which has a command or code."""
    if command is not None and code is None:
        return await run(
            command,
            policy,
            stdin=stdin,
            files=files,
            collect=collect,
            snapshot=snapshot,
            on_event=on_event,
        )
    if code is None or command is not None:
        raise PolicyError("a job needs `code` or `command`, and not both")
    return await run_code(
        code,
        policy,
        language=language,
        stdin=stdin,
        files=files,
        collect=collect,
        snapshot=snapshot,
        on_event=on_event,
    )


async def _run_in_new_sandbox(
    policy: Policy,
    call: Call,
    files: object,
    collect: object,
    snapshot: StrPath | None,
    on_output: OnOutput | None,
    hooks: Hooks,
) -> Result:
    contents, patterns = _check_transfers(files, collect)
    call.details["files"] = list(contents)
    call.details["snapshot"] = snapshot and job_specs.word("snapshot", snapshot)
    call.spec["last"] = True
    if policy.cpu_time:
        call.spec["cpu"] = math.ceil(min(policy.cpu_time, 1e9)) + 1
    session = await Session.open(policy, hooks)
    # What a program wrote to the host's disk is known only once it has been reaped, so its result
    # may come sooner only on a tmpfs.
    call.spec["hurried"] = session.connection.blueprint.enforced.get("disk") == "tmpfs"
    try:
        await call.admit(session)
        if snapshot is not None:
            from ringfence.sandbox.files import snapshots

            await snapshots.restore(session, snapshot)
        if contents:
            from ringfence.sandbox.files import transfer

            await transfer.seed(session, contents)
        result = await call.execute(session, on_output)
        if patterns and not session.connection.problem:
            result = await _with_files(result, session, patterns)
        elif patterns and result.reason in ("exited", "signaled"):
            session.require_open()  # Otherwise it would seem that the program made no files.
        return result
    finally:
        session.close()
        await session.reporter.flush()


def _check_transfers(files: object, collect: object) -> tuple[dict[str, Content], list[str]]:
    if files is None and not collect:
        return {}, []
    from ringfence.sandbox.files import transfer

    contents = transfer.check_files(files) if files is not None else {}
    return contents, transfer.check_patterns(collect) if collect else []


async def _with_files(result: Result, session: Session, patterns: list[str]) -> Result:
    from ringfence.sandbox.files import transfer

    budget = session.policy.disk or COLLECT_WITHOUT_LIMIT
    files, left_out = await transfer.collect(session.connection, patterns, budget)
    denials = list(result.denials)
    if left_out:
        most = f"{format_size(budget)} in {transfer.MAX_COLLECTED} files"
        denials.append(
            Denial("collect", ", ".join(patterns), f"raise `disk`, or collect at most {most}")
        )
    return dataclasses.replace(result, files=files, denials=denials)
