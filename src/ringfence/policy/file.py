"""Reads a policy file, in TOML or JSON."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ringfence.errors import PolicyError
from ringfence.policy.fields import FIELDS, check_preset, parse_fields
from ringfence.policy.kinds import items, quote, spell, suggest
from ringfence.policy.text import decode

VERSION = 1
_LARGEST = 16 * 2**20
_KEYS = (*FIELDS, "preset", "version")
_FORMS = {
    False: 'TOML: {}; write each field like memory = "1GiB", with straight quotes',
    True: 'JSON: {}; write it like {{"memory": "1GiB"}}, with no comments or trailing commas',
}
# Text copied from a web page has no-break spaces. Those inside values are left alone.
_KEY_AND_GAPS = r"(?m)^[ \t\xa0]*(?:[\w-]+[ \t\xa0]*=[ \t\xa0]*)?"


class _Repeated(Exception):
    """Raised with a key that appears twice in one JSON object."""


def read_policy_file(path: str | os.PathLike[str]) -> tuple[str, str | None, dict[str, Any]]:
    """A file's absolute path, the preset that it names, and its parsed fields."""
    if not isinstance(path, (str, os.PathLike)):
        raise PolicyError(f"{quote(path)} is not a path; give that of a TOML or JSON file")
    source = os.path.expanduser(os.fsdecode(path))
    text = decode(_read(source), source)
    folder = os.path.dirname(os.path.abspath(source))
    # The version comes first: a newer file's fields would otherwise be reported as misspelt.
    entries = sorted(_parse(text, source).items(), key=lambda item: spell(item[0]) != "version")

    preset, seen = None, set()
    fields: dict[str, Any] = {}
    for key, value in entries:
        name = spell(key)
        if name not in _KEYS:
            flat = "a policy is flat, so put its fields at the top, under no heading"
            fix = suggest(name, _KEYS)
            if isinstance(value, dict) and not fix.endswith("?"):
                fix = flat
            raise PolicyError(f"unknown field {quote(key)} in {_place(source, text, key)}; {fix}")
        try:
            if name in seen:
                raise PolicyError(f"{name} is set twice; keep one")
            seen.add(name)
            if name == "version":
                _check_version(value)
            elif name == "preset":
                preset = None if value is None else check_preset(value)
            else:
                _refuse_swallowed_fields(name, value)
                fields |= parse_fields({name: value}, folder)
                if name == "hide":
                    refuse_joined_paths({spell(key): value for key, value in entries}, folder)
        except PolicyError as error:
            raise PolicyError(f"{_place(source, text, key)}: {error}") from None
    if fields.get("hide") and fields.get("workspace") != folder:
        fields["hide"] = _anchor(fields["hide"], folder)
    return os.path.abspath(source), preset, fields


def _read(source: str) -> bytes:
    try:
        with open(source, "rb") as file:
            data = file.read(_LARGEST + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise PolicyError(
            f"can't read the policy file {quote(source)} ({cause}); check the path"
        ) from None
    if len(data) > _LARGEST:
        raise PolicyError(f"{source} is too large to be a policy file; check the path")
    return data


def _parse(text: str, source: str) -> dict[str, Any]:
    is_json = source.lower().endswith(".json") or text.lstrip().startswith("{")
    try:
        if is_json:
            import json

            document = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            import tomllib

            document = tomllib.loads(re.sub(_KEY_AND_GAPS, _plain_spaces, text))
    except _Repeated as error:
        place = _place(source, text, error.args[0], last=True)
        raise PolicyError(f"{place}: {quote(error.args[0])} is set twice; keep one") from None
    except (ValueError, RecursionError) as error:
        if at := re.search(r"line (\d+)", str(error)):
            line = text.split("\n")[int(at[1]) - 1].strip()
            source += f", line {at[1]} ({quote(line)}),"
        raise PolicyError(f"{source} is not valid {_FORMS[is_json].format(error)}") from None
    if not isinstance(document, dict):
        raise PolicyError(f'{source} must hold one object, like {{"memory": "1GiB"}}')
    return document


def _plain_spaces(match: re.Match[str]) -> str:
    return match[0].replace("\xa0", " ")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # JSON lets the last one win, which could silently drop a protection.
    found = {}
    for key, value in pairs:
        if key in found:
            raise _Repeated(key)
        found[key] = value
    return found


def _place(source: str, text: str, key: str, last: bool = False) -> str:
    setting = rf"""(?m)(?:^|[{{,\[])[ \t]*["']?({re.escape(key)})["']?\s*[=:.\]]"""
    starts = [match.start(1) for match in re.finditer(setting, text)]
    if not starts:
        return source
    line = text.count("\n", 0, starts[-1 if last else 0]) + 1
    return f"{source}, line {line}"


def _check_version(value: object) -> None:
    number = str(value).strip().removesuffix(".0")
    if number.isascii() and number.isdigit() and float(number) > VERSION:
        raise PolicyError(f"version {number} is newer than this ringfence reads; upgrade ringfence")
    if number != str(VERSION):
        raise PolicyError(f"{quote(value)} is not a version; write version = {VERSION}")


def _refuse_swallowed_fields(name: str, value: object) -> None:
    """In TOML, every line after [env] is a variable, even a limit that was meant as a field."""
    for key in value if isinstance(value, dict) else ():
        if key.replace("-", "_") in _KEYS:
            raise PolicyError(
                f"{quote(key)} is a field, yet stands inside {name}; move it above [{name}], or "
                f'if it is meant there write {name} = ["{key}=..."]'
            )


def refuse_joined_paths(written: Mapping[str, object], folder: str) -> None:
    """Refuse `hide = "a, b"`, which would hide neither path, unless a file has that very name."""
    hide = written.get("hide")
    if not (isinstance(hide, str) and "," in re.sub(r"\[[^\]/]{1,256}\]", "", hide)):
        return
    from glob import iglob

    opened = (path for name in ("workspace", "read", "write") for path in items(written.get(name)))
    tops = (os.path.join(folder, os.path.expanduser(p)) for p in opened if isinstance(p, str))
    pattern = os.path.expanduser(hide)
    if "\0" in hide or not any(
        any(iglob(pattern, root_dir=top, include_hidden=True)) or os.path.lexists(f"{top}/{hide}")
        for top in filter(os.path.isdir, (folder, ".", *tops))
    ):
        raise PolicyError(
            f'hide: {quote(hide)} may be one path or several; write a list, like ["a", "b"]'
        )


def _anchor(entries: tuple[str, ...], folder: str) -> tuple[str, ...]:
    """Make each relative entry also match beside the policy file, since hiding more is safer."""
    from glob import escape

    beside = (os.path.normpath(os.path.join(escape(folder), entry)) for entry in entries)
    return tuple(dict.fromkeys((*entries, *beside)))
