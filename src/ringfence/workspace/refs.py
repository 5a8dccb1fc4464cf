"""Says which branches, tags and stashes a set of edits moves, from git's files on both sides.

The sandbox's files are only parsed. What git would refuse or misread counts as lost.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from ringfence.errors import printable
from ringfence.safefs.tree import join
from ringfence.workspace.edits import Edit
from ringfence.workspace.repositories import Read, Repositories, contents
from ringfence.workspace.tree import Tree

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


def changed(edits: list[Edit], host: Tree | None, read_new: Read) -> list[RefChange]:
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
        host: Tree,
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
        """Newest first. Those below the top one are in its reflog only."""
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
    """Nothing if a line is bad or a name repeats, or if the order isn't what the header claims."""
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
