"""The pending sets of every workspace, bounded in count and bytes."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import os
from collections.abc import Iterator

from ringfence import state
from ringfence.changes import pending
from ringfence.changes.pending import MANIFEST, PendingSet, Summary
from ringfence.errors import SandboxError

MAX_SETS = 20
MAX_BYTES = 1 << 30


@contextlib.contextmanager
def locked(root: str, *, wait: bool = True) -> Iterator[str]:
    """Give the folder of `root`'s sets, which nobody else may change or commit meanwhile."""
    with _locked_shelf(_shelf(root), wait) as shelf:
        yield shelf


def summaries(root: str | None = None, *, strict: bool = True) -> list[Summary]:
    """The sets of one workspace or of all, newest first. Unless `strict`, the legible ones."""
    top = glob.escape(_shelf(root)) if root else f"{glob.escape(state.state_folder('changes'))}/*"
    found = []
    for manifest in glob.glob(f"{top}/*/{MANIFEST}"):
        with contextlib.suppress(FileNotFoundError, *([] if strict else [SandboxError])):
            found.append(Summary.read(os.path.dirname(manifest)))
    return sorted(found, key=lambda summary: summary.created, reverse=True)


def load(summary: Summary) -> PendingSet:
    try:
        return PendingSet.load(_folder(summary))
    except FileNotFoundError:
        raise SandboxError(f"the changes {summary.id} were just committed or discarded") from None


def discard(summary: Summary) -> None:
    """The caller holds the lock."""
    pending.remove(_folder(summary))


def drop_repeats(kept: PendingSet) -> None:
    """Running one command again and again leaves one set. The caller holds the lock."""

    def outcome(changes: PendingSet) -> list[object]:
        return [(edit.path, edit.new and edit.new[:4]) for edit in changes.edits]

    for other in summaries(kept.summary.workspace, strict=False):
        if other.id != kept.summary.id and other.changes == kept.summary.changes:
            with contextlib.suppress(SandboxError):
                if not other.interrupted and outcome(load(other)) == outcome(kept):
                    discard(other)


def trim() -> list[Summary]:
    """Drop and return the oldest sets beyond the bounds; never the newest, nor a journal."""
    for shelf in glob.glob(f"{glob.escape(state.state_folder('changes'))}/*"):
        with contextlib.suppress(BlockingIOError), _locked_shelf(shelf, wait=False):
            pass  # Taking the lock sweeps.
    sets, dropped = summaries(strict=False), list[Summary]()
    count, size = len(sets), sum(summary.size for summary in sets)
    for summary in reversed(sets[1:]):
        if count <= MAX_SETS and size <= MAX_BYTES:
            break
        with contextlib.suppress(OSError), locked(summary.workspace, wait=False):
            if not Summary.read(_folder(summary)).interrupted:
                discard(summary)
                dropped.append(summary)
                count, size = count - 1, size - summary.size
    return dropped


@contextlib.contextmanager
def _locked_shelf(shelf: str, wait: bool) -> Iterator[str]:
    while True:
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(shelf, 0o700)
            fd = os.open(shelf, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            state.state_folder("changes")
            continue
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if not os.fstat(fd).st_nlink:  # The last holder removed it.
                continue
            try:
                yield shelf
            finally:
                _sweep(shelf)
            return
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A fork of ours may share the descriptor.
            os.close(fd)


def _sweep(shelf: str) -> None:
    """Remove the sets that were never saved, and the shelf if that empties it."""
    for name in os.listdir(shelf):
        if not os.path.exists(f"{shelf}/{name}/{MANIFEST}"):
            pending.remove(f"{shelf}/{name}")
    with contextlib.suppress(OSError):
        os.rmdir(shelf)


def _shelf(root: str) -> str:
    return f"{state.state_folder('changes')}/{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}"


def _folder(summary: Summary) -> str:
    return f"{_shelf(summary.workspace)}/{summary.id}"
