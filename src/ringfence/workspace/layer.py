"""Lists what a sandbox wrote, as a tree of nodes, within limits and without reading any content.

`LayerSurvey` reads an overlay's upper layer. `CopySurvey` reads a whole copy of the workspace,
for back ends that have no overlay. A path that passes a limit is marked as left out, with the
reason, and does not displace other files.
"""

from __future__ import annotations

import heapq
import os
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ringfence.errors import SandboxError
from ringfence.policy.kinds import format_size
from ringfence.safefs.copying import STAND_IN_NS
from ringfence.safefs.opener import COPIED_UP, OPAQUE
from ringfence.safefs.tree import FILE, FOLDER, SPECIAL, FileState, Unreadable, Vanished, join
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.edits import GIT, is_folder, is_in_git, parents
from ringfence.workspace.tree import WorkspaceTree

MAX_DEPTH = 128
MAX_PATH = 4095  # bytes
MAX_ENTRIES = 500_000
UNREADABLE = "it can't be read"
_INLINE = 4096  # A file this small may be kept in its inode, and so have no blocks.
_SLACK = 16 << 20
_UNLIMITED_SLACK = 1 << 30

Status = tuple[str, os.stat_result]  # a name in a folder, and its `lstat`
# By folder and name, the inode and ctime of each copy. None marks a path that is never a change.
Manifest = Mapping[str, Mapping[str, tuple[int, int] | None]]

_MOVED = "it is only the empty stand-in for a hidden or granted path, which stays where it was"
_REPLACED = "it was written in place of a hidden or granted path, which is never changed"


@dataclass(slots=True)
class Node:
    entry: FileState | None  # None: deleted, or something that never comes out, such as a FIFO
    opaque: bool = False  # It hides all that the host has beneath its path.
    copied_up: bool = False  # It began as a folder of the host's.
    children: dict[str, Node] = field(default_factory=dict)
    left_out: str = ""  # why nothing at or beneath its path comes out
    partial: str = ""  # why `children` lacks some of what is in the folder


class Allowance:
    """Limits the bytes that leave a layer, since holes and hard links don't count to `disk`."""

    def __init__(self, limit: int | None, *, of_copy: bool = False) -> None:
        self._limit = limit
        self._credits = limit is None or of_copy
        self.most = _UNLIMITED_SLACK if limit is None else 2 * limit + _SLACK
        self._spent = 0
        self._linked: set[int] = set()

    @property
    def advice(self) -> str:
        return "set disk to the full size" if self._limit is None else "raise disk"

    def credit(self, found: os.stat_result) -> None:
        """Add a file's real blocks to the limit, unless `disk` has already counted them.

        In a copy of the workspace it may not have, since a file that is only moved takes no new
        space.
        """
        if self._credits and found.st_ino not in self._linked:
            self.most += found.st_blocks * 512
            if found.st_nlink > 1:
                self._linked.add(found.st_ino)

    def spend(self, path: str, size: int) -> None:
        """Raises `SandboxError` for a file that doesn't fit, and then counts none of it."""
        if self._spent + size > self.most:
            raise SandboxError(
                f"disk: sparse or hard-linked files make the changes too large to bring out (over "
                f"{format_size(self.most)}; {path!r} is {format_size(size)}); remove them in the "
                f"sandbox, or {self.advice}"
            )
        self._spent += size

    def renew(self) -> None:
        self._spent = 0


def extent_problem(path: str) -> str:
    if path.count("/") >= MAX_DEPTH:
        return f"it is more than {MAX_DEPTH} folders deep"
    if len(os.fsencode(path)) > MAX_PATH:
        return f"its path is more than {MAX_PATH:,} bytes long"
    return ""


def too_many() -> str:
    return f"it has files past the limit of {MAX_ENTRIES:,} changes"


def survey(layer: WorkspaceTree, allowance: Allowance) -> Node:
    return LayerSurvey(layer, allowance).top


class LayerSurvey:
    """Builds `top`, a node for each entry. A subclass reads another kind of layer.

    Folders with few names in and above them are read first, so that a flood of files in one place
    is what reaches `MAX_ENTRIES`.
    """

    def __init__(self, layer: WorkspaceTree, allowance: Allowance) -> None:
        self.top = Node(FileState(FOLDER))
        self._layer, self._allowance = layer, allowance
        self._entries_left = MAX_ENTRIES
        self._files: list[tuple[str, Node, int, bool]] = []  # with the inode, and if it has holes
        self._walk()
        self._fit()

    def _walk(self) -> None:
        # The names in and above a folder, its path, whether its own are counted yet, and its node.
        queue = [(0, "", False, self.top)]
        while queue:
            crowd, folder, is_counted, node = heapq.heappop(queue)
            try:
                if not is_counted:
                    heapq.heappush(queue, (crowd + self._count(folder), folder, True, node))
                    continue
                for name, found in self._entries(folder, node):
                    path = join(folder, name)
                    if child := self._child(path, found):
                        node.children[name] = child
                        if child.entry and child.entry.kind == FOLDER and not child.left_out:
                            heapq.heappush(queue, (crowd, path, False, child))
            except Vanished:
                node.children.clear()
            except Unreadable:
                node.partial = UNREADABLE

    def _count(self, folder: str) -> int:
        return sum(1 for _ in self._layer.names(folder))

    def _entries(self, folder: str, node: Node) -> list[Status]:
        """The entries of `folder` that are to get nodes."""
        return self._take_within_limit(self._layer.statuses(folder), node)

    def _take_within_limit(self, statuses: Iterable[Status], node: Node) -> list[Status]:
        """All of `statuses` if they fit. If not, half of the limit stays for other folders."""
        taken = heapq.nsmallest(self._entries_left + 1, statuses, key=_rank)
        if len(taken) > self._entries_left:
            node.partial = too_many()
            del taken[self._entries_left // 2 :]
        self._entries_left -= len(taken)
        return taken

    def _child(self, path: str, found: os.stat_result) -> Node | None:
        if problem := extent_problem(path):
            return Node(None, left_out=problem)
        try:
            if not (status := self._layer.status(path)):
                return self._missing(path)
            entry, found = status
            node = self._node(path, entry)
            if entry.kind == FILE and not entry.mode & stat.S_IRUSR:
                with self._layer.file(path):
                    pass
        except Vanished:
            return self._missing(path)
        except Unreadable:
            return Node(None, left_out=UNREADABLE)
        if entry.kind == FILE:
            self._allowance.credit(found)
            self._files.append((path, node, found.st_ino, entry.size > found.st_blocks * 512))
        return node

    def _node(self, path: str, entry: FileState) -> Node:
        if entry.kind != FOLDER:
            return Node(None if entry.kind == SPECIAL else entry, opaque=True)
        marks = self._layer.marks(path)
        return Node(entry, bool(marks & OPAQUE), bool(marks & COPIED_UP))

    def _missing(self, path: str) -> Node | None:
        """The node for an entry that vanished during the survey."""
        return None

    def _fit(self) -> None:
        """Leave out files until the rest are within the allowance."""
        most = self._allowance.most
        if sum(_size(node) for _, node, _, _ in self._files) <= most:
            return
        bytes_left = most
        for what, nodes in self._groups():
            if (cost := sum(map(_size, nodes))) <= bytes_left:
                bytes_left -= cost
                continue
            for node in nodes:
                node.left_out = (
                    f"it is {what} of {format_size(_size(node))}, and at most {format_size(most)} "
                    f"can come out in all ({self._allowance.advice})"
                )

    def _groups(self) -> Iterator[tuple[str, list[Node]]]:
        """Files that are kept or left out together, in order of priority.

        Ordinary files come first, one by one. Then come the further names of each inode, and the
        sparse files of each size. Within both, the smallest is first.
        """
        inodes: set[int] = set()
        groups: dict[tuple[str, int], list[Node]] = {}
        for _, node, inode, has_holes in sorted(self._files, key=lambda f: (_size(f[1]), f[0])):
            if inode in inodes:
                groups.setdefault(("one more hard link to a file", inode), []).append(node)
            elif has_holes and _size(node) > _INLINE:
                groups.setdefault(("a sparse file", _size(node)), []).append(node)
            else:
                yield "a file", [node]
            inodes.add(inode)
        for (what, _), nodes in sorted(groups.items(), key=lambda g: sum(map(_size, g[1]))):
            yield what, nodes


def _size(node: Node) -> int:
    return node.entry.size if node.entry else 0


def _rank(status: Status) -> tuple[bool, str]:
    """Empty files sort last: they take none of `disk`, so a flood is mostly made of them."""
    name, found = status
    return stat.S_ISREG(found.st_mode) and not found.st_size, name


class CopySurvey(LayerSurvey):
    """`top` holds only what differs from the manifest, and the folders above that.

    Only added entries count toward the limit, since the manifest bounds the others.
    """

    def __init__(
        self, copy: WorkspaceTree, manifest: Manifest, allowance: Allowance, baseline: Baseline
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
        """Folders copied from the host are read before those that the sandbox made."""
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

        taken = self._take_within_limit(added(), node)
        node.children.update(self._removed(folder, but=present))
        return copies + taken

    def _concerns_stand_in(self, path: str, found: os.stat_result, parent: Node) -> bool:
        """Whether `path` is a stand-in or has replaced one. A misplaced one is marked left out."""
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


class GitLayer(NamedTuple):
    """The changes to a git `folder` outside the workspace: an upper layer, or a copy's
    `manifest`.

    A linked worktree, a submodule's checkout and a repository's subfolder have such a folder. It
    is attached at `.git` in both trees, so every rule about `.git` holds as in an ordinary
    clone.
    """

    folder: str
    layer: int
    manifest: Manifest | None
    protected: Callable[[str], bool]  # of a path that begins with `.git`


def merged_manifest(manifest: Manifest, git: GitLayer) -> Manifest:
    """One manifest for the copies of a workspace and of its git folder."""
    below = {f"{GIT}/{path}".rstrip("/"): stamps for path, stamps in (git.manifest or {}).items()}
    return {**manifest, "": {**manifest.get("", {}), GIT: (0, 0)}, **below}


def has_own_git_folder(layer: int) -> bool:
    """Whether the workspace's own layer has a `.git` folder, as after `git init` in a subfolder."""
    try:
        return stat.S_ISDIR(os.lstat(GIT, dir_fd=layer).st_mode)
    except OSError:
        return False
