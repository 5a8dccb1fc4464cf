"""Hands the changes that write-mode sandboxes left held back to the next one in the same folders.

Git's index on the host already describes the held versions, so a sandbox that saw the host's files
would take them for edits. An earlier set gives up a folder's changes only once the new sandbox has
made further ones, and has saved a set of its own that takes them in.
"""

from __future__ import annotations

import contextlib
import marshal
import os
from collections.abc import Collection, Iterable, Iterator

from ringfence import safefs
from ringfence.errors import SandboxError
from ringfence.paths import nearest
from ringfence.safefs.tree import FILE, FOLDER, FileState, Vanished
from ringfence.workspace import staged, store
from ringfence.workspace.edits import Edit, is_folder, parents
from ringfence.workspace.pending import PendingSet, Summary
from ringfence.workspace.tree import Tree

MAX_FILE = 64 << 20  # as the private layer copies up
_MOST_LISTED = 64 << 20  # bytes of `adopted`

_Stamp = tuple[int, int] | str | None
# The path, the stamp of what the host has there, and the new kind ("" for none), mode, contents and
# time. `guest/supervisor/inherited.py` reads these.
_Row = tuple[bytes, _Stamp, str, int, bytes, int]


class Inheritance:
    """For one thread at a time. Each call that takes a descriptor of the layer closes it."""

    def __init__(self, workspace: str, folders: Collection[str], ids: Collection[str]) -> None:
        """`folders` are those that the layer serves, and `ids` the sets that were held back."""
        self._workspace, self._folders = workspace, folders
        store.follow(folders)
        self._sets = [s for s in store.summaries(strict=False) if s.id in ids and not s.interrupted]
        self._edits: dict[str, Edit] = {}  # by absolute path
        self._offered: list[tuple[str, str, list[str]]] = []  # a set's folder, root and files
        self._is_confirmed = False

    def offer(self, fd: int) -> None:
        with Tree(fd) as layer:
            offered = safefs.open_file("offered", layer.top, os.O_WRONLY)
            with open(offered, "wb") as file:
                for summary in self._sets:
                    for row in self._rows(summary):
                        marshal.dump(row, file, 2)

    def confirm(self, fd: int) -> None:
        """Forget what the supervisor did not take."""
        with Tree(fd, unlocks=True) as layer:
            if self._is_confirmed:
                return
            adopted = set[str]()
            with contextlib.suppress(Vanished):
                adopted.update(os.fsdecode(layer.read("adopted", _MOST_LISTED)).split("\0"))
        self._edits = {path: edit for path, edit in self._edits.items() if path in adopted}
        self._is_confirmed = True

    def folders(self) -> set[str]:
        """Those whose changes an earlier set still stands for."""
        return {nearest(path, self._folders) for path in self._edits}

    def note_staged(self) -> None:
        """This sandbox sees the held versions, so what its git staged goes with them."""
        for folder, root, paths in self._offered:
            if seen := [path for path in paths if f"{root}/{path}" in self._edits]:
                with contextlib.suppress(OSError), store.locked(root):
                    staged.note(folder, root, seen)

    def is_untouched(self, folder: str, edit: Edit) -> bool:
        """Whether no program of this sandbox has even written the same again."""
        given = self._edits.get(f"{folder}/{edit.path}")
        return given is not None and _as_written(given.new) == _as_written(edit.new)

    def covers(self, kept: PendingSet) -> bool:
        """Whether `kept` has just the changes that the earlier sets have for its folder."""
        folder = kept.summary.workspace
        theirs = {path: _outcome(e.new) for path, e in self._within(folder).items() if e.kind}
        return theirs == {f"{folder}/{e.path}": _outcome(e.new) for e in kept.edits if e.kind}

    def take_over(self, folder: str, *, is_whole: bool) -> None:
        """The sandbox's own set has been saved. If it `is_whole`, it replaces the earlier ones."""
        given = self._within(folder)
        self._edits = {path: edit for path, edit in self._edits.items() if path not in given}
        taken = {(path, _outcome(edit.new)) for path, edit in given.items()}
        for summary in self._sets if taken and is_whole else ():
            with contextlib.suppress(OSError, SandboxError), store.locked(summary.workspace):
                _drop(store.load(summary), taken)

    def _within(self, folder: str) -> dict[str, Edit]:
        return {p: edit for p, edit in self._edits.items() if nearest(p, self._folders) == folder}

    def _rows(self, summary: Summary) -> Iterator[_Row]:
        """Deletions from the inside out, and then what is new from the outside in."""
        root = summary.workspace
        with contextlib.suppress(OSError, SandboxError), store.locked(root):
            kept = store.load(summary)
            with kept.open_host() as host:
                wanted = [e for e in kept.edits if self._is_wanted(root, e)]
                stale = staged.moved_on(kept.folder, root, files_of(wanted))
                stale.update(above for path in list(stale) for above in parents(path))
                wanted = [edit for edit in wanted if edit.path not in stale]
                found = ((edit, host.look(edit.path)) for edit in wanted)
                due = [(edit, old) for edit, old in found if _is_based_on(host, edit, old)]
            self._edits |= {f"{root}/{edit.path}": edit for edit, _ in due}
            self._offered.append((kept.folder, root, files_of(edit for edit, _ in due)))
            for edit, old in reversed(due):
                if old and (not edit.new or is_folder(old) != is_folder(edit.new)):
                    yield os.fsencode(f"{root}/{edit.path}"), _stamp(old), "", 0, b"", 0
            for edit, old in due:
                if new := edit.new:
                    is_file = new.kind == FILE
                    data = kept.read(edit.path, new.size) if is_file else os.fsencode(new.content)
                    path = os.fsencode(f"{root}/{edit.path}")
                    yield path, _stamp(old), new.kind, new.mode, data, new.mtime_ns

    def _is_wanted(self, root: str, edit: Edit) -> bool:
        """Only the working tree is handed on: git's own settings and hooks wait for the user."""
        path = f"{root}/{edit.path}"
        if not (folder := nearest(path, self._folders)) or path in self._edits:
            return False
        if len(folder) > len(root) and folder != self._workspace:
            return False  # The policy now names that folder, so that writes reach the host.
        names = path[len(os.path.dirname(root)) :].lower().split("/")
        if edit.settings or any(name.endswith(".git") for name in names):
            return False
        is_git_folder = all(os.path.lexists(f"{root}/{name}") for name in ("HEAD", "objects"))
        is_git_folder = is_git_folder and not os.path.lexists(f"{root}/.git")
        return not (is_git_folder or edit.conflict or (edit.new and edit.new.size > MAX_FILE))


def files_of(edits: Iterable[Edit]) -> list[str]:
    return [e.path for e in edits if any(side and side.kind != FOLDER for side in (e.old, e.new))]


def _drop(kept: PendingSet, taken: Collection[tuple[str, object]]) -> None:
    """The caller holds the lock."""
    root = kept.summary.workspace
    gone = {e.path for e in kept.edits if (f"{root}/{e.path}", _outcome(e.new)) in taken}
    gone -= {above for e in kept.edits if e.path not in gone for above in parents(e.path)}
    if gone and not kept.journal:
        kept.finish([edit for edit in kept.edits if edit.path in gone])
        if kept.summary.changes:
            store.drop_repeats(kept)


def _is_based_on(host: Tree, edit: Edit, found: FileState | None) -> bool:
    old, new = edit.old, edit.new
    # Where only the mode differs, the index can't tell that git has put the old one back.
    if found and old and old.kind == FILE and old.content in ("", new and new.content):
        return found.stamp == old.stamp
    return host.holds(edit.path, found, old)


def _stamp(entry: FileState | None) -> _Stamp:
    return entry and (FOLDER if is_folder(entry) else (entry.inode, entry.ctime_ns))


def _outcome(entry: FileState | None) -> object:
    return entry and (FOLDER if is_folder(entry) else entry[:4])


def _as_written(entry: FileState | None) -> object:
    return _outcome(entry), entry and entry.kind == FILE and entry.mtime_ns
