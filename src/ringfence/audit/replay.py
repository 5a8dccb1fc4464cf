"""Turns a run's record back into a call, and compares outcomes. Nothing here runs anything."""

import os
from dataclasses import dataclass
from typing import Any

from ringfence.audit import chain
from ringfence.audit.place import locate
from ringfence.audit.reader import read, start_of
from ringfence.audit.records import output_digest
from ringfence.audit.width import wider_fields
from ringfence.errors import PolicyError
from ringfence.policy import Policy, RunLimits
from ringfence.policy.fields import FIELDS
from ringfence.result import Result

_MARKER = "[REDACTED:"
_WAYS = ("run", "run_code", "shell", "run_cell", "spawn")
_TYPES: dict[str, type | tuple[type, ...]] = {
    "number": int,
    "policy": dict,
    "limits": dict,
    "command": (str, list),
    "code": str,
    "language": str,
    "env": dict,
    "cwd": str,
    "files": list,
    "redacted": list,
    "capped": list,
}


@dataclass(frozen=True)
class Replay:
    """A recorded call to run again. `missing` lists what the record could not preserve."""

    record: dict[str, Any]
    how: str
    program: str | list[str]
    language: str | None
    env: dict[str, str]
    cwd: str | None
    policy: Policy
    wider: list[str]
    missing: list[str]

    def differences(self, result: Result) -> dict[str, tuple[object, object]]:
        """What was recorded and what came now, for each part of the outcome that differs."""
        now = {"reason": result.reason, "exit_code": result.exit_code, "signal": result.signal}
        if self.compares_output:
            now["output_sha256"] = output_digest(result)
        recorded = self.record.get
        return {key: (recorded(key), value) for key, value in now.items() if recorded(key) != value}

    @property
    def compares_output(self) -> bool:
        """False if the output went through a terminal, or if timing decided its length."""
        found = self.record.get
        return found("reason") == "exited" and not (found("truncated") or found("pty"))


def find_run(path: str, number: int | None) -> dict[str, Any]:
    """The record of the run with that number, or of the last run. An unfinished run has only a
    start record.
    """
    wanted = None
    for line in read(path):
        link = chain.claimed(line.data)
        if number is not None and link and number not in (link.number, start_of(line)):
            continue
        record = line.record() or {}
        kinds = ("run",) if number is None else ("run", "start")
        if record.get("kind") in kinds and number in (None, record.get("number"), start_of(line)):
            wanted = line, record
    if wanted is None:
        which = "no run" if number is None else f"no run numbered {number}"
        raise PolicyError(f"{path} has {which}; `ringfence audit show --kind run` lists them")
    line, record = wanted
    if not chain.checked(line.data):
        raise PolicyError(
            f"that run's record was edited ({line.place}); see `ringfence audit verify`"
        )
    return record


def plan(record: dict[str, Any], log: str) -> Replay:
    """Raises `PolicyError` if the record, which anyone may have written, can't be run."""
    _check(record)
    missing = _not_kept(record)
    fields = _fields(record)
    fields["env"] = _unmasked(fields.get("env"), missing)
    env = _unmasked(record.get("env"), missing)
    if isinstance(secrets := fields.get("secrets"), dict):
        fields["secrets"] = {name: hosts for name, hosts in secrets.items() if name in os.environ}
        absent = (name for name in secrets if name not in os.environ)
        missing += [f"the secret {name}; set it as a variable" for name in absent]
    waived = ["allow_commands", "deny_patterns"] if record.get("approved") else []
    waived = [name for name in waived if fields.pop(name, None) is not None]
    try:
        policy = Policy(**fields)
    except PolicyError as error:
        raise PolicyError(f"the recorded policy doesn't hold here: {error}") from None
    wider = wider_fields(policy) + waived  # An approval was for that one run.
    # Every recorded policy names a log. Only one that would be a new place to write is a risk.
    if policy.audit and (policy.audit == "default" or locate(policy.audit) == log):
        wider.remove("audit")
    is_code = record.get("code") is not None
    return Replay(
        record=record,
        how=record["how"],
        program=record["code" if is_code else "command"],
        language=(record.get("language") or "python") if is_code else None,
        env=env,
        cwd=record.get("cwd"),
        policy=policy,
        wider=wider,
        missing=missing,
    )


def _check(record: dict[str, Any]) -> None:
    if record.get("version") != chain.VERSION:
        raise PolicyError("that run was recorded by a later ringfence; upgrade to replay it")
    wrong = [
        key for key, kind in _TYPES.items() if not isinstance(record.get(key), (kind, type(None)))
    ]
    wrong += ["how"] * (record.get("how") not in _WAYS)
    wrong += ["policy"] * (record.get("policy") is None)
    wrong += ["command"] * (record.get("command") is None and record.get("code") is None)
    if wrong:
        raise PolicyError(f"that record can't be replayed: its `{wrong[0]}` is missing or wrong")
    # A truncated command or list of hidden paths would mean something else, so it is refused.
    for name in map(str, record.get("capped") or ()):
        if name in ("code", "command", "env", "cwd") or name.startswith("policy"):
            raise PolicyError(
                f"that run can't be replayed: its {name} was capped in the log, "
                "and the rest wasn't kept"
            )


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    limits = record.get("limits") or {}
    fields = record["policy"] | {name: limits[name] for name in RunLimits._fields if name in limits}
    # A default that is named becomes a demand, which not every back end can meet.
    defaults = Policy().to_dict()
    return {k: value for k, value in fields.items() if k not in FIELDS or value != defaults[k]}


def _unmasked(variables: object, missing: list[str]) -> dict[str, str]:
    kept = {}
    for name, value in FIELDS["env"].kind.parse(variables, "").items():
        if _MARKER in value:
            missing.append(f"the variable {name}, which was redacted")
        else:
            kept[name] = value
    return kept


def _not_kept(record: dict[str, Any]) -> list[str]:
    found, missing = record.get, []
    if found("stdin_size"):
        missing.append(f"its input on stdin ({found('stdin_size')} bytes)")
    elif found("how") == "spawn":
        missing.append("any input that it was sent while it ran")
    if files := found("files"):
        missing.append(f"the files that it was given: {', '.join(map(str, files))}")
    if found("snapshot"):
        missing.append(f"the snapshot that it started from: {found('snapshot')}")
    if record["policy"].get("workspace"):
        missing.append("the workspace as it was then")
    if found("fresh") is False:
        missing.append("the state that earlier calls left in its sandbox")
    for name in found("redacted") or ():
        if name not in ("env", "policy.env", "message", "files", "snapshot"):
            missing.append(f"the parts of its {name} that were redacted")
    return missing
