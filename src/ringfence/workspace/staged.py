"""Notes beside a held-back set what git's index had for its paths when a sandbox last saw them.

If the index has changed there since, git has moved on outside, as by a switch of branch. The held
version would then be a stray edit, so no later sandbox starts with it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Collection

from ringfence.git import index
from ringfence.workspace.edits import parents
from ringfence.workspace.repositories import git_folders, read_file

_NAME = "staged"


def note(folder: str, root: str, paths: Collection[str]) -> None:
    """`folder` is the set's, and `paths` are relative to its `root`. The caller holds the lock."""
    before = _noted(folder)
    if (now := before | ids(root, paths)) != before:
        with open(f"{folder}/{_NAME}.new", "w") as file:
            json.dump(now, file)
        os.replace(f"{folder}/{_NAME}.new", f"{folder}/{_NAME}")


def moved_on(folder: str, root: str, paths: Collection[str]) -> set[str]:
    noted = _noted(folder)
    return {path for path, now in ids(root, paths).items() if noted.get(path, now) != now}


def _noted(folder: str) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError), open(f"{folder}/{_NAME}") as file:
        return dict(json.load(file))
    return {}


def ids(root: str, paths: Collection[str]) -> dict[str, str]:
    """The id that is staged for each path, or "". It is empty if there is no index to read."""
    for top in filter(None, (root, *parents(root))):
        if found := git_folders(top):
            names = {path: os.fsencode(f"{root}/{path}"[len(top) + 1 :]) for path in paths}
            with contextlib.suppress(OSError, ValueError):
                status = os.lstat(file := f"{found[0]}/index")
                read = _read(file, (status.st_ino, status.st_ctime_ns), frozenset(names.values()))
                return {path: read.get(name, "") for path, name in names.items()}
            break
    return {}


@functools.lru_cache(maxsize=4)
def _read(path: str, stamp: object, names: frozenset[bytes]) -> dict[bytes, str]:
    entries, _ = index.staged(read_file(path, index.MAX_SIZE) or b"", names)
    return {name: entry.id.hex() for name, entry in entries.items()}
