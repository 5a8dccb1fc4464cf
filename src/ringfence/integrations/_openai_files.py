"""The host-side file work of the OpenAI Agents adapter.

The SDK opens host files itself to copy them in, so the adapter needs to know which ones `hide`
covers. The SDK also marks some paths as ephemeral, and those must not be in a stored snapshot.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, cast

from ringfence.guest.files.records import Record
from ringfence.paths import within
from ringfence.plan.access import match_hidden
from ringfence.policy import Policy
from ringfence.workspace import archive
from ringfence.workspace.archive import Origin

HiddenFiles = dict[tuple[int, int], str]  # paths, by device and inode


def hidden_files(policy: Policy, sources: Iterable[str]) -> HiddenFiles:
    """The files in `sources` that `hide` covers. Relative entries apply from each source folder."""
    roots = set(map(os.path.realpath, sources))
    workspace = policy.workspace and os.path.realpath(policy.workspace)
    hidden = {path for top in {workspace, *roots} for path in match_hidden(policy, top)}
    tops = {path for path in hidden if any(within(path, root) for root in roots)}
    tops |= {root for root in roots if any(within(root, path) for path in hidden)}
    found: HiddenFiles = {}
    for path in (path for top in tops for path in _tree(top)):
        with contextlib.suppress(OSError):  # The file was removed meanwhile.
            info = os.lstat(path)
            found[info.st_dev, info.st_ino] = path
    return found


def _tree(top: str) -> Iterator[str]:
    yield top
    for folder, _, names in os.walk(top):
        yield from (os.path.join(folder, name) for name in names)


def snapshot_without(snapshot: Path, skipped: set[PurePosixPath]) -> IO[bytes]:
    """A copy of a snapshot that lacks all at and beneath `skipped`."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    origins: list[Origin] = []
    with snapshot.open("rb") as file:
        items = archive.read(file, origins.append)
        top = cast(Record, next(items))
        with contextlib.closing(archive.Writer(copy, origins[0] if origins else None)) as writer:
            writer.add(top)
            keep = True
            for item in items:
                if isinstance(item, Record):
                    keep = not any(map(PurePosixPath(item.name).is_relative_to, skipped))
                if keep:
                    writer.add(item if isinstance(item, Record) else memoryview(item))
            writer.finish()
    copy.seek(0)
    return copy
