"""The host's folder that a workspace came from, and its JSON form in a snapshot.

A restored sandbox judges conflicts against this record, as the sandbox that was saved would have.
"""

from __future__ import annotations

import json
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from ringfence.safefs.listing import Listing

MAX_SIZE = 64 << 20  # as JSON

Agreed = Mapping[str, tuple[str, int, int, str] | None]
"""By path, the kind, mode, size and content that both sides last had, or None for nothing."""


class Origin(NamedTuple):
    """`listings` are the folders of `root` at `since_ns`. `agreed` has the commits made since."""

    root: str
    since_ns: int
    listings: Mapping[str, Listing]
    agreed: Agreed

    def without(self, hidden: Container[str]) -> Origin:
        """Drop the listings of the folders at those real paths, and of all beneath them."""
        kept: dict[str, Listing] = {}
        for path, listing in self.listings.items():  # Parents come first.
            if not path or (
                path.rpartition("/")[0] in kept and f"{self.root}/{path}" not in hidden
            ):
                kept[path] = listing
        return self._replace(listings=kept)

    def encode(self) -> bytes:
        """Above `MAX_SIZE` only the time is kept, and what that can't verify is a conflict."""
        listings = self.listings
        below = (
            f"{path}/{name}" if path else name
            for path, listing in listings.items()
            for name in listing.folders
        )
        least = {"root": self.root, "since_ns": self.since_ns, "listings": {}}
        whole = least | {
            "listings": {path: (each.inode, sorted(each.names)) for path, each in listings.items()},
            "unlisted": [path for path in below if path not in listings],
            "agreed": self.agreed,
        }
        text = json.dumps(whole, separators=(",", ":"))
        return (text if len(text) <= MAX_SIZE else json.dumps(least)).encode()

    @classmethod
    def decode(cls, text: bytes) -> Origin:
        """Raises `ValueError`. The text is untrusted."""
        try:
            found = json.loads(text)
            agreed = {
                path: (str(row[0]), int(row[1]), int(row[2]), str(row[3])) if row else None
                for path, row in found.get("agreed", {}).items()
            }
            return cls(found["root"], int(found["since_ns"]), _listings(found), agreed)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            raise ValueError("its origin is damaged") from None


def _listings(found: dict[str, Any]) -> dict[str, Listing]:
    below: dict[str, list[str]] = {}
    for path in filter(None, (*found["listings"], *found.get("unlisted", ()))):
        folder, _, name = path.rpartition("/")
        below.setdefault(folder, []).append(name)
    # With no `unlisted`, only the top was listed, and any name may have been a folder.
    is_whole = "unlisted" in found
    return {
        path: Listing(
            int(inode), 0, frozenset(names), tuple(below.get(path, ()) if is_whole else names)
        )
        for path, (inode, names) in found["listings"].items()
    }
