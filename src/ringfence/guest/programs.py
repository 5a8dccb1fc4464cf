"""Enforces `allow_commands` with Landlock. Runs in a worker, just before its job starts."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from ringfence.linux import calls, landlock

_LOADER = rb"/[\w/.+-]*/ld-[\w.+-]+"


def allow_only(names: list[str], search_path: str) -> None:
    """Allow the execution of only these programs, the shells, Python, and what each one needs."""
    folders = [folder for folder in search_path.split(":") if os.path.isabs(folder)]
    pending = [path for name in names for path in _candidates(name, folders)]
    pending += ["/bin/bash", "/bin/sh", sys.executable]
    allowed: set[str] = set()
    while pending:
        path = pending.pop()
        if os.path.exists(path) and (path := os.path.realpath(path)) not in allowed:
            allowed.add(path)
            pending += _interpreters(path, folders)
            pending += _parts(path, folders)
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    landlock.restrict_execution(allowed)


def _candidates(name: str, folders: list[str]) -> list[str]:
    return [name] if "/" in name else [f"{folder}/{name}" for folder in folders]


def _parts(path: str, folders: list[str]) -> list[str]:
    """The programs that are part of this one: git's subcommands, a compiler's passes."""
    folder, name = os.path.split(path)
    if os.path.basename(folder) != "bin":
        return []
    is_compiler = re.search(r"(?:^|-)(?:gcc|g\+\+|gfortran)(?:-[\d.]+)?$", name)
    own = ["gcc"] if is_compiler else [f"{name}-core"]
    prefix = os.path.dirname(folder)
    parts = [f"{prefix}/{top}/{each}" for top in ("lib", "libexec") for each in own]
    for tool in ("as", "ld") if is_compiler else ():
        parts += _candidates(tool, folders)
    return parts


def _interpreters(path: str, folders: list[str]) -> Iterator[str]:
    """What the kernel executes on behalf of `path`: a script's interpreter, or the loader."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return
    with open(path, "rb") as file:
        start = file.read(4096)
    if start.startswith(b"#!"):
        words = os.fsdecode(start[2:].partition(b"\n")[0]).replace("\0", "").split()
        yield from words[:1]
        if words and words[0].endswith("/env"):
            for word in [word for word in words[1:] if word[0] != "-"][:1]:
                yield from _candidates(word, folders)
    elif loader := re.search(_LOADER, start):
        yield os.fsdecode(loader[0])
