"""Takes stock of a whole copy of a workspace, as `layer.survey` does of an overlay's layer."""

from __future__ import annotations

import os
import stat
from collections.abc import Container, Iterator, Mapping

from ringfence.safefs.copying import STAND_IN_NS
from ringfence.safefs.tree import FOLDER, SPECIAL, FileState, Unreadable, join
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.edits import is_folder, is_in_git, parents
from ringfence.workspace.layer import Allowance, LayerSurvey, Node, Status
from ringfence.workspace.tree import Tree

# By folder and name, the inode and ctime of each copy. None marks a path that is never a change.
Manifest = Mapping[str, Mapping[str, tuple[int, int] | None]]

_MOVED = "it is only the empty stand-in for a hidden or granted path, which stays where it was"
_REPLACED = "it was written in place of a hidden or granted path, which is never changed"


class Survey(LayerSurvey):
    """`top` holds only what differs from the manifest, and the folders above that.

    Only added entries count toward the limit, since the manifest bounds the others.
    """

    def __init__(
        self, copy: Tree, manifest: Manifest, allowance: Allowance, baseline: Baseline
    ) -> None:
        self._manifest, self._baseline = manifest, baseline
        # The host keeps these folders, since they hold something that the sandbox never had.
        self._kept = {
            above
            for folder, stamps in manifest.items()
            if None in stamps.values()
            for above in (folder, *parents(folder))
        }
        self._untouched: list[tuple[Node, str]] = []  # folders, by their parent and name
        super().__init__(copy, allowance)
        for parent, name in reversed(self._untouched):
            node = parent.children.get(name)
            if node and is_folder(node.entry) and not (node.children or node.partial):
                del parent.children[name]

    def _count(self, folder: str) -> int:
        """A folder of the host's goes before any that the sandbox made."""
        return 0 if folder in self._manifest else super()._count(folder)

    def _entries(self, folder: str, node: Node) -> list[Status]:
        stamps, agreed = self._manifest.get(folder, {}), self._baseline.agreed.get(folder, {})
        present: set[str] = set()
        copies: list[Status] = []

        def added() -> Iterator[Status]:
            for name, found in self._layer.statuses(folder):
                if name in stamps:
                    present.add(name)
                if self._concerns_stand_in(join(folder, name), found, node):
                    continue
                if name not in stamps:
                    yield name, found
                    continue
                # A folder that was moved away and back has files that look untouched.
                same = stamps[name] == (found.st_ino, found.st_ctime_ns) and name not in agreed
                if same and stat.S_ISDIR(found.st_mode):
                    self._untouched.append((node, name))
                elif same:
                    continue
                copies.append((name, found))

        taken = self._ration(added(), node)
        node.children.update(self._removed(folder, but=present))
        return copies + taken

    def _concerns_stand_in(self, path: str, found: os.stat_result, parent: Node) -> bool:
        """Whether it is a stand-in or in the place of one. What is amiss is marked as left out."""
        folder, _, name = path.rpartition("/")
        stamps = self._manifest.get(folder, {})
        is_in_place, is_marked = stamps.get(name, ()) is None, found.st_mtime_ns == STAND_IN_NS
        if not (is_in_place or is_marked):
            return False
        if stat.S_ISDIR(found.st_mode):
            try:
                has_work = any(True for _ in self._layer.names(path))
            except Unreadable:
                has_work = True
        else:
            has_work = not is_marked if stat.S_ISLNK(found.st_mode) else found.st_size > 0
        if is_in_place:
            # Git's pointers, and a worktree within its git folder, are never empty.
            if has_work and not is_in_git(path):
                parent.children[name] = Node(None, left_out=_REPLACED)
            return True
        # Programs can read a folder's stand-in, so one at a new path may be just a copy.
        if not has_work and (name in stamps or not stat.S_ISDIR(found.st_mode)):
            parent.children[name] = Node(None, left_out=_MOVED)
        return not has_work

    def _node(self, path: str, entry: FileState) -> Node:
        if entry.kind == SPECIAL:
            return self._gone(path)
        if is_folder(entry):
            return Node(entry, copied_up=path in self._manifest)
        folder, _, name = path.rpartition("/")
        if name in self._manifest.get(folder, ()):
            self._baseline.seen.add(path)
        return Node(entry, opaque=path not in self._kept, children=self._gone(path).children)

    def _missing(self, path: str) -> Node:
        return self._gone(path)

    def _gone(self, path: str) -> Node:
        if path in self._kept:
            return Node(FileState(FOLDER), copied_up=True, children=self._removed(path, but=()))
        return Node(None, opaque=True)

    def _removed(self, folder: str, but: Container[str]) -> dict[str, Node]:
        stamps = self._manifest.get(folder, {})
        missing = (name for name, stamp in stamps.items() if stamp and name not in but)
        return {name: self._gone(join(folder, name)) for name in missing}
