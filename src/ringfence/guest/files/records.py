"""The format of the record streams that carry files between host and guest. It does no I/O."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ringfence import safefs
from ringfence.guest.wire import NUMBER, ProtocolError

FILE, FOLDER, LINK = b"f", b"d", b"l"
TEXT = b"t"  # a file that keeps the mode it has, or gets the usual one
UNSEEN = b"u"  # something that is there, but is hidden from the sandbox
_KINDS = (FILE, FOLDER, LINK, TEXT, UNSEEN)
CHANGES = CREATE, WRITE, REMOVE, RENAME, CHMOD = "create", "write", "remove", "rename", "chmod"
MARK = "mark"  # in place of a change: every earlier change has been sent

MAX_NAME = 4096
MAX_DEPTH = safefs.MAX_DEPTH
MAX_ENTRIES = safefs.MAX_ENTRIES
MAX_LISTING = safefs.MAX_LISTING
MAX_WATCHED = 8192  # folders, in one watch
MAX_DETAIL = 1 << 16
CHUNK = 1 << 20
STAT = struct.Struct("<?IQd")  # whether it is a link, mode, size, mtime

# Error messages reach people, so the host repeats only these texts from a guest.
NOT_REGULAR = safefs.NOT_REGULAR
NO_ROOM = "It does not fit in the sandbox; raise `disk`"
TOO_BIG = "Too much to copy out at once; take less, or raise `disk`"
TOO_BIG_TO_READ = "Larger than the 256 MiB that `read` holds in memory; use `download`"
TOO_SPARSE = "Sparse files with over 2 GiB of holes; pack them inside with `tar --sparse`"
TOO_DEEP = safefs.TOO_DEEP
TOO_MANY = safefs.TOO_MANY
SHRANK = "It shrank while it was read"
MOUNTED = "It is or holds a hidden, protected or granted path"
CHANGES_LOST = "Changes came faster than they were read, and some were lost; watch again"
TOO_MANY_TO_WATCH = f"More than {MAX_WATCHED} folders to watch; watch a smaller tree"
NO_WATCHES_LEFT = "The host has no inotify watches left; stop some, or raise fs.inotify's limits"
NO_ATTRIBUTES = "This file system keeps no extended attributes; leave the metadata out"
REASONS = (
    NOT_REGULAR,
    NO_ROOM,
    TOO_BIG,
    TOO_BIG_TO_READ,
    TOO_SPARSE,
    TOO_DEEP,
    TOO_MANY,
    SHRANK,
    MOUNTED,
    CHANGES_LOST,
    TOO_MANY_TO_WATCH,
    NO_WATCHES_LEFT,
    NO_ATTRIBUTES,
)

_HEAD = struct.Struct("<cHHHqQ")


class Record(NamedTuple):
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

    def feed(self, data: bytes) -> Iterator[Record | memoryview]:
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
            if kind not in _KINDS or max(name_size, link_size) > MAX_NAME:
                raise ProtocolError("a damaged file record")
            middle = _HEAD.size + name_size
            if len(view) < middle + link_size:
                break
            name = os.fsdecode(bytes(view[_HEAD.size : middle]))
            link = os.fsdecode(bytes(view[middle : middle + link_size]))
            view = view[middle + link_size :]
            self._left = size if kind in (FILE, TEXT) else 0
            yield Record(kind, name, mode & 0o777, self._left, mtime, link)
        self._held = bytes(view)


class Detail(NamedTuple):
    """What is known of a file, or of a change to it. For a link, the numbers are its target's."""

    name: str = ""
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    owner: str = ""
    group: str = ""
    link: str = ""
    change: str = ""
    attributes: tuple[tuple[str, str], ...] = ()

    def pack(self) -> bytes:
        fields = [*self[:-1], *(part for pair in self.attributes for part in pair)]
        body = os.fsencode("\0".join(map(str, fields)))
        return NUMBER.pack(len(body)) + body


class DetailReader:
    """Turns a stream, split anywhere, into details."""

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, data: bytes) -> None:
        self._held += data

    def take(self) -> Detail | None:
        if len(self._held) < NUMBER.size:
            return None
        end = NUMBER.size + NUMBER.unpack_from(self._held)[0]
        if end > MAX_DETAIL:
            raise ProtocolError("an oversized description of a file")
        if len(self._held) < end:
            return None
        fields = self._held[NUMBER.size : end].decode(errors="replace").split("\0")
        del self._held[:end]
        try:
            name, *numbers, owner, group, link, change = fields[:8]
            mode, size, mtime_ns = (max(0, min(int(n[:20]), (1 << 63) - 1)) for n in numbers)
        except ValueError:
            raise ProtocolError("a damaged description of a file") from None
        pairs = tuple(zip(fields[8::2], fields[9::2]))  # noqa: B905
        return Detail(name, mode & 0xFFFF, size, mtime_ns, owner, group, link, change, pairs)
