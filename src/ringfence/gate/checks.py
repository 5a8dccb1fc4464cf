"""Ready-made checks. They refuse by raising, so that joining two with `and` is safe."""

import os
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ringfence.errors import Denied, PolicyError
from ringfence.gate.call import Check
from ringfence.policy.kinds import quote

# No "%", "!" or quotes, with which a local part can route mail onward.
_ADDRESS = r"[A-Za-z0-9_][A-Za-z0-9._+'-]*@([A-Za-z0-9.-]+)"


def beneath(folder: str | os.PathLike[str], *arguments: str) -> Check:
    """Allow only paths in `folder`, in the named arguments (by default, `path`)."""
    root = os.path.realpath(folder)

    def check(values: dict[str, Any]) -> bool:
        for name, path in _each(values, arguments or ("path",)):
            if not _is_beneath(os.fspath(path), root):
                raise Denied(f"{name} must be a full path beneath {root}, not {quote(str(path))}")
        return True

    return check


def mail_to(domain: str, *arguments: str) -> Check:
    """Allow only plain addresses at exactly `domain`, in the named arguments (by default, `to`)."""
    if not re.fullmatch(r"[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*", domain):
        raise PolicyError(f'{quote(domain)} is not a domain; write it like "example.com"')

    def check(values: dict[str, Any]) -> bool:
        for name, address in _each(values, arguments or ("to",)):
            match = re.fullmatch(_ADDRESS, address)
            if not match or match[1].lower() != domain.lower():
                raise Denied(f"{name} must be a plain address at {domain}, not {quote(address)}")
        return True

    return check


def _each(values: dict[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name in names:
        if name not in values:
            raise Denied(f"its check looks at an argument, {name}, that the tool doesn't have")
        value = values[name]
        for item in value if isinstance(value, list | tuple | set | frozenset) else [value]:
            if item is not None:
                yield name, item


def _is_beneath(path: str, root: str) -> bool:
    """Whether `path` is in `root`, however a tool might resolve it."""
    if path.startswith("~") or "\0" in path:
        return False
    for full in {os.path.join(os.getcwd(), path), os.path.join(root, path)}:
        # "link/.." is one place to the kernel and another to `normpath`.
        for reading in {full, os.path.normpath(full)}:
            real = os.path.realpath(reading)
            # At a loop of links, `realpath` stops resolving the rest.
            if not PurePath(real).is_relative_to(root) or os.path.realpath(real) != real:
                return False
    return True
