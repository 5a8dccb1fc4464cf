"""One set of changes in the state folder: a manifest, and a copy of each new file.

The manifest is also the journal. While a commit is under way it names the paths to apply, and it
is only ever replaced whole.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ringfence.changes.edits import FILE, Edit, Entry, listed
from ringfence.changes.layer import Allowance
from ringfence.changes.tree import Tree, Vanished, copy, digest
from ringfence.errors import SandboxError

VERSION = 1
MANIFEST = "manifest"  # two lines of JSON: a summary, then the edits
_WORTH_A_DIGEST = 4 << 20  # For larger files of the host's, times alone tell of an edit.


@dataclass
class Summary:
    id: str
    workspace: str
    created: float
    changes: int = 0
    size: int = 0
    interrupted: bool = False

    @classmethod
    def read(cls, folder: str) -> Summary:
        with _manifest(folder) as (summary, _):
            return summary


@dataclass
class PendingSet:
    folder: str
    summary: Summary
    edits: list[Edit]
    protected_folders: list[str]
    journal: list[str] = field(default_factory=list)

    @classmethod
    def begin(cls, shelf: str, root: str, protected_folders: list[str]) -> PendingSet:
        """An empty set, which counts only once it is saved."""
        summary = Summary(os.urandom(4).hex(), root, time.time())
        os.mkdir(folder := f"{shelf}/{summary.id}", 0o700)
        return cls(folder, summary, [], protected_folders)

    @classmethod
    def load(cls, folder: str) -> PendingSet:
        with _manifest(folder) as (summary, lines):
            body = json.loads(next(lines, ""))
            edits = [_edit(*row) for row in body["edits"]]
            return cls(folder, summary, edits, body["protected_folders"], body["journal"])

    def stage(self, edit: Edit, layer: Tree, host: Tree, allowance: Allowance) -> None:
        """Take a copy that the sandbox can't change, and note what it is to replace."""
        if edit.new and edit.new.kind == FILE:
            with layer.file(edit.path) as (source, now), open(self.blob(edit.path), "xb+") as file:
                allowance.spend(edit.path, now.size)
                size = copy(source, file.fileno(), now.size)
                edit.new = now._replace(size=size, content=digest(file.fileno(), size, edit.path))
        if edit.old and not edit.conflict and edit.old.size <= _WORTH_A_DIGEST:
            edit.old = host.identify(edit.path, edit.old)
            if edit.old.kind == FILE and (host.look(edit.path) or _NOTHING).stamp != edit.old.stamp:
                raise Vanished(edit.path)
        self.edits.append(edit)

    def blob(self, path: str) -> str:
        return f"{self.folder}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"

    def read(self, path: str, size: int) -> bytes:
        with open(self.blob(path), "rb") as file:
            return file.read(size)

    def save(self) -> None:
        summary = self.summary
        summary.changes, summary.interrupted = len(listed(self.edits)), bool(self.journal)
        if not summary.changes and not self.journal:
            remove(self.folder)
            return
        rows = [(e.path, e.old, e.new, e.conflict, e.protected, e.implied) for e in self.edits]
        body = json.dumps(
            {"edits": rows, "protected_folders": self.protected_folders, "journal": self.journal}
        )
        summary.size = len(body) + sum(edit.new.size for edit in self.edits if edit.new)
        with open(draft := f"{self.folder}/draft", "w") as file:
            file.write(f"{json.dumps({'version': VERSION, **vars(summary)})}\n{body}\n")
        os.replace(draft, f"{self.folder}/{MANIFEST}")

    def finish(self, applied: list[Edit]) -> None:
        """Close the journal, and forget the edits that the host now has."""
        done = {edit.path for edit in applied}
        self.edits, self.journal = [e for e in self.edits if e.path not in done], []
        self.save()
        for edit in applied if self.summary.changes else ():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.blob(edit.path))


_NOTHING = Entry(FILE)


def remove(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{folder}/{MANIFEST}")  # First, so that half a set is never taken for one.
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
    return Edit(path, Entry(*old) if old else None, Entry(*new) if new else None, *flags)
