"""Keeps a sandbox's git commits applicable after the host's `git gc`, which git also runs unasked.

That packs objects and refs, removes their emptied folders and rewrites the reflogs. Each looks like
an edit of the user's, though the repository says what it said before.
"""

from __future__ import annotations

import contextlib
import hashlib
import re

from ringfence.safefs.tree import FILE, FOLDER, FileState, Unreadable, join
from ringfence.workspace import refs
from ringfence.workspace.edits import Edit, parents
from ringfence.workspace.repositories import Read, Repositories, contents
from ringfence.workspace.tree import Tree

_MAX_LOG = 64 << 20
_OBJECT = re.compile(r"objects/(?:[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.\w+)")
_LOG = re.compile(r"(?:worktrees/[^/]+/)?logs/HEAD|logs/refs/(?:heads|remotes)/.+")
_PRUNED = ("objects/", "refs/", "logs/refs/")


def reconcile(edits: list[Edit], host: Tree, read_new: Read) -> list[Edit]:
    """`edits` as changes to the host's repositories as these are now, where nothing is lost."""
    paths, remade = {edit.path for edit in edits}, {}
    for folder, found in Repositories(host).group(edits).items():
        repository = _Repository(folder, found, host, read_new)
        for name, edit in found.items():
            with contextlib.suppress(Unreadable):
                if edit.new and edit.new.kind == FILE:
                    repository.update(name, edit)
                if edit.new and not edit.conflict and not edit.protected:
                    for path in repository.pruned_above(name, paths):
                        remade[path] = Edit(path, None, FileState(FOLDER, 0o755), implied=True)
    # A folder comes before what is in it.
    return sorted([*edits, *remade.values()], key=lambda e: e.path.split("/")) if remade else edits


class _Repository:
    def __init__(self, folder: str, found: dict[str, Edit], host: Tree, read_new: Read) -> None:
        self._folder, self._found = folder, found
        self._host, self._read_new = host, read_new
        self._refs = refs.Side(folder, host)

    def update(self, name: str, edit: Edit) -> None:
        """Make `edit` start from what the host has now, if only packing has changed that."""
        now = self._host.look(edit.path)
        if not edit.conflict and (now and now.stamp) == (edit.old and edit.old.stamp):
            return
        if _LOG.fullmatch(name):
            is_safe = self._continued_log(name) is not None
        elif now is None and name.startswith("refs/"):
            is_safe = self._was_packed(name, edit)
        else:
            is_safe = now is None and bool(_OBJECT.fullmatch(name))
        if is_safe:
            edit.old, edit.conflict = now and self._host.identify(edit.path, now), False

    def pruned_above(self, name: str, edited: set[str]) -> list[str]:
        above = (join(self._folder, each) for each in parents(name) if each.startswith(_PRUNED))
        return [path for path in above if path not in edited and not self._host.look(path)]

    def _was_packed(self, name: str, edit: Edit) -> bool:
        """Whether the host's packed ref has a value that the sandbox started from."""
        if not (value := self._refs.packed().get(name)):
            return False
        if edit.old and edit.old.content and not edit.conflict:
            return edit.old.content == hashlib.sha256(f"{value}\n".encode()).hexdigest()
        log = _LOG.fullmatch(f"logs/{name}") and self._continued_log(f"logs/{name}")
        return log[-1].split(b" ")[1:2] == [value.encode()] if log else False

    def _continued_log(self, name: str) -> list[bytes] | None:
        """The lines of the host's reflog, if the sandbox's has them all."""
        edit = self._found.get(name)
        if not edit or not (now := self._host.look(edit.path)) or now.kind != FILE:
            return None
        ours = contents(edit.path, now, self._host.read, _MAX_LOG)
        theirs = edit.data or contents(edit.path, edit.new, self._read_new, _MAX_LOG)
        if ours is None or theirs is None:
            return None
        lines = ours.splitlines()
        return lines if set(lines) <= set(theirs.splitlines()) else None
