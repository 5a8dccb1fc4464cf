"""An `Edit`, which is a sandbox's change to one path, and helpers for workspace paths."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ringfence.result import Change
from ringfence.safefs.tree import FOLDER, FileState

GIT = ".git"


class Settings(NamedTuple):
    """A git config as the sandbox found it and as it left it, both without the host's tokens."""

    base: bytes
    theirs: bytes
    may_pass: bool  # Its harmless settings may be committed without being named.


@dataclass(slots=True)
class Edit:
    """`old` is on the host, and `new` is to take its place. Folders have edits too."""

    path: str
    old: FileState | None
    new: FileState | None
    conflict: bool = False
    protected: bool = False
    implied: bool = False  # one side is a folder that comes or goes with the edits beneath it
    data: bytes | None = None  # the new file's contents, if they aren't to be read from the layer
    written: FileState | None = None  # what the layer has, if `new` was made from that
    settings: Settings | None = None  # for a git config, what `data` is merged from
    harmless: Edit | None = None  # the part of a protected git config that needn't be named
    is_part: bool = False  # This edit is another's `harmless` part; the rest stays pending.

    @property
    def kind(self) -> str | None:
        """The kind of change that the user sees; None for a folder whose files are listed."""
        old, new = (
            None if self.implied and is_folder(side) else side for side in (self.old, self.new)
        )
        return "modified" if old and new else "deleted" if old else "added" if new else None


def is_folder(entry: FileState | None) -> bool:
    return entry is not None and entry.kind == FOLDER


def listed(edits: Iterable[Edit]) -> list[Change]:
    found = (Change(edit.path, kind, edit.protected) for edit in edits if (kind := edit.kind))
    return sorted(found, key=lambda change: change.path)


def hold(edits: list[Edit], paths: Container[str]) -> None:
    """Protect the edits at `paths`, and those that can't be applied without them."""
    held = [edit for edit in edits if edit.path in paths]
    above = {folder for edit in held if edit.old for folder in parents(edit.path)}
    held += [e for e in edits if e.path in above and is_folder(e.old) and e.new]
    replaced = {edit.path for edit in held if edit.old and is_folder(edit.new)}
    if replaced:
        held += [e for e in edits if e.new and not replaced.isdisjoint(parents(e.path))]
    for edit in held:
        edit.protected = True


def is_in_git(path: str) -> bool:
    """Whether `path` is the workspace's own `.git`, or beneath it."""
    return path.partition("/")[0] == GIT


def parents(path: str) -> Iterator[str]:
    """The folders above `path`, nearest first, down to "" for the workspace."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def naming(paths: list[str], most: int = 10) -> str:
    """Paths for a message, quoted because a sandbox chose them and a terminal will show them."""
    shown = ", ".join(repr(path) for path in sorted(paths)[:most])
    return shown if len(paths) <= most else f"{shown} and {len(paths) - most} more"
