"""Finds the git repository that a workspace belongs to, by reading files and never running git.

A sandbox may have written any `.git` file. So one counts only if the git folder that it names lies
outside the checkout, and names the checkout in turn.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import NamedTuple

from ringfence.paths import within
from ringfence.plan import protected
from ringfence.platform import portable

_MAX_POINTER = 1 << 13


class Repository(NamedTuple):
    top: str  # of the checkout
    git_folder: str  # for a linked worktree, the one that all worktrees share


def at(top: str) -> Repository | None:
    """The repository whose checkout starts at the real path `top`."""
    if not os.path.islink(f"{top}/.git") and _is_git_folder(f"{top}/.git"):
        return Repository(top, f"{top}/.git")
    folder = protected.linked_git_folder(top) or _submodules_git_folder(top)
    return Repository(top, folder) if folder else None


def around(workspace: str, home: str) -> Repository | None:
    """The nearest repository at or above `workspace`, unless that takes in all of `home`."""
    top = nearest_top(workspace)
    if top is None or top == workspace:
        return at(workspace)
    here, there, marker = os.stat(workspace), os.stat(top), os.lstat(f"{top}/.git")
    # As for git, another file system's or another user's doesn't count. Nor does a folder that
    # all may write, such as /tmp.
    owners = {here.st_uid, os.geteuid()}
    if there.st_dev != here.st_dev or not owners.issuperset((there.st_uid, marker.st_uid)):
        return None
    if there.st_mode & stat.S_ISVTX or within(home, top) or within(workspace, f"{top}/.git"):
        return None
    return at(top)


def nearest_top(folder: str) -> str | None:
    """The nearest folder at or above `folder` that has a `.git`, genuine or not."""
    while folder != "/":
        if os.path.lexists(f"{folder}/.git"):
            return folder
        folder = os.path.dirname(folder)
    return None


def own_git_folder(top: str) -> str:
    """Where the checkout says that its index is. Nothing vouches for the answer."""
    with contextlib.suppress(OSError, ValueError):
        pointer = os.fsdecode(read_file(f"{top}/.git", _MAX_POINTER))
        if pointer.startswith("gitdir:"):
            return os.path.realpath(os.path.join(top, pointer.removeprefix("gitdir:").strip()))
    return f"{top}/.git"


def read_file(path: str, limit: int) -> bytes:
    """Raises ValueError for what is no regular file of at most `limit` bytes, such as a FIFO."""
    found = os.lstat(path)
    if not stat.S_ISREG(found.st_mode) or found.st_size > limit:
        raise ValueError(f"{path!r} is no regular file of at most {limit} bytes")
    with open(portable.open_unfollowed(path), "rb") as file:
        return file.read(found.st_size) or b""


def _submodules_git_folder(top: str) -> str | None:
    folder = own_git_folder(top)
    if within(folder, top) or within(top, folder) or not _is_git_folder(folder):
        return None
    from ringfence.git import config

    with contextlib.suppress(OSError, ValueError):
        settings = dict(config.parse(read_file(f"{folder}/config", config.MAX_SIZE)))
        if named := settings.get(b"core.worktree"):
            agrees = os.path.realpath(os.path.join(folder, os.fsdecode(named))) == top
            return folder if agrees else None
    return None


def _is_git_folder(folder: str) -> bool:
    return os.path.lexists(f"{folder}/HEAD") and os.path.isdir(f"{folder}/objects")
