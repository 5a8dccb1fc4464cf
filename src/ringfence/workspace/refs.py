"""Finds the branches, tags and stashes that a set of edits moves, and refuses unsafe moves.

Git's files are only parsed, on both sides. A ref that git would refuse or misread counts as
lost.

A branch must not move under a worktree that the user switched to it after the sandbox started:
that worktree's index and files would belong to no commit. No single file shows this conflict,
since the user wrote `HEAD` and the sandbox wrote the ref.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ringfence.errors import Conflict, printable
from ringfence.safefs.tree import FileState, Unreadable, join
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.edits import Edit, is_folder, naming, parents
from ringfence.workspace.repositories import Read, Repositories, contents
from ringfence.workspace.tree import WorkspaceTree

_MAX_REF = 4096
_MAX_LIST = 64 << 20  # `packed-refs`, or the stash's reflog
_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_LOOSE = re.compile(rb"(%s)\s*|(ref:)\s*(refs/[^\0-\x20]+)\s*" % _ID)
_PACKED = re.compile(rb"(%s) ([^\0-\x20]+)\n(?:\^%s\n)?" % (_ID, _ID))
_LOGGED = re.compile(rb"^%s (%s) [^\n]*> \d+ [-+]\d{4}[\t\n]" % (_ID, _ID), re.MULTILINE)
_HEAD = re.compile(r"(?:worktrees/[^/]+/)?HEAD")
_STASH = "refs/stash"
_DAMAGED = "?"
# In the order that a review lists them.
_NOUNS = {
    "refs/heads/": "branch ",
    _STASH: "stash",
    "refs/tags/": "tag ",
    "refs/remotes/": "remote-tracking branch ",
}
_BRANCHES = "refs/heads/"
# The files that name a worktree's branch. During a rebase or a bisect, `HEAD` is detached.
_HEADS = ("HEAD", "rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
_MAX_HEAD = 8192
_MAX_SYMBOLIC = 5  # refs in a chain, as for git


@dataclass(frozen=True)
class RefChange:
    """A git ref that was `added`, `moved`, `deleted` or `damaged`, in the git folder `repository`.

    `old` and `new` are object ids, or the names of refs where it is symbolic. Each stash has a
    change of its own. Refs in the reftable format aren't read: one change is then `unknown`.
    """

    repository: str
    name: str
    kind: str
    old: str | None = None
    new: str | None = None

    def __str__(self) -> str:
        prefix = next((each for each in _NOUNS if self.name.startswith(each)), "")
        subject = _NOUNS.get(prefix, "") + self.name.removeprefix(prefix)
        if self.kind == "unknown":
            subject = "branches may have moved or gone: the reftable format isn't read"
        told = {
            "added": f" was added, at {self.new}",
            "moved": f" moved from {self.old} to {self.new}",
            "deleted": f" was deleted; it was at {self.old}",
            "damaged": " was damaged" + f"; it was at {self.old}" * bool(self.old),
        }
        where = "" if self.repository in ("", ".git") else f"in {self.repository}: "
        return printable(f"{where}{subject}{told.get(self.kind, '')}")


def changed(edits: list[Edit], host: WorkspaceTree | None, read_new: Read) -> list[RefChange]:
    """What applying `edits` does to the refs that the host has now; losses first."""
    if host is None:
        return []
    found: list[RefChange] = []
    for folder, edited in Repositories(host).group(edits).items():
        found += _compare(folder, Side(folder, host), Side(folder, host, edited, read_new))
    order = (*_NOUNS, "")

    def rank(ref: RefChange) -> tuple[bool, int, str, str]:
        noun = next(at for at, prefix in enumerate(order) if ref.name.startswith(prefix))
        return ref.kind == "added", noun, ref.repository, ref.name

    return sorted(found, key=rank)


class Side:
    """The refs in one of the host's git folders, as they are or once `edited` is applied."""

    def __init__(
        self,
        folder: str,
        host: WorkspaceTree,
        edited: dict[str, Edit] | None = None,
        read_new: Read | None = None,
    ) -> None:
        self._folder, self._host = folder, host
        self.edited, self._read_new = edited or {}, read_new or host.read
        self._packed: dict[str, str] | None = None

    def value(self, name: str) -> str | None:
        if (data := self._read(name, _MAX_REF)) is None:
            return _DAMAGED
        if found := _LOOSE.fullmatch(data):
            return os.fsdecode(found[1] or found[3])
        edit = self.edited.get(name)
        is_empty_file = edit and edit.new and edit.new.kind == "file"
        return _DAMAGED if data or is_empty_file else self.packed().get(name)

    def packed(self) -> dict[str, str]:
        if self._packed is None:
            self._packed = _parse_packed(self._read("packed-refs", _MAX_LIST) or b"")
        return self._packed

    def stashes(self) -> list[str]:
        """The stashes' ids, newest first. All but the newest are recorded only in the reflog."""
        if (top := self.value(_STASH)) in (None, _DAMAGED):
            return []
        logged = _LOGGED.findall(self._read(f"logs/{_STASH}", _MAX_LIST) or b"")
        return list(dict.fromkeys([top, *(each.decode() for each in reversed(logged))]))

    def _read(self, name: str, most: int) -> bytes | None:
        if edit := self.edited.get(name):
            return contents(edit.path, edit.new, self._read_new, most)
        path = join(self._folder, name)
        return contents(path, self._host.look(path), self._host.read, most)


def _compare(folder: str, before: Side, after: Side) -> list[RefChange]:
    names = {
        name
        for name in after.edited
        if _HEAD.fullmatch(name) or (name.startswith("refs/") and not name.endswith(".lock"))
    }
    if "packed-refs" in after.edited:
        names.update(name for name, _ in before.packed().items() ^ after.packed().items())
    found = []
    for name in names - {_STASH}:
        old, new = before.value(name), after.value(name)
        if old != new:
            kind = "moved" if old and new else "deleted" if old else "added"
            kind = "damaged" if new == _DAMAGED else kind
            old, new = (None if side == _DAMAGED else side for side in (old, new))
            found.append(RefChange(folder, name, kind, old, new))
    if _STASH in names or f"logs/{_STASH}" in after.edited:
        had, has = before.stashes(), after.stashes()
        both = set(had).intersection(has)
        found += (RefChange(folder, _STASH, "deleted", each) for each in had if each not in both)
        found += (RefChange(folder, _STASH, "added", None, e) for e in has if e not in both)
    if any(name.startswith("reftable/") for name in after.edited):
        found.append(RefChange(folder, "reftable", "unknown"))
    return found


def _parse_packed(data: bytes) -> dict[str, str]:
    """Parse `packed-refs`. Empty if a line is bad, a name repeats, or the claimed order is
    false.
    """
    header = data[: data.find(b"\n") + 1] if data.startswith(b"# pack-refs with:") else b""
    refs: dict[bytes, bytes] = {}
    at = len(header)
    while at < len(data):
        if not (line := _PACKED.match(data, at)) or line[2] in refs:
            return {}
        refs[line[2]], at = line[1], line.end()
    if b"sorted" in header and list(refs) != sorted(refs):
        return {}
    return {os.fsdecode(name): value.decode() for name, value in refs.items()}


def known_branches(
    edits: list[Edit], host: WorkspaceTree, read_new: Read, baseline: Baseline
) -> dict[str, str]:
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


def require_known_branches(
    edits: list[Edit], host: WorkspaceTree, read_new: Read, heads: dict[str, str]
) -> None:
    """Refuse `edits` that change the branch of a worktree, unless `heads` has it on that branch."""
    edited = {edit.path for edit in edits}
    for folder, found in _with_branch_edits(edits, host).items():
        before, after = Side(folder, host), Side(folder, host, found, read_new)
        for path in (path for path in _heads(folder, host) if path not in edited):
            branch = _branch(path, host.look(path), host.read)
            if branch not in ("", heads.get(path)) and _tip(before, branch) != _tip(after, branch):
                raise Conflict(
                    f"the changes move or delete the branch {naming([branch[len(_BRANCHES) :]])}, "
                    f"which is now checked out on the host (see {host.real(path)!r}), so nothing "
                    "was applied; switch to another branch there, or commit other paths by name"
                )


def _with_branch_edits(edits: list[Edit], host: WorkspaceTree) -> dict[str, dict[str, Edit]]:
    return {
        folder: found
        for folder, found in Repositories(host).group(edits).items()
        if any(name == "packed-refs" or name.startswith(_BRANCHES) for name in found)
    }


def _heads(folder: str, host: WorkspaceTree) -> Iterator[str]:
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


def _tip(side: Side, branch: str) -> str | None:
    value = side.value(branch)
    for _ in range(_MAX_SYMBOLIC):
        value = side.value(value) if value and _is_branch(value) else value
    return value


def _is_removed(own: str, host: WorkspaceTree, edits: dict[str, Edit]) -> bool:
    """Whether the linked worktree with the git folder `own` is gone, or goes with `edits`."""
    path = join(own, "gitdir")
    named = contents(path, host.look(path), host.read, _MAX_HEAD) or b""
    if not named or b"\0" in named:
        return False
    pointer = os.path.normpath(os.path.join(host.real(own), os.fsdecode(named).strip()))
    edit = edits.get(pointer.removeprefix(f"{host.root}/"))
    return edit.new is None if edit else not os.path.lexists(pointer)
