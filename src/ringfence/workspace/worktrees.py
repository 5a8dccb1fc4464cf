"""Decides which edits to the pointer files of git's linked worktrees are safe.

A worktree's `.git` file names its own git folder, `worktrees/NAME` in the shared one. There,
`gitdir` names that file again, and `commondir` the shared folder.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Container

from ringfence.errors import Conflict
from ringfence.paths import nearest
from ringfence.platform import portable
from ringfence.safefs.tree import FILE
from ringfence.workspace.edits import GIT, Edit, hold, is_in_git, parents
from ringfence.workspace.tree import WorkspaceTree, rewrite

MAX_POINTER = 8192
_HOOKS_PATH = re.compile(r"hookspath\s*=(.*)", re.IGNORECASE)
_OWN_FOLDER = re.compile(r"(\.git/worktrees/[^/]+)/(gitdir|HEAD)\Z")


def require_same_repository(host: WorkspaceTree, git_folder: str | None, edits: list[Edit]) -> None:
    """Refuse `edits` that are for `git_folder`, if git no longer uses that for the workspace."""
    is_for_it = git_folder and any(is_in_git(edit.path) for edit in edits)
    if is_for_it and not host.git_folder == git_folder == shared_folder(host.root):
        raise Conflict(
            f"the workspace no longer belongs to the repository {git_folder!r}, so nothing was "
            "applied; put that back, or commit other paths than .git by name"
        )


def judge(
    edits: list[Edit],
    host: WorkspaceTree,
    read_new: Callable[[str, int], bytes],
    protected: Callable[[str], bool],
) -> None:
    """Release the pointers that `git worktree add` wrote, and hold what `prune` removed."""
    by_path = {edit.path: edit for edit in edits}

    def new_pointer(path: str) -> str | None:
        edit = by_path.get(path)
        if not edit or edit.old or not edit.new or edit.new.kind != FILE:
            return None
        if edit.new.size > MAX_POINTER:
            return None
        # These bytes are committed, whatever the sandbox writes there next.
        rewrite(edit, data := read_new(path, edit.new.size))
        return os.fsdecode(data)

    pruned = set()
    for edit in edits:
        if not (found := _OWN_FOLDER.match(edit.path)):
            continue
        own = found[1]
        if found[2] == "HEAD":
            pruned.update([own] if edit.old and not edit.new else [])
            continue
        back = (new_pointer(edit.path) or "").removesuffix("\n")
        pointer = back.removeprefix(f"{host.root}/")
        top, _, name = pointer.rpartition("/")
        # Where the folder is written directly, all but the pointers are on the host already.
        is_direct = f"{own}/HEAD" not in by_path and host.look(f"{own}/HEAD") is not None
        if (
            (by_path[top].old is None if top in by_path else top and is_direct)
            and name == GIT
            and GIT not in top.lower().split("/")
            and not protected(f"{top}/*/*")
            and not any(by_path[above].protected for above in parents(pointer) if above in by_path)
            and new_pointer(pointer) == f"gitdir: {host.real(own)}\n"
            and new_pointer(f"{own}/commondir") == "../..\n"
            and all(protected(f"{top}/{hooks}/*/*") for hooks in _relative_hooks(host))
        ):
            for path in (pointer, edit.path, f"{own}/commondir"):
                by_path[path].protected = False
    # The sandbox can't see the user's other worktrees, so git takes them to be gone.
    hold(edits, {e.path for e in edits if pruned and not pruned.isdisjoint(parents(e.path))})


def add_across(pointers: dict[str, bytes], written: Container[str]) -> None:
    """Put on the host the pointers of each worktree that was added in another written folder.

    `pointers` has the private layer's small files by real path. Only what git itself would write
    is taken, for a repository whose settings and hooks are protected.
    """
    for pointer, data in pointers.items():
        own = os.fsdecode(data).removeprefix("gitdir: ").removesuffix("\n")
        shared, middle = os.path.split(os.path.dirname(own))
        texts = {pointer: f"gitdir: {own}", f"{own}/gitdir": pointer, f"{own}/commondir": "../.."}
        if (
            os.path.basename(pointer) == GIT == os.path.basename(shared)
            and middle == "worktrees"
            and nearest(own, written) not in ("", nearest(pointer, written))
            and f"/{GIT}/" not in pointer.lower()
            and all(pointers.get(path) == os.fsencode(f"{text}\n") for path, text in texts.items())
            and not any(map(os.path.lexists, texts))
        ):
            with WorkspaceTree.of_workspace(os.path.dirname(shared)) as repository:
                if _relative_hooks(repository):
                    continue
            for path in reversed(texts):
                with WorkspaceTree.of_workspace(os.path.dirname(path)) as folder:
                    _create(folder.top, os.path.basename(path), pointers[path])


def _create(folder: int, name: str, data: bytes) -> None:
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
    with open(fd, "wb") as file:
        os.fchmod(fd, 0o644)
        if not os.geteuid():
            os.fchown(fd, (like := os.fstat(folder)).st_uid, like.st_gid)
        file.write(data)


def _relative_hooks(host: WorkspaceTree) -> list[str]:
    """The repository's `core.hooksPath`, if each worktree has its own such folder."""
    settings = host.look(f"{GIT}/config")
    if not settings or settings.kind != FILE:
        return []
    text = os.fsdecode(host.read(f"{GIT}/config", settings.size))
    paths = (found.strip().strip('"') for found in _HOOKS_PATH.findall(text))
    return [os.path.normpath(path) for path in paths if not path.startswith(("/", "~"))]


def shared_folder(root: str) -> str | None:
    """The folder in which git would keep the objects and refs of `root`."""
    for folder in (root, *parents(root)):
        if not os.path.lexists(found := f"{folder}/{GIT}"):
            continue
        if not os.path.isdir(found):
            found = os.path.join(folder, _read_pointer(found).removeprefix("gitdir:").strip())
        return os.path.realpath(os.path.join(found, _read_pointer(f"{found}/commondir")))
    return None


def _read_pointer(path: str) -> str:
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return ""
        with open(portable.open_unfollowed(path), "rb") as file:
            return os.fsdecode(file.read(MAX_POINTER)).replace("\0", "").rstrip("\r\n")
    except OSError:
        return ""
