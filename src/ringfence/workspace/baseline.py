"""What is known of the host's folder as the sandbox found it, or as a commit left it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ringfence.safefs.listing import Listing
from ringfence.safefs.tree import FileState, join
from ringfence.workspace.edits import Edit, parents

NO_FOLDER = Listing(-1, 0, frozenset())
"""Stands for the listing of a path at which the host had no folder."""


class Baseline:
    """`listings` are the host's folders at `since_ns`. A file that is deleted leaves no time to
    go by, and nor do the files of a folder that is moved, so both are told from these.

    `inherited` is what `agreements` gave in an earlier layer over the same folder.
    """

    def __init__(
        self,
        since_ns: int,
        listings: Mapping[str, Listing],
        inherited: Mapping[str, tuple[str, int, int, str] | None] | None = None,
    ) -> None:
        self.since_ns = since_ns
        self.listings = listings
        # Folders that `listings` lacks, read later while their ctime still vouched for them.
        self.learned: dict[str, Listing] = {}
        # By folder and name, what both sides last had. This outranks the times of files.
        self.agreed: dict[str, dict[str, FileState | None]] = {}
        self.seen: set[str] = set()  # paths that the host has had
        # Folders that the sandbox removed and the host has caught up with. The sandbox never sees
        # into them again, so what appears there later is the user's, and no deletion.
        self.sealed: set[str] = set()
        # It says nothing of a path that this layer leaves alone.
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
        """The layer has come to decide what is at `path`."""
        if path in self._inherited:
            row = self._inherited.pop(path)
            self.agree(path, FileState(*row) if row else None)

    def agree(self, path: str, entry: FileState | None) -> None:
        folder, _, name = path.rpartition("/")
        self.agreed.setdefault(folder, {})[name] = entry

    def seal(self, covers: Iterable[str], pending: Iterable[Edit]) -> None:
        behind = {above for edit in pending if edit.old for above in parents(edit.path)}
        self.sealed.update(path for path in covers if path not in behind)

    def listing(self, path: str, parent: Listing | None) -> Listing | None:
        """What the host had in the folder `path`, or None if there is no record."""
        if known := self.listings.get(path) or self.learned.get(path):
            return known
        name = path.rpartition("/")[2]
        if parent is None or (name in parent.names and name in parent.folders):
            return None
        return NO_FOLDER
