"""Takes stock of a whole copy of a workspace, as `layer.survey` does of an overlay's layer."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Mapping

from ringfence.changes.baseline import Baseline
from ringfence.changes.edits import FILE, FOLDER, SPECIAL, Entry, is_folder, join, parents
from ringfence.changes.layer import Allowance, Node, check_extent
from ringfence.changes.tree import Tree, Vanished

# By folder and name, the inode and ctime of each copy. None marks a path that is never a change.
Manifest = Mapping[str, Mapping[str, tuple[int, int] | None]]


class Survey:
    """`top` holds only what differs from the manifest, and the folders above that."""

    def __init__(
        self, copy: Tree, manifest: Manifest, allowance: Allowance, baseline: Baseline
    ) -> None:
        self._copy, self._manifest = copy, manifest
        self._allowance, self._baseline = allowance, baseline
        self._added = 0
        # The host keeps these folders, since they hold something that the sandbox never had.
        self._kept = {
            above
            for folder, stamps in manifest.items()
            if None in stamps.values()
            for above in (folder, *parents(folder))
        }
        self.top = Node(Entry(FOLDER), children=self._folder(""))

    def _folder(self, folder: str) -> dict[str, Node]:
        stamps, agreed = self._manifest.get(folder, {}), self._baseline.agreed.get(folder, {})
        present: dict[str, os.stat_result] = {}
        with contextlib.suppress(Vanished):
            for name, found in self._copy.statuses(folder):
                self._added += name not in stamps
                check_extent(join(folder, name), self._added)
                present[name] = found
        nodes = self._removed(folder, but=present)
        for name, found in present.items():
            if stamps.get(name, ()) is None:
                continue
            # A folder that was moved away and back has files that look untouched.
            same = stamps.get(name) == (found.st_ino, found.st_ctime_ns) and name not in agreed
            path = join(folder, name)
            below = self._folder(path) if stat.S_ISDIR(found.st_mode) else {}
            if below or not same:
                nodes[name] = self._changed(path, below, was_copied=name in stamps)
        return nodes

    def _changed(self, path: str, below: dict[str, Node], was_copied: bool) -> Node:
        status = self._copy.status(path)
        if not status or status[0].kind == SPECIAL:
            return self._gone(path)
        entry, found = status
        if is_folder(entry):
            return Node(entry, copied_up=path in self._manifest, children=below)
        if entry.kind == FILE:
            self._allowance.credit(found)
            self._allowance.spend(path, entry.size)
        if was_copied:
            self._baseline.seen.add(path)
        return Node(entry, opaque=path not in self._kept, children=self._gone(path).children)

    def _gone(self, path: str) -> Node:
        if path in self._kept:
            return Node(Entry(FOLDER), copied_up=True, children=self._removed(path, but={}))
        return Node(None, opaque=True)

    def _removed(self, folder: str, but: Mapping[str, object]) -> dict[str, Node]:
        stamps = self._manifest.get(folder, {})
        missing = (name for name, stamp in stamps.items() if stamp and name not in but)
        return {name: self._gone(join(folder, name)) for name in missing}
