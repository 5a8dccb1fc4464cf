"""What a sandbox may do, as plain data: one vocabulary for keywords, files and flags.

This module has the `Policy` value, and how one is made, changed and checked for contradictions.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

from ringfence.errors import PolicyError
from ringfence.policy.fields import (
    FIELDS,
    PER_RUN,
    PRESETS,
    Fields,
    Secret,
    check_preset,
    parse_fields,
    suggest_field,
)
from ringfence.policy.kinds import format_size, format_time, quote

__all__ = [
    "Policy",
    "RunLimits",
    "Secret",
    "format_size",
    "format_time",
    "resolve",
    "run_limits",
    "source_file",
]


# Only a change to one of these fields can cause a contradiction.
_PROXIED = ("allow_hosts", "deny_hosts", "pin_hosts", "secrets", "bandwidth")
ENTANGLED = frozenset(
    {"workspace", "workspace_mode", "read", "write", "hide", "read_only", "host_network", *_PROXIED}
)


def refuse_contradictions(policy: Fields) -> None:
    """Raise `PolicyError` for the first pair of fields that disagree."""
    for name in _PROXIED if policy.host_network else ():
        if getattr(policy, name):
            raise PolicyError(
                f"host_network contradicts {name}, since the host's network isn't filtered; "
                'use allow_hosts=["*"] in its place'
            )
    if policy.read_only and policy.write:
        raise PolicyError(
            f"read_only contradicts write, which names {quote(policy.write[0])}; "
            "move the path to read, or turn read_only off"
        )
    if policy.read_only and policy.workspace_mode == "write":
        raise PolicyError(
            'read_only contradicts workspace_mode="write"; '
            'use workspace_mode="read", or turn read_only off'
        )
    if both := set(policy.read).intersection(policy.write):
        raise PolicyError(
            f"{quote(min(both))} is in both read and write; keep it in one (write allows reading)"
        )
    if policy.workspace is None:
        return
    if policy.workspace_mode == "read" and policy.workspace in policy.write:
        raise PolicyError(
            f'write names the workspace {quote(policy.workspace)}, yet workspace_mode is "read"; '
            "take it out of write, or change workspace_mode"
        )
    for entry in policy.hide:
        if _covers(entry, policy.workspace):
            raise PolicyError(
                f"hide: {quote(entry)} would hide the workspace {quote(policy.workspace)}; "
                "hide something narrower, or choose another workspace"
            )


def _covers(entry: str, workspace: str) -> bool:
    """Whether an entry of `hide` matches the workspace or a folder above it."""
    from fnmatch import fnmatchcase

    pattern = os.path.normpath(os.path.join(workspace, entry)).rstrip("/").split("/")
    parts = workspace.rstrip("/").split("/")
    return len(pattern) <= len(parts) and all(
        part == glob or fnmatchcase(part, glob) for part, glob in zip(parts, pattern, strict=False)
    )


def preset_fields(name: str) -> dict[str, object]:
    """The fields that a preset sets. Those of "dev" depend on the caller's tools."""
    name = check_preset(name)
    if name != "dev":
        return PRESETS[name]
    from ringfence.policy.toolchains import PASSED_VARIABLES, tool_folders

    found = {"read": tool_folders(), "pass_env": PASSED_VARIABLES}
    return PRESETS[name] | found


_COLLECTIONS = {name: row.kind.combine for name, row in FIELDS.items() if row.kind.combine}
_PROTECTIONS = {name: add for name, add in _COLLECTIONS.items() if FIELDS[name].protects}
_values = itemgetter(*FIELDS)


class Policy(Fields):
    """What a sandbox may do. Frozen: `replace` and `merge` return a new one.

    `named` holds the fields that were set (by keyword, flag, file or preset) and not left at
    their defaults. It is no part of equality.
    """

    named: frozenset[str]
    _found: frozenset[str]  # Entries of `read` that a preset found, and the user never wrote.
    _source: str | None
    _home: str
    _hash: int | None

    def __init__(self, /, **fields: object) -> None:
        vars(self).update(vars(_DEFAULT._derive(parse_fields(fields), {})))

    @staticmethod
    def preset(name: str) -> Policy:
        """A ready-made policy: "strict", "dev", "service", or "trust-" low, medium or high."""
        policy = Policy(**preset_fields(name))
        vars(policy)["_found"] = frozenset(policy.read)
        return policy

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Policy:
        """Read a TOML or JSON file. Its paths are relative to the file."""
        return load_over_preset(path, None)

    def replace(self, /, **fields: object) -> Policy:
        """A policy with these fields in place of this one's."""
        return self._derive(parse_fields(fields), {})

    def merge(self, /, **fields: object) -> Policy:
        """Like `replace`, but lists and `env` are added to."""
        return self._derive(parse_fields(fields), _COLLECTIONS)

    def to_dict(self) -> dict[str, Any]:
        """Every field, ready for JSON. Only the values of secrets are left out."""
        return {name: _plain(getattr(self, name)) for name in FIELDS}

    def _derive(self, parsed: dict[str, Any], adding: Mapping[str, Any]) -> Policy:
        state = {**vars(self), **parsed, "named": self.named.union(parsed), "_hash": None}
        for name, value in parsed.items():
            if name in adding:
                state[name] = adding[name](getattr(self, name), value)
        if ENTANGLED.isdisjoint(parsed):
            return _restore(state)
        if self._found:
            state["_found"] = self._found.difference(parsed.get("read", ()))
            _yield_found_paths(state)
        policy = _restore(state)
        refuse_contradictions(policy)
        return policy

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Policy):
            return NotImplemented
        return self is other or bool(_values(vars(self)) == _values(vars(other)))

    def __hash__(self) -> int:
        if (known := self._hash) is None:
            known = vars(self)["_hash"] = hash(_values(vars(self)))
        return known

    def __reduce__(self) -> tuple[object, ...]:
        # Strings hash differently in the process that unpickles.
        return _restore, ({**vars(self), "_hash": None},)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Policy is frozen; use policy.replace({name}=...)")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a Policy is frozen; use policy.replace({name}=...)")

    def __repr__(self) -> str:
        changed = (name for name, row in FIELDS.items() if getattr(self, name) != row.default)
        return f"Policy({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


def _restore(state: dict[str, Any]) -> Policy:
    policy = object.__new__(Policy)
    object.__setattr__(policy, "__dict__", state)
    return policy


def _yield_found_paths(state: dict[str, Any]) -> None:
    """Keep a preset's tool folders from making what the user opened, such as .venv, read-only."""
    opened = tuple(os.path.join(p, "") for p in (state["workspace"], *state["write"]) if p)
    state["read"] = tuple(
        path
        for path in state["read"]
        if not (path in state["_found"] and f"{path}/".startswith(opened))
    )


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, Secret):
        return {"hosts": list(value.hosts)}
    return (
        {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value
    )


_DEFAULT = _restore(
    {name: row.default for name, row in FIELDS.items()}
    | {"named": frozenset(), "_found": frozenset(), "_source": None, "_home": "", "_hash": None}
)


def load_over_preset(path: str | os.PathLike[str], preset: str | None) -> Policy:
    """A file's policy, starting from `preset` if the file names none."""
    from ringfence.policy.file import read_policy_file

    source, named, fields = read_policy_file(path)
    if preset and named and check_preset(preset) != named:
        raise PolicyError(
            f"{source} starts from the preset {quote(named)}, not {quote(preset)}; name only one"
        )
    base = Policy.preset(named or ("default" if preset is None else preset))
    try:
        policy = base._derive(fields, _COLLECTIONS)
    except PolicyError as error:
        raise PolicyError(f"{source}: {error}") from None
    vars(policy)["_source"] = source
    return policy


def source_file(policy: Policy) -> str | None:
    """The file that a policy came from, which a sandbox must not get to rewrite."""
    return policy._source


def working_at_home(policy: Policy, path: str) -> Policy:
    """Ask for the scratch workspace to be at `path` and be `HOME`, if the back end can do that."""
    return _restore({**vars(policy), "_home": path})


def wanted_home(policy: Policy) -> str:
    return policy._home


def resolve(policy: Policy | None, fields: Mapping[str, object]) -> Policy:
    """The policy for a call: its keywords override, but never drop a protection."""
    if policy is None:
        policy = _DEFAULT
    elif not isinstance(policy, Policy):
        raise PolicyError(
            f"policy: {quote(policy)} is not a Policy; "
            "make one with Policy(**fields), Policy.preset(name) or Policy.load(path)"
        )
    return policy._derive(parse_fields(fields), _PROTECTIONS) if fields else policy


class RunLimits(NamedTuple):
    """The limits that can differ between runs in one sandbox."""

    timeout: float | None
    cpu_time: float | None
    output: int | None
    overflow: str


def run_limits(policy: Policy, overrides: Mapping[str, object]) -> RunLimits:
    """The limits for one run: the policy's, but for those given."""
    limits = RunLimits(policy.timeout, policy.cpu_time, policy.output, policy.overflow)
    if not overrides:
        return limits
    for name in overrides:
        if name not in FIELDS:
            raise PolicyError(f"unknown keyword {quote(name)}; {suggest_field(name)}")
        if FIELDS[name].group != PER_RUN:
            raise PolicyError(
                f"{name} is fixed when the sandbox starts, so pass it to Sandbox(...); "
                f"one run can set {', '.join(RunLimits._fields)}"
            )
    return limits._replace(**parse_fields(overrides))
