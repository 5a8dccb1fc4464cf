"""Holds the host's git index as a sandbox found it.

`git status`, which editors run all the time, rewrites the index with nothing new staged. Git does
that by rename, so an open descriptor still has the old contents to compare with, at no cost now.
"""

from __future__ import annotations

import contextlib
import os
import stat

from ringfence.platform import portable

_MAX_POINTER = 8192


class FirstIndex:
    """`git_folder` is the workspace's, if that is outside `root`. Call `close` in the end."""

    def __init__(self, root: str, git_folder: str | None, since_ns: int) -> None:
        self._fd = -1
        with contextlib.suppress(OSError):
            name = f"{_own_folder(root, git_folder)}index"
            self._path = f".git/{name}"
            self._fd = portable.open_unfollowed(f"{git_folder or root + '/.git'}/{name}")
            self._found = os.fstat(self._fd)
            if not stat.S_ISREG(self._found.st_mode) or self._found.st_ctime_ns > since_ns:
                self.close()

    def agreements(self) -> dict[str, tuple[str, int, int, str]]:
        """What it stages, as `Baseline` takes that. Empty if it was overwritten in place."""
        from ringfence.safefs.tree import FILE
        from ringfence.workspace.tree import digest

        if self._fd < 0:
            return {}
        size, mode = self._found.st_size, self._found.st_mode & 0o777
        content, now = digest(self._fd, size, self._path), os.fstat(self._fd)
        is_intact = (now.st_mtime_ns, now.st_size) == (self._found.st_mtime_ns, size) and (
            not now.st_nlink or now.st_ctime_ns == self._found.st_ctime_ns
        )
        return {self._path: (FILE, mode, size, content)} if is_intact else {}

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def _own_folder(root: str, git_folder: str | None) -> str:
    """The path of the index's folder in the git folder; empty but for a linked worktree."""
    while git_folder and root != "/" and not os.path.lexists(f"{root}/.git"):
        root = os.path.dirname(root)
    if not git_folder or not os.path.isfile(f"{root}/.git"):
        return ""
    with open(portable.open_unfollowed(f"{root}/.git"), "rb") as file:
        *_, above, name = os.fsdecode(b"/" + file.read(_MAX_POINTER)).strip().split("/")
    return f"worktrees/{name}/" if above == "worktrees" and "\0" not in name else ""
