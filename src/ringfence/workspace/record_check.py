"""Checks a tree of records that came from a sandbox or a snapshot. There is no I/O here."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator

from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.guest.files.records import Record
from ringfence.platform import portable
from ringfence.policy import Policy

# A workspace's own files don't count towards `disk`, and may well be larger.
_LEAST_LIMIT = 4 << 30
_NO_LIMIT = 1 << 62


def size_limit(policy: Policy) -> int:
    """The most bytes in one tree."""
    return _NO_LIMIT if policy.disk is None else max(policy.disk, _LEAST_LIMIT)


def is_relative(name: str) -> bool:
    """Whether `name` stays beneath the folder that it is joined to."""
    try:
        fits = len(os.fsencode(name)) <= records.MAX_NAME
    except UnicodeEncodeError:
        return False
    plain = "\0" not in name and portable.is_plain(name)
    return fits and plain and {"", ".", ".."}.isdisjoint(name.split("/"))


class RecordChecker:
    """Checks that the top comes first, named "", and each folder right before its content.

    No name can then lead through a link or out of the top. A stream that breaks the rule raises
    `ProtocolError`. One that is only too large raises an `OSError` about `label`.
    """

    def __init__(self, limit: int, label: str) -> None:
        self._left = limit
        self._label = label
        self._reader = records.Reader()
        self._open: list[str] = []
        self._count = 0

    def feed(self, data: bytes) -> Iterator[Record | memoryview]:
        for item in self._reader.feed(data):
            if isinstance(item, Record):
                self.check(item)
            yield item

    def finish(self) -> None:
        if not (self._count and self._reader.at_boundary):
            raise wire.ProtocolError("a file that was cut short")

    def check(self, entry: Record) -> None:
        name = entry.name
        if self._count:
            self._check_place(entry)
        elif name or entry.kind not in (records.FILE, records.FOLDER):
            raise wire.ProtocolError(f"{name[:200]!r}, which was not asked for")
        self._count += 1
        self._left -= entry.size
        if self._left < 0:
            raise OSError(errno.EFBIG, records.TOO_BIG, self._label)
        if self._count > records.MAX_ENTRIES + 1:
            raise OSError(errno.E2BIG, records.TOO_MANY, self._label)
        if len(self._open) > records.MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, records.TOO_DEEP, self._label)
        if entry.kind == records.FOLDER:
            self._open.append(name)

    def _check_place(self, entry: Record) -> None:
        name, link = entry.name, entry.link
        if not is_relative(name):
            raise wire.ProtocolError(f"the name {name[:200]!r}, which leads outside")
        del self._open[name.count("/") + 1 :]
        if self._open[-1:] != [name.rpartition("/")[0]]:
            raise wire.ProtocolError(f"{name[:200]!r}, which is behind a link or in no folder")
        if entry.kind == records.TEXT or (
            entry.kind == records.LINK and (not link or "\0" in link)
        ):
            raise wire.ProtocolError(f"a damaged entry for {name[:200]!r}")
