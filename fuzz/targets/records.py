"""File records: any split gives the same ones, and a tree that passes stays beneath its top."""

import contextlib
import posixpath

from fuzz import shapes
from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.guest.files.records import Detail, Record
from ringfence.workspace.record_check import RecordChecker

LIMIT = 1000
ITEMS = (
    Record(records.FOLDER, "", 0o755),
    Record(records.FOLDER, "d", 0o755),
    Record(records.FILE, "d/a", size=5, mtime_ns=10**18),
    b"hello",
    Record(records.LINK, "l", link=".."),
    Record(records.UNSEEN, "u"),
    Record(records.FILE, "lxa"),
)
TREE = b"".join(item.pack() if isinstance(item, Record) else item for item in ITEMS)


def seeds() -> list[bytes]:
    return [TREE, Detail("a", 0o644, 5, 7, "me", "us", attributes=(("k", "v"),)).pack() * 2]


def check(data: bytes) -> None:
    assert entries([data]) == entries(shapes.pieces(data))
    assert details([data]) == details(shapes.pieces(data))


def entries(parts: list[bytes]) -> list[tuple[Record, bytearray]]:
    """What a `RecordChecker` lets through."""
    tree, found = RecordChecker(LIMIT, "tree"), []
    with contextlib.suppress(wire.ProtocolError, OSError):
        for part in parts:
            for item in tree.feed(part):
                if isinstance(item, Record):
                    found.append((item, bytearray()))
                else:
                    found[-1][1].extend(item)
    folders = set()
    for entry, content in found:
        path = f"/top/{entry.name}".removesuffix("/")
        assert posixpath.normpath(path) == path and "\0" not in path
        assert posixpath.dirname(path) in folders or entry is found[0][0]
        assert entry.mode <= 0o777 and len(content) <= entry.size
        folders |= {path} if entry.kind == records.FOLDER else set()
    assert sum(entry.size for entry, _ in found) <= LIMIT
    return found


def details(parts: list[bytes]) -> tuple[list[object], bool]:
    def feed(part: bytes):
        reader.feed(part)
        for detail in iter(reader.take, None):
            assert all(0 <= number < 1 << 63 for number in detail[1:4])
            repr(detail).encode()
            yield detail

    reader = records.DetailReader()
    return shapes.drain(feed, parts, wire.ProtocolError)
