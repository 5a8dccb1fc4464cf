"""What a sandbox may do at each of the host's paths, and the Landlock rules that come closest.

A *path rule* gives rights at and beneath a path, and the nearest rule holds. Landlock can only
allow a whole tree, so a folder with something withheld beneath it is *split*: it gets no
Landlock rule, and each of its other entries gets one. A new entry of a split folder has no
Landlock rule either, and is reached through the supervisor.

The host builds the `View`, and the guest revives it from the plan.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from ringfence.guest.supervisor.paths import below, upwards
from ringfence.linux import landlock

if TYPE_CHECKING:
    from ringfence.guest.supervisor.host_files import NewCredentials

READ, WRITE, RUN = 1, 2, 4
DEVICE = 8  # Its data can be read and written, and nothing about it changed.
MAX_SPLIT_ENTRIES = 20_000  # with rules of their own, in one folder

_ACCESS = {
    READ: landlock.READ & ~landlock.EXECUTE,
    WRITE: landlock.WRITE & ~landlock.READ,
    RUN: landlock.EXECUTE,
    DEVICE: landlock.READ_FILE | landlock.WRITE_FILE,
}


@functools.cache
def access_for(rights: int) -> int:
    return sum(access for right, access in _ACCESS.items() if rights & right)


class View:
    credentials: NewCredentials | None = None
    """Set in the guest, to hide the credentials that the host makes later."""

    def __init__(
        self,
        path_rules: dict[bytes, int],
        aliases: dict[bytes, bytes],
        links: Iterable[bytes],
        *,
        copy: bytes = b"",
        closed: Iterable[bytes] = (),
        unsplit: Iterable[bytes] = (),
        installed: Collection[bytes] = (),
        dotted: tuple[bytes, tuple[bytes, ...]] | None = None,
    ) -> None:
        """`path_rules` has the rights at and beneath real paths, where b"" is the root.

        `aliases` lead from the paths that programs expect to the sandbox's own folders. `links`
        are the host's links that lead to allowed paths.

        Beneath the folder `copy`, copies lie at their originals' paths, and programs know them
        only by those. The host's folders in `closed` are above a copy and shut to the sandbox's
        user, so they too are found beneath `copy`.

        The rules for `unsplit` are enforced by the supervisor alone, and split no folder. The
        rules for the files in `installed` split none either, so that calls there stay quick. A
        Landlock layer of their own enforces them, which `backends.landlock.installed` builds.

        `dotted` is a folder and some prefixes. The folder's dot entries have no rights, unless
        they have a rule of their own or start with one of the prefixes.
        """
        self.path_rules, self.aliases, self.links = path_rules, aliases, frozenset(links)
        self.copy, self.closed, self.unsplit = (
            copy,
            frozenset(closed),
            frozenset((*unsplit, *installed)),
        )
        self.has_mounts = b"" in path_rules
        """Whether the sandbox has a root of its own, with its own /proc, as on `native`."""
        self.above_installed = {
            above for path in installed for above in upwards(path) if above != path
        }
        self.dotted = dotted
        self._lost: dict[bytes, int] = {}  # the rights that some rule beneath takes away
        self._folded: dict[bytes, int] = {}
        self._fixed: set[bytes] = set()
        for path, rights in path_rules.items():
            if lost := self._nearest(path.rpartition(b"/")[0]) & ~rights:
                self._folded[path.lower()] = rights
                self._fixed.update(upwards(path.lower()))
                for above in itertools.islice(upwards(path), 1, None):
                    self._lost[above] = self._lost.get(above, 0) | lost * (path not in self.unsplit)
        self.split = 0
        """The rights for which some folder is split."""
        for path, lost in self._lost.items():
            self.split |= lost & self._nearest(path)
        shown = [*(path for path, rights in path_rules.items() if rights), *self.links]
        self._redirects: dict[bytes, bytes | None] = {
            **dict.fromkeys([*path_rules, *shown]),
            **aliases,
        }
        copied = {path for path, target in aliases.items() if copy and target == copy + path}
        self.ancestors = {b"/"}
        """The folders above what is shown. Programs may list them, and see only the way down."""
        for path in (*shown, *aliases):
            above = path.rpartition(b"/")[0]
            while above and above not in self.ancestors:  # Those above a known one are known.
                if not copied or copied.isdisjoint(upwards(above)):
                    self.ancestors.add(above)
                above = above.rpartition(b"/")[0]
        self.plain = self._plain_prefixes()
        """The prefixes of the paths that the kernel can be left to read."""
        self.has_holes = bool(copied) and any(
            not copied.isdisjoint(upwards(path)) for path in path_rules if path_rules[path]
        )
        """Whether a grant lies within a copy, where the kernel would find only its stand-in."""

    @classmethod
    def revive(cls, fields: dict[str, object]) -> View:
        """The view whose `vars` these are. The host works it out, once for many guests."""
        view = cls.__new__(cls)
        vars(view).update(fields)
        return view

    def _nearest(self, path: bytes) -> int:
        path_rules = self.path_rules
        while path and path not in path_rules:
            if self.dotted and self.is_dot_entry(path):
                return 0
            path = path.rpartition(b"/")[0]
        return path_rules.get(path, 0)

    def is_dot_entry(self, path: bytes) -> bool:
        """Whether `path` is an entry that `dotted` hides."""
        folder, _, name = path.rpartition(b"/")
        if not self.dotted or folder != self.dotted[0]:
            return False
        return name.startswith(b".") and not name.startswith(self.dotted[1])

    def rights(self, real: bytes) -> int:
        if self.credentials and self.credentials.hides(real):
            return 0
        rights = self._nearest(real)
        if self._folded:
            # A file system may ignore case, and the kernel marks the name of a deleted file.
            for path in upwards(real.removesuffix(b" (deleted)")):
                if path in self.path_rules:
                    return rights & self.path_rules[path]
                rights &= self._folded.get(path.lower(), rights)
        return rights

    def is_whole(self, real: bytes) -> bool:
        """Whether one Landlock rule covers the whole tree of the path rule around `real`."""
        rule = next((path for path in upwards(real) if path in self.path_rules), b"")
        return not self.path_rules.get(rule, 0) & self._lost.get(rule, 0)

    def is_fixed(self, real: bytes) -> bool:
        """Whether moving `real` would free the path of something that is withheld."""
        return real.lower() in self._fixed

    def shows(self, real: bytes) -> bool:
        return bool(self._nearest(real)) or real in self._redirects or real in self.ancestors

    def alias(self, path: bytes) -> bytes | None:
        """Where a normalised path really is, if that is somewhere else."""
        for above in upwards(path):
            if above in self._redirects:
                target = self._redirects[above]
                if target is None or (above != path and path in self.ancestors):
                    break
                return target + path[len(above) :]
        return self.copy + path if path in self.closed else None

    def original(self, real: bytes) -> bytes:
        """The path by which programs know `real`, which may be in a copy."""
        return real[len(self.copy) :] if self.copy and below(real, self.copy) else real

    def entries(self, ancestor: bytes) -> set[bytes]:
        """The paths that are shown directly in one of `ancestors`."""
        known = (*self.ancestors, *self._redirects)
        return {path for path in known if path != b"/" and os.path.dirname(path) == ancestor}

    def _plain_prefixes(self) -> tuple[bytes, ...]:
        moved = [path for path, target in self._redirects.items() if target]
        mixed = {above for path in moved for above in upwards(path)}
        mixed.update(path for path, lost in self._lost.items() if lost & READ)
        paths = [path for path, rights in self.path_rules.items() if rights and path not in mixed]
        paths += [link for link in self.links if link.count(b"/") == 1 and not self.split & READ]
        return tuple(path + b"/" for path in paths)

    def rules(self) -> dict[bytes, int]:
        """The Landlock access for each path, but for what the layer of `installed` takes away."""
        rules: dict[bytes, int] = {}
        pending = list(self.path_rules.items())
        while pending:
            path, rights = pending.pop()
            lost = rights & self._lost.get(path, 0)
            if access := access_for(rights & ~lost):
                rules[path] = access
            if lost:
                with contextlib.suppress(OSError), os.scandir(path) as scan:
                    entries = itertools.islice(scan, MAX_SPLIT_ENTRIES)
                    others = (e.path for e in entries if e.path not in self.path_rules)
                    pending += ((other, lost) for other in others)
        return rules
