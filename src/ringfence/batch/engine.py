"""The local engine of a batch: checks each job, runs it, and turns any failure into a result."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from ringfence import waiting
from ringfence.backends import selection
from ringfence.errors import Denied, PolicyError, RingfenceError
from ringfence.policy import Policy, resolve
from ringfence.policy.fields import FIELDS
from ringfence.policy.kinds import quote, suggest
from ringfence.result import Result
from ringfence.sandbox.job_specs import Command, StrPath
from ringfence.sandbox.one_shot import run_job

_KEYS = ("id", "code", "language", "command", "stdin", "files", "collect", "snapshot", "policy")


class JobArguments(TypedDict, total=False):
    """A job that has been checked, without its `id` and `policy`: the keywords of `run_job`."""

    command: Command
    code: str
    language: str
    stdin: str | bytes
    files: Mapping[str, str | bytes | os.PathLike[str]]
    collect: Sequence[str]
    snapshot: StrPath


class Engine:
    """Runs the jobs of one batch on this machine. `RayEngine` overrides what differs for Ray."""

    def __init__(self, policy: Policy, workers: int | None) -> None:
        self._policy, self._workers = policy, workers

    def check(self) -> None:
        """Raise now if no job could run, in place of failing every job in the same way."""
        selection.choose(self._policy)

    async def open(self) -> None:
        """Get ready for the first job."""
        self._workers = self._workers or cores()

    @property
    def width(self) -> int:
        """How many jobs may run at a time. On a cluster, this changes as nodes come and go."""
        return self._workers or 1

    async def result_of(self, job: object) -> Result:
        return await result_of(job, self._policy)

    async def progress(self, running: list[waiting.Task[Result]]) -> None:
        """Return when a job has ended, or `width` may have grown."""
        await waiting.first(running)

    def close(self) -> list[waiting.Task[None]]:
        """Begin undoing `open`, even a partial one. Returns the tasks to wait for."""
        return []


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


async def result_of(
    job: object, policy: Policy, run: Callable[..., Awaitable[Result]] = run_job
) -> Result:
    """Run a job. For a line that couldn't be read, `job` is the `PolicyError` that says why."""
    try:
        given = _checked(job)
        given.pop("id", None)
        result = await run(_policy_for(given.pop("policy", {}), policy), **given)
    except (PolicyError, Denied) as error:
        result = Result(reason="invalid", message=str(error))
    except RingfenceError as error:
        result = Result(reason="error", message=str(error))
    except Exception as error:  # Even a bug of ours costs one job, not the rest of the batch.
        result = Result(reason="error", message=f"ringfence failed: {error!r}")
    return replace(result, id=job.get("id")) if isinstance(job, Mapping) else result


def _policy_for(own: object, overall: Policy) -> Policy:
    if not isinstance(own, Mapping | Policy):
        raise _wrong("policy", own, 'fields to override, like {"timeout": 5}')
    policy = own if isinstance(own, Policy) else resolve(overall, own)
    # A job's own policy can't opt out of the batch's audit log.
    return policy if overall.audit in (None, policy.audit) else policy.replace(audit=overall.audit)


def _checked(job: object) -> dict[str, Any]:
    """Check a job and return its keys that aren't null, which is how tables export empty cells."""
    if isinstance(job, PolicyError):
        raise job
    if not isinstance(job, Mapping):
        raise PolicyError(f'{quote(job)} is not a job; write it like {{"code": "print(1)"}}')
    for key in job:
        if key in FIELDS:
            raise PolicyError(f'{quote(key)} is a policy field; put it under the job\'s "policy"')
        if key not in _KEYS:
            raise PolicyError(f"unknown key {quote(key)} in a job; {suggest(key, _KEYS)}")
    given = {key: value for key, value in job.items() if value is not None}
    if ("code" in given) == ("command" in given):
        raise PolicyError('a job needs exactly one of "code" and "command"')
    if "language" in given and "command" in given:
        raise PolicyError('"language" goes with "code", and this job has "command"')
    if isinstance(given.get("collect"), str):
        given["collect"] = [given["collect"]]
    for key, (fits, expected) in _VALUE_CHECKS.items():
        if key in given and not fits(given[key]):
            raise _wrong(key, given[key], expected)
    return given


def _wrong(key: str, value: object, expected: str) -> PolicyError:
    return PolicyError(f"{key}: expected {expected}, got {quote(value)}")


def _is_text(value: object) -> bool:
    """JSON can hold half of a surrogate pair, which can't be encoded as UTF-8."""
    if not isinstance(value, str):
        return False
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_data(value: object) -> bool:
    return isinstance(value, bytes | bytearray) or _is_text(value)


def _is_word(value: object) -> bool:
    return isinstance(value, os.PathLike) or (_is_text(value) and "\0" not in str(value))


def _is_words(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_word, value))


def _is_command(value: object) -> bool:
    return _is_word(value) if isinstance(value, str) else _is_words(value) and bool(value)


def _is_files(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        _is_word(name) and (_is_data(content) or isinstance(content, os.PathLike))
        for name, content in value.items()
    )


_VALUE_CHECKS = {
    "code": (_is_text, "text"),
    "language": (_is_text, "a language's name"),
    "command": (_is_command, "a line for the shell or a list of arguments"),
    "stdin": (_is_data, "text or bytes"),
    "files": (_is_files, 'names with their contents, like {"a.txt": "hello"}'),
    "collect": (_is_words, "a list of globs"),
    "snapshot": (_is_word, "the path of a snapshot"),
}
