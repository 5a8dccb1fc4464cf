"""The host's read-only folders, in which a file can be written but not replaced by a rename.

A commit makes the user's own writable while it lasts. Edits in anyone else's have to wait.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from ringfence.safefs.durable import Batch
from ringfence.safefs.tree import Vanished
from ringfence.workspace.edits import Edit, is_folder, parents
from ringfence.workspace.tree import WorkspaceTree

REASON = "its folder is read-only, and you can't change that"
_STICKY = "it is another user's, in a sticky folder"


def place(host: WorkspaceTree, path: str) -> str:
    """The nearest folder above `path` that the host has."""
    return next(up for up in parents(path) if not up or is_folder(host.look(up)))


def is_writable(folder: int) -> bool:
    return os.access(".", os.W_OK | os.X_OK, dir_fd=folder, effective_ids=True)


def modes(host: WorkspaceTree, edits: list[Edit]) -> dict[str, int]:
    """By path, the mode of each folder that has to be unlocked for `edits`, and can be."""
    return {path: mode for _, path, mode in _closed(host, edits) if mode is not None}


def blocked(host: WorkspaceTree, edits: list[Edit]) -> dict[str, str]:
    """By path, the reason for each edit in a folder that can't be unlocked."""
    found = {edit.path: _STICKY for edit in edits if edit.old and _is_stuck(host, edit.path)}
    return found | {edit.path: REASON for edit, _, mode in _closed(host, edits) if mode is None}


def unlock(host: WorkspaceTree, folders: dict[str, int]) -> None:
    for path, mode in folders.items():
        with contextlib.suppress(OSError):  # The commit then finds it read-only, and says so.
            os.chmod(".", mode | stat.S_IWUSR, dir_fd=host.folder(path))


def lock(host: WorkspaceTree, folders: dict[str, int]) -> None:
    """Put the modes back, on disk. One that the user has set since a crash stays."""
    with Batch(len(folders)) as batch:
        for path, mode in folders.items():
            with contextlib.suppress(Vanished):  # It went with the commit.
                folder = host.folder(path)
                if stat.S_IMODE(os.fstat(folder).st_mode) == mode | stat.S_IWUSR:
                    os.chmod(".", mode, dir_fd=folder)
                    batch.add_folder(".", folder)


def _closed(host: WorkspaceTree, edits: list[Edit]) -> Iterator[tuple[Edit, str, int | None]]:
    """Each edit that needs a read-only folder, with that and its mode if it can be unlocked."""
    seen: dict[str, tuple[str, int | None] | None] = {}
    for edit in edits:
        if (parent := next(parents(edit.path))) not in seen:
            folder = host.folder(path := place(host, edit.path))
            seen[parent] = None if is_writable(folder) else (path, _own_mode(os.fstat(folder)))
        if found := seen[parent]:
            yield edit, *found


def _is_stuck(host: WorkspaceTree, path: str) -> bool:
    """In a sticky folder, only its owner and a file's may replace that file."""
    with contextlib.suppress(Vanished):
        folder = os.fstat(host.at(path)[0])
        if folder.st_mode & stat.S_ISVTX and (file := host.status(path)):
            return os.geteuid() not in (0, folder.st_uid, file[1].st_uid)
    return False


def _own_mode(found: os.stat_result) -> int | None:
    mode = stat.S_IMODE(found.st_mode)
    # A `chmod` by someone outside the folder's group clears its setgid bit for good.
    keeps_bits = not mode & stat.S_ISGID or found.st_gid in (os.getegid(), *os.getgroups())
    lacks_only_write = mode & (stat.S_IWUSR | stat.S_IXUSR) == stat.S_IXUSR
    return mode if found.st_uid == os.geteuid() and lacks_only_write and keeps_bits else None
