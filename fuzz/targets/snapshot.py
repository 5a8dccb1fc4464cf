"""Snapshots: a file is refused by name, or gives a safe tree that can be saved and read again."""

import gzip
import io
import tarfile

from fuzz.targets import records as trees
from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.guest.files.records import Record
from ringfence.safefs.listing import Listing
from ringfence.workspace import archive
from ringfence.workspace.archive import Origin

_BLOCK = tarfile.BLOCKSIZE


def seeds() -> list[bytes]:
    origin = Origin("/project", 5, {"": Listing(7, 5, frozenset({"a"}))}, {"a": None})
    odd = [trees.ITEMS[0], Record(records.LINK, "é" * 60, link="\udcff" * 120)]
    files = [_write(trees.ITEMS, origin), _write(odd, None)]
    return [*files, *map(gzip.decompress, files)]


def check(data: bytes) -> None:
    origins = []
    try:
        items = list(archive.read(io.BytesIO(_zipped(data)), origins.append))
    except (archive.Unreadable, wire.ProtocolError):
        return
    stream = b"".join(item.pack() if isinstance(item, Record) else item for item in items)
    passed = trees.entries([stream])
    kept = [part for entry, content in passed for part in (entry, bytes(content)) if part]
    assert list(archive.read(io.BytesIO(_write(kept, None)), origins.append)) == kept


def _write(items, origin) -> bytes:
    writer = archive.Writer(file := io.BytesIO(), origin)
    for item in items:
        writer.add(item)
    writer.finish()
    writer.close()
    return file.getvalue()


def _zipped(data: bytes) -> bytes:
    """Checksums would turn nearly every mutation away, so a bare tar gets them put right."""
    if data.startswith(b"\x1f\x8b"):
        return data
    tar = bytearray(data)
    for start in range(0, len(tar) - _BLOCK + 1, _BLOCK):
        if tar[start + 257 : start + 262] == b"ustar":
            tar[start + 148 : start + 156] = b" " * 8
            tar[start + 148 : start + 155] = b"%06o\0" % sum(tar[start : start + _BLOCK])
    return gzip.compress(tar, 0)
