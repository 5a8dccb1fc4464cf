"""Reads a workspace, or a sandbox's layer over it, and compares files by their contents.

This adds to `safefs.tree` what a review needs: a git folder from outside the workspace appears at
`.git`, and two git indexes count as equal if they stage the same.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from typing import Self

from ringfence import safefs
from ringfence.errors import SandboxError
from ringfence.git import index as gitindex
from ringfence.safefs.tree import FILE, FileState, TreeReader, Vanished, chunks
from ringfence.workspace.edits import GIT, Edit, is_in_git


class Moved(SandboxError):
    """A workspace is no longer at its path."""


class WorkspaceTree(TreeReader):
    """Only a tree from `of_workspace` has a `root` and a `git_folder`."""

    root = ""
    git_folder: str | None = None

    @classmethod
    def of_workspace(cls, root: str, git_folder: str | None = None) -> Self:
        """Open the real paths `root` and `git_folder`. A link in either was planted, so it
        fails.

        The tree's `git_folder` is None if that folder is gone.
        """
        with (
            cls(safefs.open_folder("/", locate=True)) as everything,
            contextlib.ExitStack() as undo,
        ):
            try:
                tree = cls(os.dup(everything.folder(root.strip("/"))))
            except Vanished:
                raise Moved(f"the workspace {root} was moved or removed") from None
            undo.push(tree)
            tree.root = root
            with contextlib.suppress(Vanished):
                if git_folder:
                    tree.attach(GIT, everything.folder(git_folder.strip("/")))
                    tree.git_folder = git_folder
            undo.pop_all()
            return tree

    def real(self, path: str) -> str:
        """Where `path` is on the host, for a tree from `of_workspace`."""
        if self.git_folder and is_in_git(path):
            return self.git_folder + path.removeprefix(GIT)
        return os.path.join(self.root, path) if path else self.root

    def identify(self, path: str, entry: FileState) -> FileState:
        """`entry` with its content filled in."""
        if entry.kind != FILE or entry.content:
            return entry
        with self.file(path) as (fd, _):
            return entry._replace(content=digest(fd, entry.size, path))

    def holds(self, path: str, entry: FileState | None, wanted: FileState | None) -> bool:
        """Whether `entry`, which is at `path`, equals `wanted`, whose content is known."""
        if entry is None or wanted is None:
            return entry is wanted
        return may_match(path, entry, wanted) and (
            self.identify(path, entry).content == wanted.content
        )


def identity(root: str) -> str:
    """An id of the folder at the real path `root` that survives a move; "" if unknown.

    It is the inode and birth time. An inode alone is reused, and a device's number may change
    when the host restarts.
    """
    from ringfence.linux.calls import birth_time

    with contextlib.suppress(SandboxError), WorkspaceTree.of_workspace(root) as tree:
        if born := birth_time(tree.top, "."):
            return f"{os.fstat(tree.top).st_ino}:{born}"
    return ""


def may_match(path: str, one: FileState, other: FileState) -> bool:
    """False if the two differ in a way that shows without reading them."""
    if one.kind != other.kind:
        return False
    by_content = one.kind != FILE or gitindex.is_index(path)
    return by_content or (one.mode, one.size) == (other.mode, other.size)


def digest(fd: int, size: int, path: str) -> str:
    if gitindex.is_index(path) and size <= gitindex.MAX_SIZE:
        return gitindex.digest(b"".join(chunks(fd, size)))
    summed = hashlib.sha256()
    for chunk in chunks(fd, size):
        summed.update(chunk)
    return summed.hexdigest()


def rewrite(edit: Edit, data: bytes) -> None:
    """Make `edit`, which has a new file, bring `data` in place of the layer's contents."""
    assert edit.new
    is_index = gitindex.is_index(edit.path) and len(data) <= gitindex.MAX_SIZE
    content = gitindex.digest(data) if is_index else hashlib.sha256(data).hexdigest()
    edit.written, edit.data = edit.written or edit.new, data
    edit.new = edit.new._replace(size=len(data), content=content)
