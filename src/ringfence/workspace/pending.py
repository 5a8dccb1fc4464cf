"""One set of pending changes in the state folder: a manifest, and a copy of each new file.

The manifest is also the journal: while a commit is under way, it names the paths to apply. It is
only ever replaced whole, and the copies reach the disk before the manifest that names them.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

from ringfence.errors import SandboxError
from ringfence.git.shown import CONFIG_NAMES
from ringfence.safefs.durable import Batch, sync_folder
from ringfence.safefs.tree import FileState
from ringfence.workspace import gitfiles
from ringfence.workspace.edits import Edit, listed
from ringfence.workspace.tree import Moved, WorkspaceTree, identity

VERSION = 1
MANIFEST = "manifest"  # two lines of JSON: a summary, then the edits
MAX_NAMED = 200  # of the paths that were left out
FULL = (errno.ENOSPC, errno.EDQUOT)
_LEVELS_MADE = 4  # A first set may be in new folders, up to the user's state folder.


class SummaryData(TypedDict):
    """A set as `--json` shows it."""

    id: str
    workspace: str
    created: float
    changes: int
    size: int
    interrupted: bool


@dataclass
class Summary:
    id: str
    workspace: str
    created: float
    changes: int = 0
    size: int = 0
    interrupted: bool = False
    identity: str = ""  # recognises the workspace after a move; see `tree.identity`
    git_identity: str = ""  # likewise, of a git folder outside it

    @classmethod
    def read(cls, folder: str) -> Summary:
        with _manifest(folder) as (summary, _):
            return summary

    def as_data(self) -> SummaryData:
        return {
            "id": self.id,
            "workspace": self.workspace,
            "created": self.created,
            "changes": self.changes,
            "size": self.size,
            "interrupted": self.interrupted,
        }

    def advice(self) -> str:
        """What to do about a workspace that is no longer at its path."""
        follow = "run this in its new place, or " if self.identity else ""
        return (
            f"the workspace {self.workspace} was moved or removed; {follow}put the project back "
            f"at that path, or drop the changes with `ringfence discard {self.id}`"
        )


@dataclass
class PendingSet:
    folder: str
    summary: Summary
    edits: list[Edit]
    protected_folders: list[str]
    journal: list[str] = field(default_factory=list)
    git_folder: str | None = None  # the real place of the paths in `.git`, if not in the workspace
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by path
    # If not, the set is only the journal of a commit straight from a layer.
    has_copies: bool = True
    heads: dict[str, str] | None = None  # from `refs.known_branches`; older sets have none
    unlocked: dict[str, int] = field(default_factory=dict)  # the real modes, during a commit

    @classmethod
    def begin(
        cls,
        sets_folder: str | None,
        root: str,
        protected_folders: list[str],
        git_folder: str | None,
        *,
        has_copies: bool = True,
    ) -> PendingSet:
        """An empty set, which exists only once it is saved. With no `sets_folder`, it can't be."""
        summary = Summary(os.urandom(4).hex(), root, time.time(), identity=identity(root))
        summary.git_identity = identity(git_folder) if git_folder else ""
        if folder := f"{sets_folder}/{summary.id}" if sets_folder else "":
            os.mkdir(folder, 0o700)
        return cls(folder, summary, [], protected_folders, [], git_folder, has_copies=has_copies)

    @classmethod
    def load(cls, folder: str) -> PendingSet:
        with _manifest(folder) as (summary, lines):
            body = json.loads(next(lines, ""))
            edits = [_edit(*row) for row in body["edits"]]
            changes = cls(folder, summary, edits, body["protected_folders"], body["journal"])
            changes.git_folder = body.get("git_folder")
            changes.left_out = dict(body.get("left_out", ()))
            changes.has_copies = body.get("has_copies", True)
            changes.heads, changes.unlocked = body.get("heads"), dict(body.get("unlocked", ()))
            if settings := body.get("settings"):
                for edit in (edit for edit in edits if edit.path in settings):
                    edit.settings = gitfiles.settings_from_row(*settings[edit.path])
                gitfiles.merge_configs_again(edits, summary.workspace, changes.git_folder)
                # The journal doesn't say whether a protected one was named, so it stays pending.
                held = {edit.path for edit in edits if edit.settings and edit.protected}
                changes.journal = [path for path in changes.journal if path not in held]
            return changes

    def open_host(self) -> WorkspaceTree:
        try:
            return WorkspaceTree.of_workspace(self.summary.workspace, self.git_folder)
        except Moved:
            raise SandboxError(self.summary.advice()) from None

    def blob(self, path: str) -> str:
        return f"{self.folder}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"

    def read(self, path: str, size: int) -> bytes:
        if path.endswith(CONFIG_NAMES):
            for edit in (edit for edit in self.edits if edit.path == path and edit.settings):
                return (edit.data or b"")[:size]
        if not self.has_copies:
            raise SandboxError(
                f"the state folder had no room for copies of the files in {self.summary.id}; "
                f"complete their commit with `ringfence commit {self.summary.id}`"
            )
        with open(self.blob(path), "rb") as file:
            return file.read(size)

    def drop_copies(self, edits: list[Edit]) -> None:
        for edit in edits:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.blob(edit.path))

    def save(self) -> None:
        """Replace the manifest, on disk. If that fails, the last one still stands."""
        summary = self.summary
        summary.changes, summary.interrupted = len(listed(self.edits)), bool(self.journal)
        if not self.folder:
            return
        if not summary.changes and not self.journal:
            remove(self.folder)
            return
        body = json.dumps(self._body())
        summary.size = len(body) + self.has_copies * sum(e.new.size for e in self.edits if e.new)
        _write(self.folder, summary, body)

    def finish(self, applied: list[Edit]) -> None:
        """Close the journal, and forget the edits that the host now has."""
        parts = {edit.path: edit for edit in applied if edit.is_part}
        for rest in [edit for edit in self.edits if edit.path in parts and not edit.is_part]:
            rest.settings = parts[rest.path].settings
            applied = [edit for edit in applied if edit.path != rest.path]
        done = {edit.path for edit in applied}
        self.edits, self.journal = [e for e in self.edits if e.path not in done], []
        self.unlocked = {}
        self.left_out = {path: why for path, why in self.left_out.items() if path not in done}
        try:
            self.save()
        except OSError as error:
            if error.errno not in FULL:
                raise
            # The old manifest can do without these, since an edit that the host has is skipped.
            self.drop_copies(applied)
            with contextlib.suppress(OSError):
                self.save()
        if self.folder and self.summary.changes:
            self.drop_copies(applied)

    def _body(self) -> dict[str, object]:
        named = dict(itertools.islice(sorted(self.left_out.items()), MAX_NAMED))
        if more := len(self.left_out) - len(named):
            named["."] = f"{more:,} more paths were left out too"
        return {
            "edits": [
                (e.path, e.old, e.new, e.conflict, e.protected, e.implied) for e in self.edits
            ],
            "protected_folders": self.protected_folders,
            "journal": self.journal,
            "git_folder": self.git_folder,
            "left_out": named if len(self.left_out) > MAX_NAMED + 1 else self.left_out,
            "has_copies": self.has_copies,
            "heads": self.heads,
            "unlocked": self.unlocked,
            "settings": {
                e.path: gitfiles.settings_to_row(e.settings)
                for e in self.edits
                if e.settings and not e.is_part
            },
        }


def retarget(folder: str, root: str, git_folder: str | None) -> None:
    """Make the set in `folder` one for `root`, and for `git_folder` if that is its own, moved."""
    with _manifest(folder) as (summary, lines):
        body = json.loads(next(lines, ""))
    summary.workspace = root
    if git_folder and summary.git_identity and summary.git_identity == identity(git_folder):
        body["git_folder"] = git_folder
    _write(folder, summary, json.dumps(body))


def _write(folder: str, summary: Summary, body: str) -> None:
    draft, manifest = f"{folder}/draft", f"{folder}/{MANIFEST}"
    try:
        with Batch() as batch, open(draft, "w") as file:
            file.write(f"{json.dumps({'version': VERSION, **vars(summary)})}\n{body}\n")
            file.flush()
            batch.add(file.fileno())
            if not os.path.exists(manifest):
                above = folder
                for _ in range(1 + _LEVELS_MADE):
                    batch.add_folder(above)
                    above = os.path.dirname(above)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    os.replace(draft, manifest)
    sync_folder(folder)


def remove(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{folder}/{MANIFEST}")  # First, so that half a set is never taken for one.
        sync_folder(folder)  # Or a power cut could bring back a journal that is done with.
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _manifest(folder: str) -> Iterator[tuple[Summary, Iterator[str]]]:
    with open(f"{folder}/{MANIFEST}") as lines:
        try:
            fields = json.loads(lines.readline())
            if (version := fields.pop("version")) != VERSION:
                raise SandboxError(
                    f"the changes in {folder} have format {version!r}, and this ringfence reads "
                    f"{VERSION}; upgrade it, or remove that folder"
                )
            yield Summary(**fields), lines
        except (ValueError, TypeError, KeyError, AttributeError):
            raise SandboxError(f"the changes in {folder} are damaged; remove that folder") from None


def _edit(path: str, old: list[Any] | None, new: list[Any] | None, *flags: bool) -> Edit:
    if not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError(path)
    conflict, protected, implied = flags
    sides = FileState(*old) if old else None, FileState(*new) if new else None
    return Edit(path, *sides, conflict, protected, implied)
