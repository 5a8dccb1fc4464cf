"""Refuses to move or delete a branch under a worktree that the sandbox didn't know to be on it.

That worktree's index and files would then belong to no commit. No file shows such a conflict, since
the user wrote `HEAD` and the sandbox wrote the ref.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ringfence.errors import Conflict
from ringfence.safefs.tree import FileState, Unreadable, join
from ringfence.workspace import refs
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.edits import Edit, is_folder, naming, parents
from ringfence.workspace.repositories import Read, Repositories, contents
from ringfence.workspace.tree import Tree

_BRANCHES = "refs/heads/"
# The files that name a worktree's branch. During a rebase or a bisect, `HEAD` is detached.
_HEADS = ("HEAD", "rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
_MAX_HEAD = 8192
_MAX_SYMBOLIC = 5  # refs in a chain, as for git


def known(edits: list[Edit], host: Tree, read_new: Read, baseline: Baseline) -> dict[str, str]:
    """By the path of its `HEAD`, each worktree's branch in the sandbox, where that is certain."""
    found: dict[str, str] = {}
    if not (folders := _with_branch_edits(edits, host)):
        return found
    by_path, agreed = {edit.path: edit for edit in edits}, baseline.agreements()

    def is_unchanged(path: str, now: FileState) -> bool:
        if path in agreed:
            return host.holds(path, now, FileState(*row) if (row := agreed[path]) else None)
        # A folder that is written directly has no starting time: both sides share its `HEAD`.
        return not baseline.since_ns or now.ctime_ns <= baseline.since_ns

    for path in (path for folder in folders for path in _heads(folder, host)):
        with contextlib.suppress(Unreadable):
            edit, now = by_path.get(path), host.look(path)
            if edit and (edit.new or not _is_removed(next(parents(path)), host, by_path)):
                found[path] = _branch(path, edit.new, read_new)
            elif now and (edit or is_unchanged(path, now)):
                found[path] = _branch(path, now, host.read)
    return {path: branch for path, branch in found.items() if branch}


def require_known(edits: list[Edit], host: Tree, read_new: Read, heads: dict[str, str]) -> None:
    """Refuse `edits` that change the branch of a worktree, unless `heads` has it on that branch."""
    edited = {edit.path for edit in edits}
    for folder, found in _with_branch_edits(edits, host).items():
        before, after = refs.Side(folder, host), refs.Side(folder, host, found, read_new)
        for path in (path for path in _heads(folder, host) if path not in edited):
            branch = _branch(path, host.look(path), host.read)
            if branch not in ("", heads.get(path)) and _tip(before, branch) != _tip(after, branch):
                raise Conflict(
                    f"the changes move or delete the branch {naming([branch[len(_BRANCHES) :]])}, "
                    f"which is now checked out on the host (see {host.real(path)!r}), so nothing "
                    "was applied; switch to another branch there, or commit other paths by name"
                )


def _with_branch_edits(edits: list[Edit], host: Tree) -> dict[str, dict[str, Edit]]:
    return {
        folder: found
        for folder, found in Repositories(host).group(edits).items()
        if any(name == "packed-refs" or name.startswith(_BRANCHES) for name in found)
    }


def _heads(folder: str, host: Tree) -> Iterator[str]:
    linked, names = join(folder, "worktrees"), []
    with contextlib.suppress(Unreadable):
        names = sorted(host.names(linked)) if is_folder(host.look(linked)) else []
    for own in (folder, *(join(linked, name) for name in names)):
        yield from (join(own, name) for name in _HEADS)


def _branch(path: str, entry: FileState | None, read: Read) -> str:
    """The ref that one of `_HEADS` names, or "" for none."""
    text = os.fsdecode(contents(path, entry, read, _MAX_HEAD) or b"").removeprefix("ref:").strip()
    name = _BRANCHES + text if path.endswith("BISECT_START") else text
    return name if _is_branch(name) else ""


def _is_branch(name: str) -> bool:
    """An earlier sandbox may have written the name, and it is about to be used as a path."""
    steps = name.split("/")
    is_plain = "\0" not in name and all(0 < len(os.fsencode(step)) < 256 for step in steps)
    return name.startswith(_BRANCHES) and is_plain and ".." not in name


def _tip(side: refs.Side, branch: str) -> str | None:
    value = side.value(branch)
    for _ in range(_MAX_SYMBOLIC):
        value = side.value(value) if value and _is_branch(value) else value
    return value


def _is_removed(own: str, host: Tree, edits: dict[str, Edit]) -> bool:
    """Whether the linked worktree with the git folder `own` is gone, or goes with `edits`."""
    path = join(own, "gitdir")
    named = contents(path, host.look(path), host.read, _MAX_HEAD) or b""
    if not named or b"\0" in named:
        return False
    pointer = os.path.normpath(os.path.join(host.real(own), os.fsdecode(named).strip()))
    edit = edits.get(pointer.removeprefix(f"{host.root}/"))
    return edit.new is None if edit else not os.path.lexists(pointer)
