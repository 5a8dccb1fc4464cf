"""Handles protected files that a sandbox changed in folders that it writes directly.

The supervisor keeps those changes in a private layer. After each run, and as the sandbox closes,
the caller applies the harmless ones, stores the rest as a pending set, and names them in a
denial. What git changed in the checkout around the workspace is stored likewise, and none of it
is applied.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ringfence import loop, state, waiting
from ringfence.errors import Conflict, SandboxError
from ringfence.paths import within
from ringfence.plan import protected
from ringfence.result import Denial
from ringfence.sandbox.connection import Connection

if TYPE_CHECKING:
    from ringfence.workspace import Transaction
    from ringfence.workspace.pending import PendingSet
    from ringfence.workspace.private import Inheritance, PrivateChanges

T = TypeVar("T")

MAX_NAMED = 20  # for each folder and run
_MARK = "held"  # a file in the sets that later sandboxes start with
_HOW = "read it with `ringfence diff`, and apply it with `ringfence commit PATH`"


class HeldFiles:
    def __init__(self, connection: Connection, limit: int | None) -> None:
        self._connection, self._limit = connection, limit
        self._changes: PrivateChanges | None = None
        self._stamps: dict[str, object] = {}
        self._kept: dict[str, PendingSet] = {}
        self._named: set[str] = set()
        self._lock = waiting.Lock()
        self._checkout = connection.blueprint.held_checkout
        self._inherited: Inheritance | None = None

    async def inherit(self) -> None:
        """Have the first run start with what earlier sandboxes left held back in these folders."""
        folders = {*self._connection.blueprint.written_folders, *filter(None, [self._checkout])}

        def offer() -> None:
            from ringfence.workspace.private import Inheritance

            with contextlib.suppress(OSError, SandboxError):  # What is not taken stays pending.
                self._inherited = Inheritance(self._connection.blueprint.cwd, folders, ids)
                self._inherited.offer(self._open())

        if ids := _marked_sets(folders):
            await waiting.offload(offer, finish=True)

    def is_used(self) -> bool:
        """Whether a protected file has ever been changed. It doesn't block."""
        try:
            fd = self._open()
        except (OSError, SandboxError):
            return False
        try:
            return os.access("roots", os.F_OK, dir_fd=fd)
        finally:
            os.close(fd)

    async def settle(self, *, last: bool) -> list[Denial]:
        """Apply and keep what has changed since the call before. Returns the new denials."""
        if not self.is_used():
            return []
        async with self._lock:
            return await waiting.offload(lambda: self._settle(last), finish=True)

    async def use(self, folder: str, work: Callable[[Transaction], T]) -> T:
        """Do `work` with the changes to `folder`, and then bring its pending set up to date."""

        def run() -> T:
            with self._reader().transaction(self._open(), folder) as changes:
                outcome, kept = work(changes), self._kept.get(folder)
                is_inherited = folder in self._inherited_folders()
                if is_inherited or (kept and len(changes.changes()) != kept.summary.changes):
                    self._keep(folder, changes)
                return outcome

        async with self._lock:
            return await waiting.offload(run, finish=True)

    def _open(self) -> int:
        with loop.lock:
            if (
                self._connection.released
                or (fd := self._connection.box.open_private_layer()) is None
            ):
                raise SandboxError("the sandbox is closed")
            return fd

    def _reader(self) -> PrivateChanges:
        from ringfence.workspace.private import PrivateChanges

        if not self._changes:
            written = self._connection.blueprint.written_folders
            self._changes = PrivateChanges(written, self._limit, self._checkout, self._may_run)
        return self._changes

    def _may_run(self, path: str) -> bool:
        """Whether the host may execute the checkout's relative `path`."""
        return protected.covers(self._places, self._checkout or "", path)

    @functools.cached_property
    def _places(self) -> set[str]:
        """The checkout's protected paths that can't be recognised by name."""
        places = list(protected.places(self._checkout)) if self._checkout else []
        found = {*places, *map(os.path.realpath, places)}
        return {path for path in found if not protected.is_protected(path[1:])}

    def _inherited_folders(self) -> set[str]:
        if not self._inherited:
            return set()
        self._inherited.confirm(self._open())
        return self._inherited.folders()

    def _settle(self, last: bool) -> list[Denial]:
        from ringfence.workspace import store

        denials, folder = [], self._connection.blueprint.cwd
        try:
            stamps = self._reader().stamps(self._open())
            if stamps != self._stamps and len(stamps) > 1:
                self._reader().add_worktrees(self._open())
            emptied = self._inherited_folders() - stamps.keys()
            for folder in sorted(stamps.keys() | self._stamps.keys() | emptied):
                if stamps.get(folder) != self._stamps.get(folder) or folder in emptied:
                    with self._reader().transaction(self._open(), folder) as changes:
                        # Conflicting edits are stored with the others.
                        with contextlib.suppress(Conflict):
                            if folder != self._checkout:
                                changes.commit()
                        denials += self._keep(folder, changes)
            self._stamps = stamps
            self._note_staged()
        except (OSError, SandboxError) as error:
            fix = f"changes to its protected files could not be kept for review: {error}"
            denials.append(Denial("protected", folder, fix))
        for folder, kept in self._kept.items() if last else ():
            with contextlib.suppress(OSError, SandboxError), store.locked(folder):
                store.drop_repeats(store.load(kept.summary))
        return denials

    def _keep(self, folder: str, changes: Transaction) -> list[Denial]:
        """Replace the folder's pending set."""
        from ringfence.workspace import store
        from ringfence.workspace.staging import NO_ROOM

        kept, earlier = changes.keep(interim=True), self._kept.pop(folder, None)
        denials = self._denials(folder, kept) if kept else []
        for path, reason in sorted(changes.left_out.items())[:MAX_NAMED]:
            fix = f"the change could not be kept for review, since {reason}"
            denials.append(Denial("protected", os.path.normpath(f"{folder}/{path}"), fix))
        if kept and self._inherited and self._inherited.covers(kept):
            with store.locked(folder):
                store.discard(kept.summary)
        else:
            if kept:
                self._kept[folder] = kept
                self._mark(kept)
            if self._inherited:
                self._inherited.take_over(folder, is_whole=not changes.left_out)
        # Else it may hold what didn't fit.
        if earlier and NO_ROOM not in changes.left_out.values():
            with store.locked(folder):
                store.discard(earlier.summary)
        return denials

    def _mark(self, kept: PendingSet) -> None:
        from ringfence.workspace import store

        folder = kept.summary.workspace
        with contextlib.suppress(OSError, SandboxError), store.locked(folder):
            open(f"{kept.folder}/{_MARK}", "wb").close()
            if folder == self._checkout and not any(self._may_run(e.path) for e in kept.edits):
                now = store.load(kept.summary)
                now.protected_folders.append("")  # `ringfence commit .` then names them all.
                now.save()

    def _note_staged(self) -> None:
        from ringfence.workspace import private, store
        from ringfence.workspace.private import files_of

        for folder, kept in self._kept.items():
            with contextlib.suppress(OSError), store.locked(folder):
                private.record_staged(kept.folder, folder, files_of(kept.edits))
        if self._inherited:
            self._inherited.note_staged()

    def _denials(self, folder: str, kept: PendingSet) -> list[Denial]:
        """For the changes that this sandbox has made, and that have not been named yet."""
        given = self._inherited
        own = (e for e in kept.edits if e.kind and not (given and given.is_untouched(folder, e)))
        paths = sorted(f"{folder}/{edit.path}" for edit in own)
        new = [path for path in paths if path not in self._named][:MAX_NAMED]
        self._named.update(paths)
        why = "the host may execute this"
        if folder == self._checkout:
            why = "git changed this outside the workspace"
        fix = f"{why}, so the change is held back: {_HOW}"
        if folder != self._connection.blueprint.cwd:
            fix += f", in {folder}"
        return [Denial("protected", path, fix) for path in new]


def _marked_sets(folders: set[str]) -> set[str]:
    """The ids of the sets that were held back in, above or beneath `folders`. It is quick."""
    ids = set()
    for root in (state.state_root(), state.fallback_root()):
        if not os.path.isdir(root) or os.stat(root).st_uid != os.geteuid():
            continue
        for path in glob.glob(f"{glob.escape(root)}/changes/*/*/{_MARK}"):
            with (
                contextlib.suppress(OSError, ValueError, TypeError, KeyError),
                open(f"{os.path.dirname(path)}/manifest") as manifest,
            ):
                summary = json.loads(manifest.readline())
                if _is_near(summary["workspace"], summary.get("identity"), folders):
                    ids.add(summary["id"])
    return ids


def _is_near(theirs: str, known_as: str | None, folders: set[str]) -> bool:
    if any(within(theirs, ours) or within(ours, theirs) for ours in folders):
        return True
    if not known_as or os.path.isdir(theirs):
        return False
    from ringfence.workspace.tree import identity

    return known_as in map(identity, folders)  # The project was moved.
