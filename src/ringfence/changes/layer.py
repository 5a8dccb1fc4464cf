"""Takes stock of an overlay's upper layer, within limits, before any file of it is read."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field

from ringfence.changes.deputy import COPIED_UP, OPAQUE
from ringfence.changes.edits import FILE, FOLDER, SPECIAL, Entry, join
from ringfence.changes.tree import Tree, Vanished
from ringfence.errors import SandboxError
from ringfence.policy.units import format_size

MAX_DEPTH = 128
MAX_PATH = 4095  # bytes
MAX_ENTRIES = 500_000
_SLACK = 16 << 20
_UNLIMITED_SLACK = 1 << 30


@dataclass(slots=True)
class Node:
    entry: Entry | None  # None: deleted, or something that never comes out, such as a FIFO
    opaque: bool = False  # It hides all that the host has beneath its path.
    copied_up: bool = False  # It began as something of the host's, perhaps under another name.
    children: dict[str, Node] = field(default_factory=dict)


class Allowance:
    """Bounds the bytes that come out. Holes and hard links cost the sandbox nothing."""

    def __init__(self, limit: int | None, *, of_copy: bool = False) -> None:
        self._limit = limit
        self._credits = limit is None or of_copy
        self.most = _UNLIMITED_SLACK if limit is None else 2 * limit + _SLACK
        self._spent = 0
        self._largest = (0, "")
        self._linked: set[int] = set()

    def credit(self, found: os.stat_result) -> None:
        """What a file really occupies is allowed on top, unless `disk` has counted it.

        In a copy it may not have: a file that is only moved takes no new space.
        """
        if self._credits and found.st_ino not in self._linked:
            self.most += found.st_blocks * 512
            if found.st_nlink > 1:
                self._linked.add(found.st_ino)

    def spend(self, path: str, size: int) -> None:
        self._spent += size
        self._largest = max(self._largest, (size, path))
        if self._spent > self.most:
            size, path = self._largest
            fix = "set disk to their full size" if self._limit is None else "raise disk"
            raise SandboxError(
                f"disk: sparse or hard-linked files make the changes too large to bring out (over "
                f"{format_size(self.most)}; {path!r} is {format_size(size)}); remove them in the "
                f"sandbox, or {fix}"
            )

    def renew(self) -> None:
        self._spent = 0


def check_extent(path: str, count: int) -> None:
    if count > MAX_ENTRIES:
        raise SandboxError(f"the changes have more than {MAX_ENTRIES:,} files; remove some")
    if path.count("/") >= MAX_DEPTH or len(os.fsencode(path)) > MAX_PATH:
        raise SandboxError(
            f"{path[:60]!r}… is more than {MAX_DEPTH} folders deep or {MAX_PATH} bytes long; "
            "remove it in the sandbox"
        )


def survey(layer: Tree, allowance: Allowance) -> Node:
    top, count = Node(Entry(FOLDER)), 0
    folders = [("", top)]
    while folders:
        folder, parent = folders.pop()
        with contextlib.suppress(Vanished):
            for name in layer.names(folder):
                path, count = join(folder, name), count + 1
                check_extent(path, count)
                if node := _node(layer, path, allowance):
                    parent.children[name] = node
                    if node.entry and node.entry.kind == FOLDER:
                        folders.append((path, node))
    return top


def _node(layer: Tree, path: str, allowance: Allowance) -> Node | None:
    if not (status := layer.status(path)):
        return None
    entry, found = status
    if entry.kind == SPECIAL:
        return Node(None, opaque=True)
    if entry.kind == FILE:
        allowance.credit(found)
        allowance.spend(path, entry.size)
    try:
        marks = layer.marks(path) if entry.kind in (FILE, FOLDER) else 0
    except Vanished:
        return None
    if entry.kind == FOLDER:
        return Node(entry, bool(marks & OPAQUE), bool(marks & COPIED_UP))
    return Node(entry, opaque=True, copied_up=bool(marks & COPIED_UP) and found.st_nlink == 1)
