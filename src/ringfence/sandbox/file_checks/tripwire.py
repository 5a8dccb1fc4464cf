"""Notices files that the host will execute, when they appear in a folder written directly.

This is for the back ends with no private layer, where mounts keep those that existed read-only. One
that didn't exist can't be mounted over without leaving a placeholder in the user's folder, so it is
reported.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

from ringfence.backends.blueprint import Blueprint
from ringfence.plan import protected
from ringfence.platform import portable
from ringfence.result import Denial
from ringfence.safefs import real_paths

MAX_SEARCHED = 20_000  # entries, on close
_FIX = "the host may execute this: read it before you go on, and name it in `write` if it is wanted"
_FIRST_NAMES = {name.partition("/")[0] for name in protected.NAMES} | {".git"}


class Tripwire:
    def __init__(self, blueprint: Blueprint) -> None:
        self._roots = blueprint.written_folders
        self._known = {path: _changed_at(path) for path in blueprint.watched}
        self._since = time.time_ns()
        self._left = MAX_SEARCHED
        self._reported: set[str] = set()

    def after_run(self) -> list[Denial]:
        absent = (path for path, when in self._known.items() if when is None)
        return self._report(filter(portable.is_there, absent))

    def on_close(self) -> list[Denial]:
        """Report new and changed files, since a mount falls off a file that the host replaces."""
        changed = [path for path, when in self._known.items() if _changed_at(path) != when]
        return self._report(iter([*changed, *self._deeper()]))

    def _deeper(self) -> Iterator[str]:
        pending = list(self._roots)
        for folder in pending:
            holds_some = False
            for name, is_folder in self._scan(folder):
                if name in _FIRST_NAMES and folder not in self._roots:
                    holds_some = True
                elif name != ".git" and is_folder:
                    pending.append(portable.slashed(os.path.join(folder, name)))
            if holds_some:
                yield from self._new_in(folder)

    def _new_in(self, folder: str) -> Iterator[str]:
        pending = [path for path in protected.places(folder) if path not in self._known]
        for path in pending:
            if (_changed_at(path) or 0) >= self._since:
                yield path
            elif not os.path.islink(path):
                # Writing to a file in place leaves its folder's time as it was.
                # The host's programs follow a link above a protected folder, as at `.claude`.
                inner = self._scan(os.path.realpath(path)) if os.path.isdir(path) else []
                pending += (os.path.join(path, name) for name, _ in inner)

    def _scan(self, folder: str) -> list[tuple[str, bool]]:
        """Each name in `folder` and whether it is a folder, as far as `MAX_SEARCHED` allows."""
        entries = []
        if self._left:
            with contextlib.suppress(OSError), real_paths.scandir(folder) as scan:
                allowed = itertools.islice(scan, self._left)
                entries = [(entry.name, portable.is_folder(entry)) for entry in allowed]
        self._left -= len(entries)
        return entries

    def _report(self, paths: Iterator[str]) -> list[Denial]:
        new = [path for path in dict.fromkeys(paths) if path not in self._reported]
        self._reported.update(new)
        return [Denial("protected", path, _FIX) for path in new]


def _changed_at(path: str) -> int | None:
    try:
        return portable.changed_at(os.lstat(path))
    except OSError:
        return None
