"""What is known of the host's folder as the sandbox found it, or as a commit left it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ringfence.changes.edits import Edit, Entry, join, parents

# For some folders, the inode and the names that they had when the sandbox opened.
Listings = Mapping[str, tuple[int, frozenset[str]]]


class Baseline:
    def __init__(self, since_ns: int, listings: Listings) -> None:
        self.since_ns = since_ns
        self.listings = listings
        # By folder and name, what both sides last had. This outranks the times of files.
        self.agreed: dict[str, dict[str, Entry | None]] = {}
        self.seen: set[str] = set()  # paths that the host has had
        # Folders that the sandbox removed and the host has caught up with. The sandbox never sees
        # into them again, so what appears there later is the user's, and no deletion.
        self.sealed: set[str] = set()
        # What an earlier layer agreed on. It says nothing of a path that this layer leaves alone.
        self._inherited: dict[str, Entry | None] = {}

    def branch(self) -> Baseline:
        """A copy for another layer over the same folder."""
        copy = Baseline(self.since_ns, self.listings)
        copy.seen = set(self.seen)
        copy._inherited = self._inherited | {
            join(folder, name): entry
            for folder, entries in self.agreed.items()
            for name, entry in entries.items()
        }
        return copy

    def inherit(self, path: str) -> None:
        """The layer has come to decide what is at `path`."""
        if path in self._inherited:
            self.agree(path, self._inherited.pop(path))

    def agree(self, path: str, entry: Entry | None) -> None:
        folder, _, name = path.rpartition("/")
        self.agreed.setdefault(folder, {})[name] = entry

    def seal(self, covers: Iterable[str], pending: Iterable[Edit]) -> None:
        behind = {above for edit in pending if edit.old for above in parents(edit.path)}
        self.sealed.update(path for path in covers if path not in behind)

    def existed(self, path: str) -> bool | None:
        """Whether the host had something at `path`, or None if there is no record."""
        if path in self.seen:
            return True
        folder, _, name = path.rpartition("/")
        return name in self.listings[folder][1] if folder in self.listings else None

    def was_swapped(self, path: str, folder: Entry) -> bool:
        """Whether the user moved this folder here, which leaves no trace on the files in it."""
        if path in self.listings:
            return folder.inode != self.listings[path][0]
        return folder.mtime_ns <= self.since_ns < folder.ctime_ns
