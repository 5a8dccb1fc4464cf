"""What is known of the host's folder as the sandbox found it, or as a commit left it.

`compare` uses this record to tell the user's own edits, which are conflicts, from unchanged
files.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Mapping

from ringfence.platform import portable
from ringfence.safefs.listing import Listing
from ringfence.safefs.tree import FILE, FileState, join
from ringfence.workspace.edits import GIT, Edit, is_in_git, parents

NO_FOLDER = Listing(-1, 0, frozenset())
"""Stands for the listing of a path at which the host had no folder."""
_MAX_POINTER = 8192


class Baseline:
    """`listings` are the host's folders at `since_ns`.

    A deleted file leaves no ctime behind, and moving a folder changes no ctime of the files in
    it, so both are detected from the listings. `inherited` is the result of `agreements` for an
    earlier layer over the same folder.
    """

    def __init__(
        self,
        since_ns: int,
        listings: Mapping[str, Listing],
        inherited: Mapping[str, tuple[str, int, int, str] | None] | None = None,
    ) -> None:
        self.since_ns = since_ns
        self.listings = listings
        # Folders that `listings` lacks, read later while their ctime showed them unchanged.
        self.learned: dict[str, Listing] = {}
        # By folder and name, the state that host and sandbox last shared. It overrides file times.
        self.agreed: dict[str, dict[str, FileState | None]] = {}
        self.seen: set[str] = set()  # paths that the host has had
        # Folders that the sandbox removed and the host no longer has either. The sandbox can't see
        # into them again, so a file that appears there later is the user's, and is not deleted.
        self.caught_up: set[str] = set()
        # An inherited agreement counts only once this layer touches its path.
        self._inherited = dict(inherited or {})

    def branch(self) -> Baseline:
        """A copy for another layer over the same folder."""
        copy = Baseline(self.since_ns, self.listings, self.agreements())
        copy.seen, copy.learned = set(self.seen), dict(self.learned)
        return copy

    def agreements(self) -> dict[str, tuple[str, int, int, str] | None]:
        """By path, the kind, mode, size and content that both sides last had."""
        return self._inherited | {
            join(folder, name): entry[:4] if entry else None
            for folder, entries in self.agreed.items()
            for name, entry in entries.items()
        }

    def inherit(self, path: str) -> None:
        """Bring the inherited agreement for `path` into force, since this layer has changed it."""
        if path in self._inherited:
            row = self._inherited.pop(path)
            self.agree(path, FileState(*row) if row else None)

    def agree(self, path: str, entry: FileState | None) -> None:
        folder, _, name = path.rpartition("/")
        self.agreed.setdefault(folder, {})[name] = entry

    def catch_up(self, covers: Iterable[str], pending: Iterable[Edit]) -> None:
        behind = {above for edit in pending if edit.old for above in parents(edit.path)}
        self.caught_up.update(path for path in covers if path not in behind)

    def listing(self, path: str, parent: Listing | None) -> Listing | None:
        """What the host had in the folder `path`, or None if there is no record."""
        if known := self.listings.get(path) or self.learned.get(path):
            return known
        name = path.rpartition("/")[2]
        if parent is None or (name in parent.names and name in parent.folders):
            return None
        return NO_FOLDER

    def forget_git(self) -> None:
        """Drop all that is known of `.git`, which is to be the workspace's own from now on."""
        for path in filter(is_in_git, self.agreements()):
            self.inherit(path)
        self.listings = {path: v for path, v in self.listings.items() if not is_in_git(path)}
        self.learned = {path: v for path, v in self.learned.items() if not is_in_git(path)}
        self.agreed = {path: v for path, v in self.agreed.items() if not is_in_git(path)}
        self.agreed.get("", {}).pop(GIT, None)
        self.seen = {path for path in self.seen if not is_in_git(path)}
        self.caught_up = {path for path in self.caught_up if not is_in_git(path)}


class FirstIndex:
    """Holds the host's git index open, as the sandbox found it. Always call `close`.

    `git status`, which editors run all the time, rewrites the index with nothing new staged. Git
    does that by rename, so the descriptor keeps the old contents for a later comparison.
    `git_folder` is the workspace's git folder, if that is outside `root`.
    """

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
        """The index as a `Baseline` agreement. Empty if the file was overwritten in place."""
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
