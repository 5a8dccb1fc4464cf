"""Copies new files from a layer into a pending set, where the sandbox can't change them.

Small files go first, and one that can't be copied is left out with its reason.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable

from ringfence.errors import SandboxError
from ringfence.safefs.durable import Batch
from ringfence.safefs.tree import FILE, Unreadable, Vanished, copy
from ringfence.workspace import dependents
from ringfence.workspace.edits import GIT, Edit
from ringfence.workspace.layer import UNREADABLE, Allowance
from ringfence.workspace.pending import FULL, PendingSet
from ringfence.workspace.tree import WorkspaceTree, digest

NO_ROOM = "the state folder has no room for it"
_BLOCK, _SMALL = 4096, 1 << 20
_WORTH_A_DIGEST = 4 << 20  # For a larger file of the host's, only its stamp detects an edit.


class Stager:
    """Fills `changes`. With no `layer`, each new file is in its edit's `data`.

    A file that goes while it is read raises `Vanished`, unless this is the `last_try`.
    """

    def __init__(
        self,
        changes: PendingSet,
        layer: WorkspaceTree | None,
        host: WorkspaceTree,
        allowance: Allowance,
        *,
        last_try: bool,
    ) -> None:
        self._changes, self._layer, self._host = changes, layer, host
        self._allowance, self._last_try = allowance, last_try
        self._too_large = float("inf")  # the least size for which there was no room
        allowance.renew()

    def stage(self, edits: list[Edit], *, must_fit: bool, sync: bool = True) -> dict[str, str]:
        """Copy the files of `edits`, and return the reason for each that failed.

        With `must_fit`, a full state folder raises its `OSError` instead.
        """
        failed: dict[str, str] = {}
        with Batch(sum(map(has_file, edits))) as batch:
            for edit in by_priority(edits):
                try:
                    if reason := self._try(edit, batch if sync else None):
                        failed[edit.path] = reason
                except OSError as error:
                    if error.errno not in FULL or must_fit:
                        raise
                    self._too_large = min(self._too_large, edit.new.size if edit.new else 0)
                    failed[edit.path] = NO_ROOM
                if edit.path in failed and self._changes.has_copies:
                    self._changes.drop_copies([edit])
        return failed

    def keep(self, edits: list[Edit]) -> None:
        """Save all of `edits` that there is room for. Raises `OSError` if there is none at all."""
        changes, giving_way = self._changes, 1
        changes.edits, failed = edits, self.stage(edits, must_fit=False)
        while True:
            kept = dependents.withhold(changes.edits, failed, self._layer, self._host)
            paths = {edit.path for edit in kept}
            changes.drop_copies([e for e in changes.edits if has_file(e) and e.path not in paths])
            changes.edits = kept
            changes.left_out |= failed
            try:
                return changes.save()
            except OSError as error:
                files = by_priority(filter(has_file, kept))
                if error.errno not in FULL or not files:
                    raise
            # Drop the files of lowest priority until the manifest fits.
            failed = {edit.path: NO_ROOM for edit in files[-giving_way:]}
            giving_way *= 2

    def _try(self, edit: Edit, batch: Batch | None) -> str:
        try:
            self._note_old(edit)
            return self._take_new(edit, batch) if has_file(edit) else ""
        except Vanished:
            if not self._last_try:
                raise
            return "it keeps changing"
        except Unreadable:
            return UNREADABLE
        except OSError as error:
            if error.errno not in (errno.EFBIG, errno.EIO):
                raise
            return f"it could not be copied ({error.strerror})"

    def _note_old(self, edit: Edit) -> None:
        """Record what the edit is to replace, for a commit that comes later."""
        old = edit.old
        if old and old.kind == FILE and not edit.conflict and old.size <= _WORTH_A_DIGEST:
            with contextlib.suppress(Vanished, Unreadable):  # Its stamp is then compared instead.
                edit.old = self._host.identify(edit.path, old)
            if (now := self._host.look(edit.path)) is None or now.stamp != old.stamp:
                if not self._last_try:
                    raise Vanished(edit.path)
                edit.conflict = True

    def _take_new(self, edit: Edit, batch: Batch | None) -> str:
        assert edit.new
        if edit.new.size >= self._too_large:
            return NO_ROOM
        if edit.data is not None:
            if self._changes.has_copies:
                with open(self._changes.blob(edit.path), "xb") as file:
                    file.write(edit.data)
                    file.flush()
                    if batch:
                        batch.add(file.fileno())
            return ""
        assert self._layer
        with self._layer.file(edit.path) as (source, now):
            try:
                self._allowance.spend(edit.path, now.size)
            except SandboxError:
                return f"it grew too large while it was copied; {self._allowance.advice}"
            if not self._changes.has_copies:
                edit.new = now._replace(content=digest(source, now.size, edit.path))
                return ""
            fd = os.open(self._changes.blob(edit.path), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                size = copy(source, fd, now.size)
                edit.new = now._replace(size=size, content=digest(fd, size, edit.path))
                if batch:
                    batch.add(fd)
            finally:
                os.close(fd)
        return ""


def has_file(edit: Edit) -> bool:
    return edit.new is not None and edit.new.kind == FILE


def by_priority(edits: Iterable[Edit]) -> list[Edit]:
    """Small files first, and among those the user's own before git's."""

    def rank(edit: Edit) -> tuple[bool, bool, int]:
        # Sizes are rounded to blocks: files of one rank keep their order, and are read folder by
        # folder.
        size = edit.new.size if edit.new else 0
        return size > _SMALL, size <= _SMALL and f"/{GIT}/" in f"/{edit.path}", size // _BLOCK

    return sorted(edits, key=rank)
