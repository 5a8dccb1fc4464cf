"""A tree of files as a stream of records, for moving it in or out. There is no I/O here."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ringfence.guest.wire import ProtocolError

FILE, FOLDER, LINK = b"f", b"d", b"l"
MAX_NAME = 4096
CHUNK = 1 << 20
_HEAD = struct.Struct("<cHHHqQ")


class Entry(NamedTuple):
    """A record's head. For a file, `size` bytes follow it."""

    kind: bytes
    name: str
    mode: int = 0o644
    size: int = 0
    mtime_ns: int = 0
    link: str = ""

    def pack(self) -> bytes:
        name, link = os.fsencode(self.name), os.fsencode(self.link)
        sizes = (len(name), len(link), self.mtime_ns, self.size)
        return _HEAD.pack(self.kind, self.mode & 0o777, *sizes) + name + link


class Reader:
    """Turns a stream, split anywhere, into entries, each followed by its content in pieces."""

    def __init__(self) -> None:
        self._held = b""
        self._left = 0

    @property
    def at_boundary(self) -> bool:
        return not self._held and not self._left

    def feed(self, data: bytes) -> Iterator[Entry | memoryview]:
        view = memoryview(self._held + data if self._held else data)
        self._held = b""
        while view:
            if self._left:
                piece, view = view[: self._left], view[self._left :]
                self._left -= len(piece)
                yield piece
                continue
            if len(view) < _HEAD.size:
                break
            kind, mode, name_size, link_size, mtime, size = _HEAD.unpack_from(view)
            if kind not in (FILE, FOLDER, LINK) or max(name_size, link_size) > MAX_NAME:
                raise ProtocolError("a damaged file record")
            middle = _HEAD.size + name_size
            if len(view) < middle + link_size:
                break
            name = os.fsdecode(bytes(view[_HEAD.size : middle]))
            link = os.fsdecode(bytes(view[middle : middle + link_size]))
            view = view[middle + link_size :]
            self._left = size if kind == FILE else 0
            yield Entry(kind, name, mode & 0o777, self._left, mtime, link)
        self._held = bytes(view)
