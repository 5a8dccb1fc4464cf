"""Which edits are protected, and which ones a commit or a diff takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from ringfence.errors import PolicyError
from ringfence.safefs.tree import LINK
from ringfence.workspace.edits import Edit, is_folder, naming, parents

Paths = Iterable[str | os.PathLike[str]] | str | os.PathLike[str] | None

_ANYTHING = "*/*"  # A folder is wholly protected if even this path within it is.
# A link may stand in for a folder that is only partly protected, as `.git` is.
_PROBES = (_ANYTHING, "config", "hooks", "settings.json")


def protect(edits: list[Edit], protected: Callable[[str], bool]) -> list[str]:
    """Mark the protected edits, and return the folders above them that are protected whole."""
    by_path = {edit.path: edit for edit in edits}
    for edit in edits:
        sides = [side for side in (edit.old, edit.new) if side]
        if all(map(is_folder, sides)):
            edit.protected = protected(f"{edit.path}/{_ANYTHING}")
            continue
        edit.protected = protected(edit.path) or (
            any(side.kind == LINK for side in sides)
            and any(protected(f"{edit.path}/{name}") for name in _PROBES)
        )
    # An edit that can't be applied without a protected one is protected too.
    for edit in [edit for edit in edits if edit.protected and edit.old]:
        for above in filter(None, map(by_path.get, parents(edit.path))):
            above.protected |= is_folder(above.old) and above.new is not None
    replaced = {edit.path for edit in edits if edit.protected and edit.old and edit.new}
    for edit in edits if replaced else ():
        edit.protected |= edit.new is not None and not replaced.isdisjoint(parents(edit.path))
    folders = {above for edit in edits if edit.protected for above in parents(edit.path)}
    return sorted(path for path in folders if path and protected(f"{path}/{_ANYTHING}"))


def relative(paths: Paths, root: str | None, inside: str = "") -> set[str] | None:
    """The named paths from the workspace down, where "" is the workspace itself.

    `inside` is the sandbox's name for `root`.
    """
    if paths is None:
        return None
    found = set()
    for given in map(os.fsdecode, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not given:
            raise PolicyError('paths: an empty path names nothing; "." is the whole workspace')
        path = os.path.normpath(given)
        if inside and f"{path}/".startswith(f"{inside}/"):
            path = os.path.relpath(path, inside)
        if root and os.path.isabs(path):
            if os.path.commonpath([path.replace("//", "/"), root]) != root:
                path = _through_links(path, root)
            path = os.path.relpath(path, root)
        if os.path.isabs(path) or path.split("/")[0] == "..":
            raise PolicyError(f"paths: {given!r} is outside the workspace; name one within it")
        found.add("" if path == "." else path)
    return found


def beneath(edits: list[Edit], named: set[str] | None) -> list[Edit]:
    if named is None:
        return edits
    unused, found = named - {""}, []
    for edit in edits:
        if reasons := named.intersection((edit.path, *parents(edit.path))):
            unused -= reasons
            found.append(edit)
    if unused:
        raise PolicyError(f"paths: there is no change at or beneath {naming(list(unused))}")
    return found


def choose(edits: list[Edit], named: set[str] | None, protected_folders: list[str]) -> list[Edit]:
    """The edits to commit, with those to folders that they bring along.

    Of a protected git config that is not named, its harmless part is taken.
    """
    by_name = named or set()
    if any(edit.harmless for edit in edits):
        edits = [edit if edit.path in by_name else edit.harmless or edit for edit in edits]
    opened = by_name.intersection(protected_folders)
    chosen = {
        edit.path
        for edit in beneath(edits, named)
        if edit.kind
        and (
            not edit.protected or edit.path in by_name or not opened.isdisjoint(parents(edit.path))
        )
    }
    above = {folder for path in chosen for folder in parents(path)}
    made = {folder for e in edits if e.path in chosen and e.new for folder in parents(e.path)}
    staying: set[str] = set()
    for edit in reversed(edits):  # Children first.
        if is_folder(edit.new) and edit.path in made:
            if edit.old and edit.protected and edit.path not in chosen:
                raise PolicyError(f"paths: that replaces the protected {edit.path!r}; name it too")
            chosen.add(edit.path)
        elif is_folder(edit.old) and edit.path in staying:
            if edit.path in chosen:
                raise PolicyError(
                    f"paths: {edit.path!r} replaces a folder with protected files; name those too"
                )
        elif not edit.kind and edit.old and (edit.path in above or edit.path in by_name):
            chosen.add(edit.path)
        if edit.path not in chosen:
            staying.update(parents(edit.path))
    return [edit for edit in edits if edit.path in chosen]


def _through_links(path: str, root: str) -> str:
    """The caller may know the workspace by a path with links in it."""
    for folder in reversed([path, *parents(path)]):
        if folder and os.path.realpath(folder) == root:
            return root + path[len(folder) :]
    return path
