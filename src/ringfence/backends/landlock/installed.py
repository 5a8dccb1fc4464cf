"""The Landlock layer that withholds the user's own files among Python's, such as a pip.conf.

Landlock can only allow, so each entry beside such a file needs a rule: hundreds in site-packages.
The caller therefore builds one ruleset for all the boxes of a blueprint, and each job enters that
besides its box's own. A layer can only narrow the others, and a job never holds the descriptor.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator

from ringfence.guest.supervisor.view import MAX_SPLIT_ENTRIES, READ, RUN, View
from ringfence.linux import landlock

MAX_AGE = 30.0  # seconds, since a mount over an entry changes no stamp
SETTLING_TIME = 2.0  # seconds in which a folder's next change may leave its ctime as it is

# Every layer refuses renames between folders unless it grants them.
_HANDLED = landlock.READ_FILE | landlock.EXECUTE | landlock.REFER

_Stamp = tuple[int, int, int] | None


class InstalledLayer:
    """Keeps the ruleset while the blueprint is retained.

    Rules are on inodes, so the ruleset is built again once the host has replaced one of its paths.
    """

    def __init__(self, view: View) -> None:
        """`view` has the rules that are the same for every box."""
        self._view = view
        self._ruleset, self._retained = -1, False
        self._parents: set[bytes] = set()
        self._stamps: dict[tuple[bytes, bool], _Stamp] = {}  # by the arguments of `_stamp`
        self._expiry = 0.0
        self._guard = threading.Lock()

    def retain(self) -> None:
        self._retained = True

    def retire(self) -> None:
        with self._guard:
            self._retained = False
            self._close()

    @contextlib.contextmanager
    def lend(self, roots: Iterable[str]) -> Iterator[list[int]]:
        """The ruleset for a box whose own folders are `roots`, if any file is withheld."""
        if not self._view.above_installed:
            yield []
            return
        parents = {os.fsencode(os.path.dirname(root)) for root in roots}
        with self._guard:
            try:
                if not self._is_current(parents):
                    self._build(parents)
                yield [self._ruleset]
            finally:
                if not self._retained:
                    self._close()

    def _is_current(self, parents: set[bytes]) -> bool:
        return (
            time.monotonic() < self._expiry
            and parents == self._parents
            and all(_stamp(*watched) == known for watched, known in self._stamps.items())
        )

    def _build(self, parents: set[bytes]) -> None:
        self._close()
        view = self._view
        split = {folder for folder in view.above_installed if view.rights(folder) & (READ | RUN)}
        # No rule is on a folder above these, where another mount could show a withheld file.
        shown = {path for path, rights in view.path_rules.items() if rights}
        paths = parents | (shown - view.above_installed)
        # The stamps come first, so that a change during the scan is noticed the next time.
        self._stamps = {(path, False): _stamp(path, False) for path in paths}
        self._stamps |= {(folder, True): _stamp(folder, True) for folder in split}
        changed_ns = max((stamp[2] for stamp in self._stamps.values() if stamp), default=0)
        is_settled = time.time() - changed_ns / 1e9 > SETTLING_TIME
        for folder in split:
            paths.update(_other_entries(view, folder))
        ruleset = landlock.Ruleset(landlock.OLDEST_USABLE, scoped=False, handled=_HANDLED)
        self._ruleset = ruleset.fd
        for path in paths:
            landlock.add_rules(path, [(ruleset, _HANDLED)])
        self._parents, self._expiry = parents, time.monotonic() + MAX_AGE * is_settled

    def _close(self) -> None:
        ruleset, self._ruleset, self._expiry = self._ruleset, -1, 0.0
        if ruleset >= 0:
            os.close(ruleset)


def _other_entries(view: View, folder: bytes) -> Iterator[bytes]:
    # Any other error has to be raised, or later boxes would get a ruleset that lacks the entries.
    out_of_reach = FileNotFoundError, NotADirectoryError, PermissionError
    with contextlib.suppress(*out_of_reach), os.scandir(folder) as scan:
        for entry in itertools.islice(scan, MAX_SPLIT_ENTRIES):
            if entry.path not in view.path_rules and entry.path not in view.above_installed:
                yield entry.path


def _stamp(path: bytes, with_entries: bool) -> _Stamp:
    """What changes when `path` is replaced, or `with_entries` when any name in it is."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_ctime_ns * with_entries
