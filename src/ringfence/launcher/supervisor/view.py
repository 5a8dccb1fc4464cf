"""What a sandbox may do at each of the host's paths, and the Landlock rules that come closest.

Landlock can only allow a whole tree. So a folder with something withheld beneath it is "split": it
gets no rule, and each of its other entries gets one. What is new in a split folder has no rule
either, and is reached through the supervisor.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator

from ringfence.linux import landlock

READ, WRITE, RUN = 1, 2, 4
DEVICE = 8  # Its data can be read and written, and nothing about it changed.
MAX_SPLIT_ENTRIES = 20_000  # with rules of their own, in one folder

_ACCESS = {
    READ: landlock.READ & ~landlock.EXECUTE,
    WRITE: landlock.WRITE & ~landlock.READ,
    RUN: landlock.EXECUTE,
    DEVICE: landlock.READ_FILE | landlock.WRITE_FILE,
}


def upwards(path: bytes) -> Iterator[bytes]:
    """`path` and each folder above it, but for the root."""
    while path:
        yield path
        path = path.rpartition(b"/")[0]


def access_for(rights: int) -> int:
    return sum(access for right, access in _ACCESS.items() if rights & right)


class View:
    def __init__(
        self, zones: dict[bytes, int], aliases: dict[bytes, bytes], links: Iterable[bytes]
    ) -> None:
        """`zones` has the rights at and beneath real paths, and the nearest holds.

        `aliases` lead from the paths that programs expect to the sandbox's own folders, and
        `links` are the host's links that lead into zones.
        """
        self.zones, self.aliases, self.links = zones, aliases, frozenset(links)
        self._lost: dict[bytes, int] = {}  # by a zone beneath this path
        self._folded: dict[bytes, int] = {}
        for path, rights in zones.items():
            if lost := self._nearest(path.rpartition(b"/")[0]) & ~rights:
                self._folded[path.lower()] = rights
                for above in itertools.islice(upwards(path), 1, None):
                    self._lost[above] = self._lost.get(above, 0) | lost
        self.split = 0
        """The rights for which some folder is split."""
        for path, lost in self._lost.items():
            self.split |= lost & self._nearest(path)
        self._fixed = {*self._folded, *map(bytes.lower, self._lost)}
        shown = [*(path for path, rights in zones.items() if rights), *self.links]
        self._signposts: dict[bytes, bytes | None] = {**dict.fromkeys([*zones, *shown]), **aliases}
        self.passages = {b"/"}
        """The folders on the way to what is shown."""
        for path in (*shown, *aliases):
            while (path := path.rpartition(b"/")[0]) and path not in self.passages:
                self.passages.add(path)
        self.plain = self._plain_prefixes()
        """How the paths start that the kernel can be left to read."""

    @classmethod
    def revive(cls, fields: dict[str, object]) -> View:
        """The view whose `vars` these are. The host works it out, once for many guests."""
        view = cls.__new__(cls)
        vars(view).update(fields)
        return view

    def _nearest(self, path: bytes) -> int:
        zones = self.zones
        while path and path not in zones:
            path = path.rpartition(b"/")[0]
        return zones.get(path, 0)

    def rights(self, real: bytes) -> int:
        rights = self._nearest(real)
        if self._folded:
            # A file system may ignore case, and the kernel marks the name of a deleted file.
            for path in upwards(real.removesuffix(b" (deleted)")):
                if path in self.zones:
                    return rights & self.zones[path]
                rights &= self._folded.get(path.lower(), rights)
        return rights

    def is_whole(self, real: bytes) -> bool:
        """Whether Landlock has a rule for all of the zone that it lies in."""
        zone = next((path for path in upwards(real) if path in self.zones), b"")
        return not self.zones.get(zone, 0) & self._lost.get(zone, 0)

    def is_fixed(self, real: bytes) -> bool:
        """Whether moving it would free the place of something that is withheld."""
        return real.lower() in self._fixed

    def shows(self, real: bytes) -> bool:
        return bool(self._nearest(real)) or real in self._signposts or real in self.passages

    def alias(self, path: bytes) -> bytes | None:
        """Where a normalised path really is, if that is somewhere else."""
        for above in upwards(path):
            if above in self._signposts:
                target = self._signposts[above]
                if target is None or (above != path and path in self.passages):
                    return None
                return target + path[len(above) :]
        return None

    def entries(self, passage: bytes) -> set[bytes]:
        """The paths that are shown directly in a passage."""
        known = (*self.passages, *self._signposts)
        return {path for path in known if path != b"/" and os.path.dirname(path) == passage}

    def _plain_prefixes(self) -> tuple[bytes, ...]:
        moved = [path for path, target in self._signposts.items() if target]
        mixed = {above for path in moved for above in upwards(path)}
        mixed.update(path for path, lost in self._lost.items() if lost & READ)
        paths = [path for path, rights in self.zones.items() if rights and path not in mixed]
        paths += [link for link in self.links if link.count(b"/") == 1 and not self.split & READ]
        return tuple(path + b"/" for path in paths)

    def rules(self) -> dict[bytes, int]:
        """The Landlock access for each path."""
        rules: dict[bytes, int] = {}
        pending = list(self.zones.items())
        while pending:
            path, rights = pending.pop()
            lost = rights & self._lost.get(path, 0)
            if rights != lost:
                rules[path] = access_for(rights & ~lost)
            if lost:
                with contextlib.suppress(OSError), os.scandir(path) as scan:
                    entries = itertools.islice(scan, MAX_SPLIT_ENTRIES)
                    others = (e.path for e in entries if e.path not in self.zones)
                    pending += ((other, lost) for other in others)
        return rules
