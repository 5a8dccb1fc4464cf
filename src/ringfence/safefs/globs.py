"""Glob matching that is safe in a hostile tree: lazy, bounded, and following no link."""

from __future__ import annotations

import errno
import fnmatch
import os
from collections.abc import Callable, Container, Iterator


def has_wildcard(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def expand(
    top: str,
    pattern: str,
    budget: Iterator[int],
    skipped: Container[str] = (),
    on_locked: Callable[[str], object] | None = None,
) -> Iterator[str]:
    """The paths beneath `top` that match. Wildcards match dot files too.

    Each entry looked at takes one item from `budget`; at its end, `OSError` with E2BIG.
    `on_locked` hears of each path that permissions keep us from looking at.
    """
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    pending = [(top, 0)]
    while pending:
        path, index = pending.pop()
        if index == len(parts):
            try:
                os.lstat(path)
            except (OSError, ValueError) as error:
                if on_locked and isinstance(error, PermissionError):
                    on_locked(path)
            else:
                yield path
            continue
        part, last = parts[index], index == len(parts) - 1
        # A name with brackets in it may well be meant as it stands.
        pending.append((path if part == "**" else os.path.join(path, part), index + 1))
        if not has_wildcard(part) or path in skipped:
            continue
        for entry in _entries(path or ".", on_locked):
            if next(budget, None) is None:
                raise OSError(errno.E2BIG, "too many files to search")
            inner, is_folder = os.path.join(path, entry.name), entry.is_dir(follow_symlinks=False)
            if part == "**":
                if is_folder or last:
                    pending.append((inner, index + (not is_folder)))
            elif (is_folder or last) and fnmatch.fnmatchcase(entry.name, part):
                pending.append((inner, index + 1))


def _entries(path: str, on_locked: Callable[[str], object] | None) -> Iterator[os.DirEntry[str]]:
    try:
        entries = os.scandir(path)
    except OSError as error:
        if on_locked and isinstance(error, PermissionError):
            on_locked(path)
        return
    with entries:
        yield from entries
