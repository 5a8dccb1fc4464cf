"""Compares a sandbox's layer with the host's folder, visiting only the paths that the layer has.

An edit is a conflict unless the host's file is shown to be as the baseline has it. The evidence
is the file's content, if host and sandbox once agreed on it. Otherwise it is the file's ctime,
together with the inode and the names of its folder.
"""

from __future__ import annotations

import itertools
import os
from typing import NamedTuple

from ringfence.git import index as gitindex
from ringfence.safefs.listing import MAX_NAMES, Listing
from ringfence.safefs.tree import FileState, Unreadable, describe, join
from ringfence.workspace.baseline import NO_FOLDER, Baseline
from ringfence.workspace.edits import Edit, is_folder, parents
from ringfence.workspace.layer import MAX_ENTRIES, UNREADABLE, Node, extent_problem, too_many
from ringfence.workspace.tree import WorkspaceTree, may_match

_ABSENT = Node(None)
_IN_THE_WAY = "it replaces a folder that holds a path that was left out"


class _FolderFacts(NamedTuple):
    """What holds for every name in one folder."""

    listing: Listing | None  # what the host had here, if that is known
    on_host: bool = False
    hidden: bool = False  # The sandbox removed the host's folder, and all that was in it.
    caught_up: bool = False
    swapped: bool = False  # The host's folder may have been replaced by another.
    ctime_moved: bool = False  # A name in the folder changed, or the folder itself was moved.


class Comparison:
    """`edits` lists each folder before its content. `covers` are paths that hide a host's
    folder.

    `left_out` gives the reason for each path that has no edit, though it may have changed.
    """

    def __init__(
        self, top: Node, layer: WorkspaceTree, host: WorkspaceTree | None, baseline: Baseline
    ) -> None:
        self.edits: list[Edit] = []
        self.covers: list[str] = []
        self.left_out: dict[str, str] = {}
        self._layer, self._host, self._baseline = layer, host, baseline
        self._deletions_left = MAX_ENTRIES
        place = _FolderFacts(NO_FOLDER)
        if host:
            # The folders above the workspace are not on record, so any may have been replaced.
            place = self._enter("", describe(os.fstat(host.top)), top, _FolderFacts(None))
        self._folder("", top, place)
        self._drop_refreshed_indexes()
        for edit in self.edits:
            if edit.old is None and not edit.conflict and not is_folder(edit.new):
                baseline.agree(edit.path, None)
        unsettled = {above for path in self.left_out for above in (path, *parents(path))}
        self.covers = [path for path in self.covers if path not in unsettled]
        baseline.catch_up(self.covers, self.edits)

    def _folder(self, folder: str, node: Node, place: _FolderFacts) -> None:
        names = set(node.children)
        if node.partial:  # A name that the node lacks may exist all the same.
            self.left_out[folder or "."] = node.partial
        else:
            # A committed file that the sandbox then removes may leave no whiteout.
            names.update(self._baseline.agreed.get(folder, ()))
            if place.on_host and place.hidden and not place.caught_up:
                names.update(self._covered(folder))
        for name in sorted(names):
            path, child = join(folder, name), node.children.get(name, _ABSENT)
            if reason := child.left_out or extent_problem(path):
                self.left_out[path] = reason
                continue
            start = len(self.edits)
            try:
                self._path(path, child, place)
            except Unreadable:
                del self.edits[start:]
                self.left_out[path] = UNREADABLE

    def _covered(self, folder: str) -> list[str]:
        """The host's names in a folder that the sandbox removed."""
        assert self._host
        names = list(itertools.islice(self._host.names(folder), self._deletions_left + 1))
        if len(names) > self._deletions_left:
            self.left_out[folder] = too_many()
            return []
        self._deletions_left -= len(names)
        return names

    def _path(self, path: str, node: Node, place: _FolderFacts) -> None:
        baseline, new = self._baseline, node.entry
        baseline.inherit(path)
        folder, _, name = path.rpartition("/")
        agreed = baseline.agreed.get(folder, {})
        if node.opaque and (new is None or is_folder(new)):
            self.covers.append(path)
        if name in agreed and not is_folder(new) and self._layer.holds(path, new, agreed[name]):
            return
        old = self._host.look(path) if self._host and place.on_host else None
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
            edit.conflict = self._is_the_users(path, old, place)
            baseline.seen.add(path)
        else:
            had = place.listing is None or name in place.listing.names
            edit.conflict = had or path in baseline.seen
        self.edits.append(edit)
        if is_folder(old) or is_folder(new):
            had = is_folder(agreed[name]) if name in agreed else node.copied_up
            self._beneath(edit, node, place, had_folder=had)

    def _beneath(self, edit: Edit, node: Node, place: _FolderFacts, *, had_folder: bool) -> None:
        """Compare inside a folder that only one side has. `edit`, the latest so far, is its own."""
        path, start, omissions = edit.path, len(self.edits), len(self.left_out)
        if is_folder(edit.old) and edit.new:
            self.covers.append(path)
        self._folder(path, node, self._enter(path, edit.old, node, place))
        edit.implied = len(self.edits) > start
        is_whole = len(self.left_out) == omissions
        if is_folder(edit.new):
            edit.conflict &= edit.old is not None  # To make a folder again overwrites nothing.
            # Either the user removed it, or all that the sandbox put in it was left out.
            if not edit.implied and (had_folder or not is_whole):
                self.edits.pop()
        elif not is_whole:
            del self.edits[start - 1]
            if edit.new:
                self.left_out[path] = _IN_THE_WAY

    def _enter(
        self, path: str, old: FileState | None, node: Node, place: _FolderFacts
    ) -> _FolderFacts:
        baseline = self._baseline
        hidden, caught_up = (
            place.hidden or node.opaque,
            place.caught_up or path in baseline.caught_up,
        )
        listing = baseline.listing(path, place.listing)
        if old is None or not is_folder(old):
            if listing is None and old and not self._is_the_users(path, old, place):
                listing = NO_FOLDER
            return _FolderFacts(listing, False, hidden, caught_up)
        ctime_moved = old.ctime_ns > baseline.since_ns
        if not path:
            swapped = old.inode != listing.inode if listing else ctime_moved
        else:
            # Moving a folder changes its ctime and its new parent's. Inodes are compared only then,
            # since some file systems renumber them at will.
            may_be_moved = place.swapped or (place.ctime_moved and ctime_moved)
            swapped = may_be_moved and (listing is None or old.inode != listing.inode)
        if listing is None and not (swapped or ctime_moved):
            listing = self._learn(path, old)
        return _FolderFacts(listing, True, hidden, caught_up, swapped, ctime_moved)

    def _learn(self, path: str, folder: FileState) -> Listing | None:
        """Record the names in a folder that is still unchanged, before a commit changes it."""
        assert self._host
        names = tuple(itertools.islice(self._host.names(path), MAX_NAMES + 1))
        now = describe(os.fstat(self._host.folder(path)))
        if len(names) > MAX_NAMES or now.stamp != folder.stamp:
            return None
        listing = Listing(folder.inode, folder.ctime_ns, frozenset(names), names)
        self._baseline.learned[path] = listing
        return listing

    def _is_same(self, path: str, old: FileState | None, new: FileState | None) -> bool:
        if old and new and self._host and may_match(path, old, new):
            new = self._layer.identify(path, new)
            if not self._host.holds(path, old, new):
                return False
        elif old or new:
            return False
        self._baseline.agree(path, new)
        return True

    def _is_the_users(self, path: str, old: FileState, place: _FolderFacts) -> bool:
        """Whether the user may have put `old` there. A folder's files are judged one by one."""
        is_newer = old.ctime_ns > self._baseline.since_ns
        if not is_folder(old):
            return place.swapped or is_newer
        if listing := self._baseline.listing(path, place.listing):
            return listing is NO_FOLDER
        return place.swapped or (place.ctime_moved and is_newer)

    def _drop_refreshed_indexes(self) -> None:
        """Drop an index's conflict if the sandbox changed nothing else in that git folder."""
        for index in [e for e in self.edits if e.conflict and e.new and gitindex.is_index(e.path)]:
            folder = next(parents(index.path))
            if not any(e is not index and e.path.startswith(f"{folder}/") for e in self.edits):
                self.edits.remove(index)
