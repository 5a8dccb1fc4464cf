"""The snapshot format: a gzipped PAX tar. Every later ringfence must read what this one writes.

The first member, `ringfence-snapshot`, holds the version and a newline, then perhaps an `Origin`
as JSON. The rest lie beneath `workspace/`, each folder right before its content. A path that was
hidden from the sandbox is an empty file whose `comment` record is `ringfence: unseen`.
"""

from __future__ import annotations

import gzip
import json
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from ringfence.guest.files import records
from ringfence.guest.files.records import Record
from ringfence.guest.wire import ProtocolError
from ringfence.safefs.listing import Listing

MAX_ORIGIN = 64 << 20  # as JSON
VERSION = 1
_MARK = "ringfence-snapshot"
_TOP = "workspace"
_UNSEEN = "ringfence: unseen"
_BLOCK = tarfile.BLOCKSIZE
_MAX_RECORDS = 4 * records.MAX_NAME
_MAX_PADDING = 1 << 20
_MAX_MARK = MAX_ORIGIN + _BLOCK
_TYPES = {
    records.FILE: tarfile.REGTYPE,
    records.FOLDER: tarfile.DIRTYPE,
    records.LINK: tarfile.SYMTYPE,
}
_KINDS = {code: kind for kind, code in _TYPES.items()}


Agreed = Mapping[str, tuple[str, int, int, str] | None]
"""By path, the kind, mode, size and content that both sides last had, or None for nothing."""


class Origin(NamedTuple):
    """The host's folder that a workspace came from. A restored sandbox finds conflicts by it.

    `listings` are the folders of `root` at `since_ns`. `agreed` has the commits made since.
    """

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
        """Past `MAX_ORIGIN` only root and time are kept; what those can't verify is a conflict."""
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
        return (text if len(text) <= MAX_ORIGIN else json.dumps(least)).encode()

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


class Unreadable(Exception):
    """A bad snapshot file. The message is meant to follow the file's name: "... is cut short"."""


class Writer:
    def __init__(self, file: BinaryIO, origin: Origin | None) -> None:
        self._output = gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0)
        self._padding = 0
        mark = b"%d\n" % VERSION
        if origin:
            mark += origin.encode() + b"\n"
        self._begin(_MARK, Record(records.FILE, "", size=len(mark)))
        self._output.write(mark)

    def add(self, item: Record | memoryview) -> None:
        if isinstance(item, Record):
            self._begin(f"{_TOP}/{item.name}", item)
        else:
            self._output.write(item)

    def finish(self) -> None:
        self._output.write(bytes(self._padding + 2 * _BLOCK))

    def close(self) -> None:
        self._output.close()

    def _begin(self, name: str, entry: Record) -> None:
        member = tarfile.TarInfo(_portable(name))
        member.type = _TYPES.get(entry.kind, tarfile.REGTYPE)
        member.mode, member.size, member.linkname = entry.mode, entry.size, _portable(entry.link)
        if entry.kind == records.UNSEEN:
            member.pax_headers = {"comment": _UNSEEN}
        elif entry.mtime_ns > 0:
            member.pax_headers = {"mtime": "{}.{:09}".format(*divmod(entry.mtime_ns, 10**9))}
        head = member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        self._output.write(bytes(self._padding) + head)
        self._padding = -entry.size % _BLOCK


def _portable(name: str) -> str:
    return os.fsencode(name).decode(errors="surrogateescape")


def _local(name: str) -> str:
    return os.fsdecode(name.encode(errors="surrogateescape"))


def read(file: BinaryIO, on_origin: Callable[[Origin], object]) -> Iterator[Record | bytes]:
    """Each entry, then its content. The names are unchecked: pass them to a `RecordChecker`.

    `tarfile` parses only single blocks here, since its reader holds headers of any size in memory.
    """
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as source:
            if origin := _read_mark(source):
                on_origin(Origin.decode(origin))
            while member := _member(source):
                top, _, name = member.name.partition("/")
                if top != _TOP:
                    raise ProtocolError(f"the name {member.name[:200]!r}, which leads outside")
                yield member._replace(name=name)
                for start in range(0, member.size, records.CHUNK):
                    yield _take(source, min(records.CHUNK, member.size - start))
                _take(source, -member.size % _BLOCK)
            # Only reading to the end verifies the checksum.
            if len(rest := source.read(_MAX_PADDING)) == _MAX_PADDING or any(rest):
                raise ValueError("there is more after its end")
    except EOFError:
        raise Unreadable("is cut short") from None
    except (gzip.BadGzipFile, zlib.error, tarfile.HeaderError, ValueError) as error:
        raise Unreadable(f"is corrupt ({error})") from None


def _read_mark(source: gzip.GzipFile) -> bytes:
    """Check the version, and return what follows it."""
    try:
        mark = _member(source)
    except (gzip.BadGzipFile, tarfile.HeaderError, ProtocolError):
        mark = None
    if mark is None or mark.name != _MARK or not 0 < mark.size <= _MAX_MARK:
        raise Unreadable("is not a ringfence snapshot, or is corrupt")
    first, _, rest = _take(source, mark.size + -mark.size % _BLOCK)[: mark.size].partition(b"\n")
    if (version := int(first[:20])) > VERSION:
        raise Unreadable(
            f"has format version {version}, newer than the {VERSION} known here; upgrade ringfence"
        )
    return rest


def _take(source: gzip.GzipFile, size: int) -> bytes:
    if len(data := source.read(size)) < size:
        raise EOFError
    return data


def _member(source: gzip.GzipFile) -> Record | None:
    if not any(block := _take(source, _BLOCK)):
        return None
    head, extra = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape"), {}
    if head.type == tarfile.XHDTYPE:
        if not 0 <= head.size <= _MAX_RECORDS:
            raise ValueError("a header is too long")
        extra = _records(_take(source, head.size + -head.size % _BLOCK)[: head.size])
        head = tarfile.TarInfo.frombuf(_take(source, _BLOCK), "utf-8", "surrogateescape")
    name = _local(extra.get("path", head.name)).removesuffix("/")
    link = _local(extra.get("linkpath", head.linkname))
    if head.type not in _KINDS:
        raise ProtocolError(f"{name[:200]!r}, which is no file, folder or symbolic link")
    kind = records.UNSEEN if extra.get("comment") == _UNSEEN else _KINDS[head.type]
    size = int(extra.get("size", head.size))
    if size < 0 or (size and kind != records.FILE) or len(os.fsencode(link)) > records.MAX_NAME:
        raise ValueError(f"the header of {name[:200]!r} is impossible")
    time = re.fullmatch(r"([0-9]{1,10})(?:\.([0-9]*))?", extra.get("mtime", str(head.mtime)))
    mtime_ns = int(time[1] + (time[2] or "").ljust(9, "0")[:9]) if time else 0
    return Record(kind, name, head.mode & 0o777, size, min(mtime_ns, (1 << 63) - 1), link)


def _records(data: bytes) -> dict[str, str]:
    """Parse a PAX header, in which each record is `LENGTH KEY=VALUE` and a newline."""
    found = {}
    while data:
        digits = data[:8].partition(b" ")[0]
        if not (digits.isdigit() and len(digits) + 2 < int(digits) <= len(data)):
            raise ValueError("a header is damaged")
        record, data = data[len(digits) + 1 : int(digits) - 1], data[int(digits) :]
        key, _, value = record.decode(errors="surrogateescape").partition("=")
        found[key] = value
    return found
