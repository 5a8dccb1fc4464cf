"""Keeps the paths that a framework calls ephemeral out of a stored snapshot."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path, PurePosixPath
from typing import IO, cast

from ringfence.guest.files.records import Entry
from ringfence.sandbox.files import archive
from ringfence.sandbox.files.origin import Origin


def without(snapshot: Path, skipped: set[PurePosixPath]) -> IO[bytes]:
    """A copy of a snapshot that lacks all at and beneath `skipped`."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    origins: list[Origin] = []
    with snapshot.open("rb") as file:
        items = archive.read(file, origins.append)
        top = cast(Entry, next(items))
        with contextlib.closing(archive.Writer(copy, origins[0] if origins else None)) as writer:
            writer.add(top)
            keep = True
            for item in items:
                if isinstance(item, Entry):
                    keep = not any(map(PurePosixPath(item.name).is_relative_to, skipped))
                if keep:
                    writer.add(item if isinstance(item, Entry) else memoryview(item))
            writer.finish()
    copy.seek(0)
    return copy
