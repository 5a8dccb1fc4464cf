"""Takes stock of an overlay's upper layer, within limits, before any file of it is read.

What passes a limit is marked as left out, with the reason, and costs no other file its place.
"""

from __future__ import annotations

import heapq
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ringfence.errors import SandboxError
from ringfence.policy.values import format_size
from ringfence.safefs.opener import COPIED_UP, OPAQUE
from ringfence.safefs.tree import FILE, FOLDER, SPECIAL, FileState, Unreadable, Vanished, join
from ringfence.workspace.tree import Tree

MAX_DEPTH = 128
MAX_PATH = 4095  # bytes
MAX_ENTRIES = 500_000
UNREADABLE = "it can't be read"
_INLINE = 4096  # A file this small may be kept in its inode, and so have no blocks.
_SLACK = 16 << 20
_UNLIMITED_SLACK = 1 << 30

Status = tuple[str, os.stat_result]  # a name in a folder, and its `lstat`


@dataclass(slots=True)
class Node:
    entry: FileState | None  # None: deleted, or something that never comes out, such as a FIFO
    opaque: bool = False  # It hides all that the host has beneath its path.
    copied_up: bool = False  # It began as a folder of the host's.
    children: dict[str, Node] = field(default_factory=dict)
    left_out: str = ""  # why nothing at or beneath its path comes out
    partial: str = ""  # why `children` lacks some of what is in the folder


class Allowance:
    """Bounds the bytes that come out. Holes and hard links cost the sandbox nothing."""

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
        """What a file really occupies is allowed on top, unless `disk` has counted it.

        In a copy it may not have: a file that is only moved takes no new space.
        """
        if self._credits and found.st_ino not in self._linked:
            self.most += found.st_blocks * 512
            if found.st_nlink > 1:
                self._linked.add(found.st_ino)

    def spend(self, path: str, size: int) -> None:
        """Raises for a file that doesn't fit, which then takes nothing from the others."""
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


def survey(layer: Tree, allowance: Allowance) -> Node:
    return LayerSurvey(layer, allowance).top


class LayerSurvey:
    """Builds `top`, a node for each entry. A subclass reads another kind of layer.

    Folders with few names in and above them are read first, so that a flood of files in one place
    is what reaches `MAX_ENTRIES`.
    """

    def __init__(self, layer: Tree, allowance: Allowance) -> None:
        self.top = Node(FileState(FOLDER))
        self._layer, self._allowance = layer, allowance
        self._room = MAX_ENTRIES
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
        return self._ration(self._layer.statuses(folder), node)

    def _ration(self, statuses: Iterable[Status], node: Node) -> list[Status]:
        """All of `statuses` if they fit. If not, half of the room stays for other folders."""
        taken = heapq.nsmallest(self._room + 1, statuses, key=_rank)
        if len(taken) > self._room:
            node.partial = too_many()
            del taken[self._room // 2 :]
        self._room -= len(taken)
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
        """The node of an entry that went while the survey ran."""
        return None

    def _fit(self) -> None:
        """Leave out files until the rest are within the allowance."""
        most = self._allowance.most
        if sum(_size(node) for _, node, _, _ in self._files) <= most:
            return
        room = most
        for what, nodes in self._groups():
            if (cost := sum(map(_size, nodes))) <= room:
                room -= cost
                continue
            for node in nodes:
                node.left_out = (
                    f"it is {what} of {format_size(_size(node))}, and at most {format_size(most)} "
                    f"can come out in all ({self._allowance.advice})"
                )

    def _groups(self) -> Iterator[tuple[str, list[Node]]]:
        """Files that stay or go together, in the order in which they get room.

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
    """A flood is mostly of empty files, which take none of `disk`."""
    name, found = status
    return stat.S_ISREG(found.st_mode) and not found.st_size, name
