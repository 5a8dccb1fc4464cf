"""The store of pending sets: a locked folder for each workspace, in the state folder.

`pending` has the format of one set, and `quota` bounds the store.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import os
from collections.abc import Iterable, Iterator

from ringfence import state
from ringfence.errors import SandboxError
from ringfence.safefs.durable import sync_folder
from ringfence.workspace import history, ignored, links, pending, refs, report, worktrees
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.pending import MANIFEST, PendingSet, Summary
from ringfence.workspace.tree import identity


@contextlib.contextmanager
def locked(root: str, *, wait: bool = True) -> Iterator[str]:
    """Lock the folder of `root`'s sets against other changes and commits, and yield its path."""
    with _locked_folder(_sets_folder(root), wait) as sets_folder:
        yield sets_folder


def summaries(root: str | None = None, *, strict: bool = True) -> list[Summary]:
    """The sets of one workspace or of all, newest first. Without `strict`, skip damaged ones."""
    found = _by_folder(root, strict).values()
    return sorted(found, key=lambda summary: summary.created, reverse=True)


def follow(roots: Iterable[str]) -> None:
    """Reassign to each of `roots` the sets that were made for it before it was moved."""
    sets = _by_folder(None, strict=False)
    # Reversed, so that the first wins where one folder is mounted at two of the paths.
    places = {identity(root): root for root in reversed(list(roots))} if sets else {}
    for folder, summary in sets.items():
        root = places.get(summary.identity) if summary.identity else None
        if root and identity(summary.workspace) != summary.identity:
            _move(folder, root)
        elif folder != _folder(summary):  # Its move was cut short.
            _move(folder, summary.workspace)


def load(summary: Summary) -> PendingSet:
    try:
        kept = PendingSet.load(_folder(summary))
    except FileNotFoundError:
        raise SandboxError(f"the changes {summary.id} were just committed or discarded") from None
    # The workspace may have changed since, and an older release's sets were never checked.
    with contextlib.suppress(SandboxError), kept.open_host() as host:
        links.hold_back(kept.edits, host.root, lambda path: False)
        kept.edits = history.spare(kept.edits, host, kept.read, rewrites=False)
        if kept.has_copies and not kept.journal:
            kept.edits = history.reconcile_with_gc(kept.edits, host, kept.read)
        if kept.heads is None:
            since = Baseline(int(summary.created * 1e9), {})
            kept.heads = refs.known_branches(kept.edits, host, kept.read, since)
    return kept


@contextlib.contextmanager
def sides(kept: PendingSet) -> Iterator[report.Sides]:
    """The set beside its workspace as that is now."""
    with kept.open_host() as host:
        yield report.Sides(kept.edits, kept.protected_folders, kept.left_out, host, kept.read)


def discard(summary: Summary) -> None:
    """Delete a set. The caller holds the lock."""
    pending.remove(_folder(summary))


def discard_if_ignored(summary: Summary) -> bool:
    """Drop the set if the host's git ignores every file in it, and say whether it did."""
    with locked(summary.workspace, wait=False):
        kept = load(summary)
        files = [edit for edit in kept.edits if edit.kind]
        found = ignored.find(kept.edits, files, summary.workspace, kept.read)
        if kept.journal or len(found) < len(files):
            return False
        discard(summary)
    return True


def drop_repeats(kept: PendingSet) -> None:
    """Discard the sets equal to `kept`, so that repeating a command leaves only one.

    The caller holds the lock. `kept` must be final, and not a set that its owner may still
    replace.
    """

    def outcome(changes: PendingSet) -> list[object]:
        return [(e.path, e.new and e.new[:4], e.conflict, e.protected) for e in changes.edits]

    for other in summaries(kept.summary.workspace, strict=False):
        if other.id != kept.summary.id and other.changes == kept.summary.changes:
            with contextlib.suppress(SandboxError):
                if not other.interrupted and outcome(load(other)) == outcome(kept):
                    discard(other)


def sweep() -> None:
    """Remove what killed processes had staged for any workspace, and never saved."""
    for sets_folder in glob.glob(f"{glob.escape(state.state_folder('changes'))}/*"):
        with contextlib.suppress(BlockingIOError), _locked_folder(sets_folder, wait=False):
            pass  # Releasing the lock sweeps the folder.


def _by_folder(root: str | None, strict: bool) -> dict[str, Summary]:
    top = (
        glob.escape(_sets_folder(root))
        if root
        else f"{glob.escape(state.state_folder('changes'))}/*"
    )
    found = {}
    for folder in map(os.path.dirname, glob.glob(f"{top}/*/{MANIFEST}")):
        with contextlib.suppress(FileNotFoundError, *([] if strict else [SandboxError])):
            found[folder] = Summary.read(folder)
    return found


def _move(folder: str, root: str) -> None:
    old, name = os.path.split(folder)
    with contextlib.ExitStack() as locks:
        for sets_folder in sorted(
            {old, new := _sets_folder(root)}
        ):  # In one order, so none can deadlock.
            locks.enter_context(_locked_folder(sets_folder, wait=True))
        if os.path.exists(f"{folder}/{MANIFEST}"):
            pending.retarget(folder, root, worktrees.shared_folder(root))
            os.rename(folder, f"{new}/{name}")
            for changed in (os.path.dirname(new), new, old):
                sync_folder(changed)


@contextlib.contextmanager
def _locked_folder(sets_folder: str, wait: bool) -> Iterator[str]:
    while True:
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(sets_folder, 0o700)
            fd = os.open(sets_folder, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            state.state_folder("changes")
            continue
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if not os.fstat(fd).st_nlink:  # The last holder removed it.
                continue
            try:
                yield sets_folder
            finally:
                _sweep(sets_folder)
            return
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A forked child may share the descriptor.
            os.close(fd)


def _sweep(sets_folder: str) -> None:
    """Remove the sets that were never saved, and `sets_folder` if that empties it."""
    for name in os.listdir(sets_folder):
        if not os.path.exists(f"{sets_folder}/{name}/{MANIFEST}"):
            pending.remove(f"{sets_folder}/{name}")
    with contextlib.suppress(OSError):
        os.rmdir(sets_folder)


def _sets_folder(root: str) -> str:
    return f"{state.state_folder('changes')}/{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}"


def _folder(summary: Summary) -> str:
    return f"{_sets_folder(summary.workspace)}/{summary.id}"
