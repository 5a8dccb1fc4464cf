"""Finds git's own files in the folders that a policy opens, and makes the versions to show.

A config has its credentials masked, and so has a reflog. An index skips the hidden files, which
git then takes as unchanged. `workspace/gitfiles.py` undoes both when a change is committed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import stat
from collections.abc import Iterator, Mapping

from ringfence.git.shown import CONFIG, CONFIG_NAMES, INDEX, LOG, ShownFile, as_shown
from ringfence.paths import nearest, within
from ringfence.platform import portable
from ringfence.safefs.listing import listings

MAX_SIZE = 64 << 20
MAX_NEIGHBOURS = 1000  # entries of a folder that is not listed whole, in which to look for a `.git`
MAX_FOUND = 10_000  # git folders in one grant, and reflogs in one git folder

_MAX_POINTER = 1 << 13


def find(
    modes: Mapping[str, str],
    withheld: set[str],
    project: list[str],
    git_folder: str | None,
    since_ns: int,
) -> tuple[ShownFile, ...]:
    """The files that are shown otherwise than the host has them, and every overlay's configs.

    `modes` are the grants. Those in `project` are searched at any depth. A config that was shown
    is the base from which the sandbox's edits are told. A listing that began at `since_ns` or
    later is used again.
    """
    hidden = withheld - modes.keys()
    bounds = {*hidden, *modes}
    found: dict[str, ShownFile] = {}

    def add(path: str, kind: str, skipped: tuple[bytes, ...] = ()) -> ShownFile | None:
        mode = modes.get(nearest(path, bounds))
        if not mode or path in modes or path in found:  # A file that is named is shown as it is.
            return None
        if not (status := _status(path)):
            return None
        shown, differs = _show(path, kind, skipped, status)
        if shown and (differs or (mode == "overlay" and path.endswith(CONFIG_NAMES))):
            found[path] = shown
        return shown

    folders: set[str] = set()
    for top in {top for path in modes for top in _tops(path, project, git_folder, since_ns)}:
        own = _own_git_folder(top)
        folders.update(_with_modules(own))
        inside = (path[len(top) + 1 :] for path in hidden if within(path, top) and path != top)
        if skipped := tuple(sorted(map(os.fsencode, inside))):
            add(f"{own}/index", INDEX, skipped)
    for folder in folders:
        for name in CONFIG_NAMES:
            if os.path.lexists(path := f"{folder}/{name}"):
                shown = add(os.path.realpath(path) if os.path.islink(path) else path, CONFIG)
                for included in _included(folder, shown.data) if shown else ():
                    add(included, CONFIG)
        add(f"{folder}/FETCH_HEAD", LOG)
        add(f"{folder}/logs/HEAD", LOG)
        if f"{folder}/logs/HEAD" in found:  # `git pull URL` logs its arguments for the branch too.
            logs = (f"{at}/{n}" for at, _, names in os.walk(f"{folder}/logs/refs") for n in names)
            for path in itertools.islice(logs, MAX_FOUND):
                add(path, LOG)
    return tuple(found[path] for path in sorted(found))


def _tops(grant: str, project: list[str], git_folder: str | None, since_ns: int) -> Iterator[str]:
    """The checkouts and bare repositories at any depth in the project, and elsewhere one down."""
    if grant in project:
        for path, listing in listings(grant, after_ns=since_ns).items():
            names = listing.names
            if ".git" in names or ("HEAD" in names and "objects" in names):
                yield f"{grant}/{path}" if path else grant
        return
    inner: list[str] = []
    if grant != git_folder:
        with contextlib.suppress(OSError), os.scandir(grant) as entries:
            near = itertools.islice(entries, MAX_NEIGHBOURS)
            inner = [entry.path for entry in near if entry.is_dir(follow_symlinks=False)]
    for top in (grant, *inner):
        if os.path.lexists(f"{top}/.git") or os.path.lexists(f"{top}/HEAD"):
            yield top


def _own_git_folder(top: str) -> str:
    marker = f"{top}/.git"
    if not os.path.lexists(marker):
        return top
    if _status(marker):
        pointer = os.fsdecode(_read(marker, _MAX_POINTER)).replace("\0", "")
        marker = os.path.join(top, pointer.removeprefix("gitdir:").strip())
    return os.path.realpath(marker)


def _with_modules(folder: str) -> Iterator[str]:
    """A git folder, with those of its submodules and worktrees."""
    pending = [folder] if os.path.lexists(f"{folder}/HEAD") else []
    for current in itertools.islice(pending, MAX_FOUND):
        inner = [current]  # A submodule's name may have slashes, so some folders only hold others.
        if os.path.lexists(f"{current}/HEAD"):
            yield current
            inner = [f"{current}/modules", f"{current}/worktrees"]
        for path in inner:
            if os.path.isdir(path) and not os.path.islink(path):
                with contextlib.suppress(OSError), os.scandir(path) as entries:
                    pending += [e.path for e in entries if e.is_dir(follow_symlinks=False)]


def _included(folder: str, data: bytes) -> Iterator[str]:
    from ringfence.git import config

    with contextlib.suppress(ValueError):
        for key, value in config.parse(data) if b"[include" in data.lower() else ():
            if value and key.startswith(b"include") and key.endswith(b".path"):
                yield os.path.realpath(os.path.join(folder, os.path.expanduser(os.fsdecode(value))))


def _status(path: str) -> tuple[int, ...] | None:
    """For a regular file: its mode, its times, and what else tells it from an earlier one."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return found.st_mode & 0o777, found.st_mtime_ns, found.st_ctime_ns, found.st_ino, found.st_size


@functools.lru_cache(maxsize=256)
def _show(
    path: str, kind: str, skipped: tuple[bytes, ...], status: tuple[int, ...]
) -> tuple[ShownFile | None, bool]:
    """The file as it is to be shown, and whether that differs from the host's."""
    if not (data := _read(path, MAX_SIZE + 1)) or os.path.realpath(path) != path:
        return None, False
    shown = as_shown(kind, data, skipped)
    if shown == data and kind != CONFIG:
        return None, False
    return ShownFile(path, kind, shown, status[0], status[1], status[2], skipped), shown != data


def _read(path: str, limit: int) -> bytes:
    try:
        with open(portable.open_unfollowed(path), "rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size)) or b""
    except (FileNotFoundError, PermissionError):  # The sandbox can't read it either.
        return b""
