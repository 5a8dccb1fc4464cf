"""Sets a layer against the host's folder, looking only where the layer leads."""

from __future__ import annotations

import os
from typing import NamedTuple

from ringfence.changes import gitindex
from ringfence.changes.baseline import Baseline
from ringfence.changes.edits import FILE, Edit, Entry, is_folder, join, parents
from ringfence.changes.layer import Node, check_extent
from ringfence.changes.tree import Tree, may_match

_ABSENT = Node(None)


class _Place(NamedTuple):
    """What holds for every name in one folder."""

    on_host: bool
    hidden: bool  # The sandbox removed the host's folder, and all that was in it.
    sealed: bool
    swapped: bool
    stirred: bool  # The user has added or removed names here.


class Comparison:
    """`edits` has each folder before what is in it. `covers` are the folders that hide others."""

    def __init__(self, top: Node, layer: Tree, host: Tree | None, baseline: Baseline) -> None:
        self.edits: list[Edit] = []
        self.covers: list[str] = []
        self._layer, self._host, self._baseline = layer, host, baseline
        self._orphans: list[tuple[Edit, bool]] = []
        self._vacated = 0
        stirred = host is not None and os.fstat(host.top).st_ctime_ns > baseline.since_ns
        self._folder("", top, _Place(host is not None, False, False, False, stirred))
        self._judge_orphans()
        self._drop_refreshed_indexes()
        for edit in self.edits:
            if edit.old is None and not edit.conflict and not is_folder(edit.new):
                baseline.agree(edit.path, None)
        baseline.seal(self.covers, self.edits)

    def _folder(self, folder: str, node: Node, place: _Place) -> None:
        # A committed file that the sandbox then removes may leave no whiteout.
        names = {*node.children, *self._baseline.agreed.get(folder, ())}
        if self._host and place.on_host and place.hidden and not place.sealed:
            names.update(self._host.names(folder))
        for name in sorted(names):
            self._path(join(folder, name), node.children.get(name, _ABSENT), place)

    def _path(self, path: str, node: Node, place: _Place) -> None:
        check_extent(path, len(self.edits))
        baseline, new = self._baseline, node.entry
        baseline.inherit(path)
        folder, _, name = path.rpartition("/")
        agreed = baseline.agreed.get(folder, {})
        if node.opaque and (new is None or is_folder(new)):
            self.covers.append(path)
        if name in agreed and not is_folder(new) and self._layer.holds(path, new, agreed[name]):
            return
        old = self._host.look(path) if self._host and place.on_host else None
        start = len(self.edits)
        if is_folder(old) and is_folder(new):
            baseline.agree(path, new)
            self._folder(path, node, self._enter(path, old, node, place))
            return
        if self._is_same(path, old, new):
            return
        edit = Edit(path, old, new)
        if name in agreed and self._host:
            edit.conflict = not self._host.holds(path, old, last := agreed[name])
            if old and last and not edit.conflict:
                edit.old = old._replace(content=last.content)
        elif old:
            edit.conflict = not is_folder(old) and self._is_the_users(old, place)
            baseline.seen.add(path)
            self._vacated += old.kind == FILE and not node.copied_up
        elif (existed := baseline.existed(path)) is not None:
            edit.conflict = existed
            self._vacated -= node.copied_up and not existed
        elif node.copied_up and not is_folder(new):
            self._orphans.append((edit, place.stirred))
        self.edits.append(edit)
        if not is_folder(old) and not is_folder(new):
            return
        if is_folder(old) and new:
            self.covers.append(path)
        self._folder(path, node, self._enter(path, old, node, place))
        edit.implied = len(self.edits) > start + 1
        if is_folder(new):
            edit.conflict &= old is not None  # To make a folder again overwrites nothing.
            had = is_folder(agreed[name]) if name in agreed else node.copied_up
            if had and not edit.implied:
                self.edits.pop()  # It was the user who removed it.

    def _enter(self, path: str, old: Entry | None, node: Node, place: _Place) -> _Place:
        hidden, sealed = place.hidden or node.opaque, place.sealed or path in self._baseline.sealed
        if old is None or not is_folder(old):
            return _Place(False, hidden, sealed, False, stirred=node.copied_up)
        swapped = place.swapped or self._baseline.was_swapped(path, old)
        return _Place(True, hidden, sealed, swapped, old.ctime_ns > self._baseline.since_ns)

    def _is_same(self, path: str, old: Entry | None, new: Entry | None) -> bool:
        if old and new and self._host and may_match(path, old, new):
            new = self._layer.identify(path, new)
            if not self._host.holds(path, old, new):
                return False
        elif old or new:
            return False
        self._baseline.agree(path, new)
        return True

    def _is_the_users(self, old: Entry, place: _Place) -> bool:
        return place.swapped or old.ctime_ns > self._baseline.since_ns

    def _judge_orphans(self) -> None:
        """A copied-up file that the host lacks was moved inside, or else deleted by the user."""
        if len(self._orphans) > self._vacated:
            for edit, stirred in self._orphans:
                edit.conflict = stirred

    def _drop_refreshed_indexes(self) -> None:
        """If the user has staged something, and git inside wrote only its index, theirs stands."""
        for index in [e for e in self.edits if e.conflict and e.new and gitindex.is_index(e.path)]:
            folder = next(parents(index.path))
            if not any(e is not index and e.path.startswith(f"{folder}/") for e in self.edits):
                self.edits.remove(index)
