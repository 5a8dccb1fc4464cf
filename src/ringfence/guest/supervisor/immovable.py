"""The hidden paths, and the grants within other grants, which have to stay where they are.

On `native`, mounts hold them in an overlay, and this only says why a call fails. In a copy of the
workspace each is a stand-in, and nothing else keeps a program from moving or replacing it.
"""

from __future__ import annotations

import errno
import os
from typing import NamedTuple

from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.view import below, upwards

_MOST_NOTED = 4096  # bytes


class _Place(NamedTuple):
    is_hidden: bool
    in_overlay: bool


class Immovable:
    def __init__(self, places: dict[bytes, tuple[bool, bool]]) -> None:
        """`places` are by shown path."""
        self._places = {path: _Place(*place) for path, place in places.items()}
        held = (path for path, place in self._places.items() if place.in_overlay)
        self.names = {os.path.basename(each) for path in held for each in upwards(path)}
        """The last names of those in an overlay, and of the folders above them."""

    def hides(self, shown: bytes) -> bool:
        """Whether `shown` is, or is in, a hidden path of an overlay."""
        places = (self._places[path] for path in upwards(shown) if path in self._places)
        return all(next(places, (False,)))

    def note(self, shown: bytes) -> bytes:
        """The note for a refusal to move, replace or remove `shown`, if one of these is why."""
        if not (paths := [path for path in self._places if below(path, shown)]):
            return b"H" + shown if self.hides(shown) else b""
        text = b"\0".join(paths)
        if len(text) > _MOST_NOTED:
            text = text[:_MOST_NOTED].rpartition(b"\0")[0]
        return (b"F" if self._places[paths[0]].in_overlay else b"f") + text

    def check_move(self, call: Call, shown: bytes) -> None:
        """Refuse to move what is, or holds, one of these in an overlay."""
        if os.path.basename(shown) in self.names and (note := self.note(shown))[:1] == b"F":
            call.note = note
            raise failure(errno.EBUSY)
