"""Reads the files in a box's scratch space, some of which may have been moved out of a workspace.

They are hostile: no link is followed, and the work is bounded. Everything here may block.
"""

from __future__ import annotations

import contextlib
import itertools
import stat
from collections.abc import Iterable, Iterator

from ringfence.errors import SandboxError
from ringfence.paths import nearest
from ringfence.safefs.tree import Vanished, join
from ringfence.workspace.dependents import Stray
from ringfence.workspace.tree import Tree

MAX_VISITS = 500_000  # names, in one search
MAX_DEPTH = 128


def search(tops: dict[str, int], starts: Iterable[str]) -> Iterator[Stray]:
    """The regular files at and beneath `starts`, in the scratch folders `tops`, which it closes.

    Raises `SandboxError` if other files may have been missed.
    """
    with contextlib.ExitStack() as stack:
        trees = {top: stack.enter_context(Tree(fd, unlocks=True)) for top, fd in tops.items()}
        visits = itertools.count()
        for start in starts:
            if top := nearest(start, tops):
                yield from _beneath(trees[top], top, start[len(top) + 1 :], visits)


def _beneath(tree: Tree, top: str, start: str, visits: Iterator[int]) -> Iterator[Stray]:
    first = tree.status(start or ".")
    pending = [(start, first[1])] if first else []
    while pending:
        path, found = pending.pop()
        if stat.S_ISREG(found.st_mode):
            yield Stray(f"{top}/{path}", found, tree, path)
        if not stat.S_ISDIR(found.st_mode):
            continue
        with contextlib.suppress(Vanished):
            for name, status in tree.statuses(path):
                if next(visits) >= MAX_VISITS or path.count("/") >= MAX_DEPTH:
                    raise SandboxError("there are too many files in scratch space")
                pending.append((join(path, name), status))
