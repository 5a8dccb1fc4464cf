"""Finds the files that the host will execute, or take commands from, once the sandbox has gone.

Many are git's, so it also finds a workspace's repository, by reading files and never running
git. A sandbox may have written any `.git` file. So one counts only if the git folder that it
names lies outside the checkout, and names the checkout in turn.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ringfence.git.steps import HARMLESS_LINES
from ringfence.paths import within
from ringfence.platform import portable

NAMES = (
    ".bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .zshrc .zshenv "
    ".zprofile .zlogin .zlogout .cshrc .xprofile .envrc .gitconfig .ripgreprc .vimrc .exrc "
    ".nvim.lua .dir-locals.el .vscode .idea .cursor .zed .husky .mcp.json .claude/settings.json "
    ".claude/settings.local.json .claude/commands .claude/agents .claude/hooks .claude/skills "
    ".codex/config.toml .gemini/settings.json .config/git .config/fish .config/nvim "
    ".config/autostart .config/systemd .config/environment.d"
).split()
# Each of these runs commands, or tells git where to find ones that do.
IN_GIT = ("hooks", "config", "config.worktree", "commondir", "gitdir")

_MAX_REPOSITORIES = 200
_MAX_TEXT = 1 << 16
_ANY = "|".join(map(re.escape, NAMES))
_FOLDERS = "|".join({re.escape(name.partition("/")[0]) for name in NAMES if "/" in name})
_IN_GIT = "|".join(map(re.escape, IN_GIT))
_OUTERMOST = rf"/(?:{_ANY}|%s/(?:worktrees/[^/]+/)?(?:modules/.+?/)??(?:%s))(?=/|\Z)"
_HOLDER = rf"/(?:{_FOLDERS}|%s(?:/worktrees(?:/[^/]+)?)?(?:/modules(?:/[^/]+)?)?%s)\Z"
_PATTERN = f"{_OUTERMOST}|{_HOLDER}" % (r"\.git", _IN_GIT, r"\.git", "")
# A review judges these, and tells a bare repository, by their contents. The supervisor has only
# names to go by, such as origin.git.
_BY_CONTENTS = (*HARMLESS_LINES, "info/grafts", "objects/info/alternates")
_ON_THE_WAY = "(?:/(?:rebase-merge|rebase-apply|sequencer|info|objects|objects/info))?"
OUTERMOST = _OUTERMOST % (r"[^/]*\.git", "|".join((_IN_GIT, *_BY_CONTENTS)))
"""Ends where a path enters a protected file or folder."""
HOLDER = _HOLDER % (r"[^/]*\.git", _ON_THE_WAY)
"""Matches a folder that has protected files in it, and others too."""


def is_protected(path: str) -> bool:
    """Whether a relative path is protected at any depth, or is where such a file's folder is."""
    return re.search(_PATTERN, f"/{path}", re.IGNORECASE | re.DOTALL) is not None


def covers(known: Iterable[str], workspace: str, path: str) -> bool:
    """Whether the workspace's relative `path` is protected, or is in or above one of `known`."""
    whole = f"{workspace}/{path}"
    return is_protected(path) or any(within(whole, p) or within(p, whole) for p in known)


def places(root: str) -> Iterator[str]:
    """Where protected files would be in the folder `root`, whether or not they are there."""
    parent, last = os.path.split(root)
    for name in NAMES:
        yield f"{root}/{name}"
        if name.startswith(f"{last}/"):
            yield f"{parent}/{name}"
    is_git = all(os.path.exists(f"{root}/{name}") for name in ("HEAD", "objects"))
    yield from _in_git(root) if is_git else _in_repository(root)


def linked_git_folder(workspace: str) -> str | None:
    """The shared git folder of a linked worktree, if that folder agrees that it is one."""
    if not (own := _own_git_folder(workspace)):
        return None
    back = os.path.realpath(os.path.join(own, _read(f"{own}/gitdir").strip()))
    shared, middle = os.path.split(os.path.dirname(own))
    agrees = back == f"{workspace}/.git" and middle == "worktrees"
    # Whoever wrote the workspace could have made up a git folder inside it.
    if agrees and not f"{own}/".startswith(f"{workspace}/") and os.path.isdir(f"{shared}/objects"):
        return shared
    return None


def checkout_of(own_git_folder: str) -> str:
    """Where a linked worktree's files are, by its git folder's account."""
    back = os.path.join(own_git_folder, _read(f"{own_git_folder}/gitdir").strip())
    return os.path.dirname(os.path.realpath(back))


def git_pointers(workspace: str) -> dict[str, str]:
    """For the files that tie a linked worktree to its repository, texts that hold in a copy.

    Git writes absolute paths there, which would lead from the copy back to the real files.
    """
    if not (shared := linked_git_folder(workspace)):
        return {}
    own = _own_git_folder(workspace)
    return {
        f"{workspace}/.git": f"gitdir: {os.path.relpath(own, workspace)}\n",
        f"{own}/commondir": f"{os.path.relpath(shared, own)}\n",
        f"{own}/gitdir": f"{os.path.relpath(workspace, own)}/.git\n",
    }


def _own_git_folder(workspace: str) -> str:
    pointer = _read(f"{workspace}/.git")
    if not pointer.startswith("gitdir:"):
        return ""
    return os.path.realpath(os.path.join(workspace, pointer.removeprefix("gitdir:").strip()))


def _in_repository(root: str) -> Iterator[str]:
    submodules = _settings(f"{root}/.gitmodules", "path")[:_MAX_REPOSITORIES]
    for top in (root, *(os.path.normpath(f"{root}/{path}") for path in submodules)):
        if os.path.isfile(f"{top}/.git"):
            yield f"{top}/.git"
        else:
            yield from _in_git(f"{top}/.git")
    own = _own_git_folder(root) or f"{root}/.git"
    for config in (f"{linked_git_folder(root) or own}/config", f"{own}/config.worktree"):
        for hooks in _settings(config, "hookspath"):
            yield os.path.join(root, os.path.expanduser(hooks))
        for included in _settings(config, "path"):
            yield os.path.normpath(os.path.join(config, "..", os.path.expanduser(included)))


def _in_git(folder: str) -> Iterator[str]:
    pending = [folder]
    for _ in range(_MAX_REPOSITORIES):
        if not pending:
            break
        current = pending.pop()
        # A submodule's name may have slashes, so some folders only hold others.
        if current != folder and not os.path.exists(f"{current}/HEAD"):
            pending += _folders(current)
            continue
        yield from (f"{current}/{name}" for name in IN_GIT)
        pending += _folders(f"{current}/modules") + _folders(f"{current}/worktrees")


def _folders(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [entry.path for entry in os.scandir(path) if entry.is_dir(follow_symlinks=False)]
    return []


def _settings(path: str, key: str) -> list[str]:
    rows = (line.partition("=") for line in _read(path).splitlines())
    return [value.strip().strip('"') for name, _, value in rows if name.strip().lower() == key]


def _read(path: str) -> str:
    """A small file's text. A sandbox may have left anything there, such as a FIFO."""
    with contextlib.suppress(OSError, UnicodeError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(portable.open_unfollowed(path), "rb") as file:
                return os.fsdecode(file.read(_MAX_TEXT)).replace("\0", "")
    return ""


_MAX_POINTER = 1 << 13


class Repository(NamedTuple):
    top: str  # of the checkout
    git_folder: str  # for a linked worktree, the one that all worktrees share


def at(top: str) -> Repository | None:
    """The repository whose checkout starts at the real path `top`."""
    if not os.path.islink(f"{top}/.git") and _is_git_folder(f"{top}/.git"):
        return Repository(top, f"{top}/.git")
    folder = linked_git_folder(top) or _submodules_git_folder(top)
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
