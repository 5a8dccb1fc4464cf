"""An edit of a git config file is merged into the host's key by key, whenever it is looked at.

If some of its settings are not harmless, the edit is protected, and its `harmless` part stands in
for it in a commit that doesn't name it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable

from ringfence.errors import SandboxError
from ringfence.git import config
from ringfence.safefs.tree import FILE, FileState
from ringfence.workspace.edits import Edit, Settings, is_in_git, parents
from ringfence.workspace.tree import Tree, rewrite


def read(tree: Tree, path: str, entry: FileState | None) -> bytes:
    """Raises ValueError for what can't be a config file."""
    if entry and (entry.kind != FILE or entry.size > config.MAX_SIZE):
        raise ValueError(path)
    return tree.read(path, entry.size) if entry else b""


def merge(edit: Edit, settings: Settings, host: Tree) -> bool:
    """Make `edit` bring its `settings` to the host's file as it is now.

    Returns whether that changes the file. Raises ValueError if git couldn't read either side.
    """
    path, old = edit.path, host.look(edit.path)
    now, folder = read(host, path, old), host.real(next(parents(path)))
    # `gitfiles` holds back hooks and settings in a repository of any name.
    merged = config.merge(
        settings.base, settings.theirs, now, folder=folder, tree=host.root, checked=lambda _: True
    )
    assert edit.new
    edit.old = old and old._replace(size=len(now), content=hashlib.sha256(now).hexdigest())
    rewrite(edit, merged.whole)
    # A file with tokens keeps its private mode.
    edit.new = edit.new._replace(mode=old.mode if old else edit.new.mode & 0o666)
    edit.settings, edit.harmless = settings, None
    edit.conflict = bool(merged.conflicts) or (old is None and bool(settings.base))
    edit.protected = not settings.may_pass or merged.safe != merged.whole
    if edit.protected and settings.may_pass and merged.safe != now and (old or not settings.base):
        base = config.without(settings.theirs, settings.base, merged.held)
        edit.harmless = Edit(path, edit.old, edit.new, settings=settings._replace(base=base))
        edit.harmless.is_part = True
        rewrite(edit.harmless, merged.safe)
    return merged.whole != now or old is None


def merge_again(edits: Iterable[Edit], root: str, git_folder: str | None) -> None:
    """Bring the config edits of a pending set up to date with the host's files."""
    for edit in edits:
        if not edit.settings:
            continue
        try:
            with Tree.of_workspace(root, git_folder if is_in_git(edit.path) else None) as host:
                merge(edit, edit.settings, host)
        except (ValueError, SandboxError):
            rewrite(edit, edit.settings.theirs)
            edit.conflict = edit.protected = True


def to_row(settings: Settings) -> tuple[str, str, bool]:
    return os.fsdecode(settings.base), os.fsdecode(settings.theirs), settings.may_pass


def from_row(base: str, theirs: str, may_pass: bool) -> Settings:
    return Settings(os.fsencode(base), os.fsencode(theirs), may_pass)
