"""Protected files that a sandbox changed in folders that it writes directly.

The supervisor keeps them in a private layer. After each run, and as the sandbox closes, the
harmless ones are applied, and the rest are kept as a pending set and named in a denial.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ringfence.errors import Conflict, SandboxError
from ringfence.result import Denial
from ringfence.sandbox import loop, waiting
from ringfence.sandbox.link import Link

if TYPE_CHECKING:
    from ringfence.changes import Transaction
    from ringfence.changes.pending import Summary
    from ringfence.changes.private import PrivateChanges

T = TypeVar("T")

MAX_NAMED = 20  # for each folder and run


class HeldFiles:
    def __init__(self, link: Link, limit: int | None) -> None:
        self._link, self._limit = link, limit
        self._changes: PrivateChanges | None = None
        self._stamps: dict[str, object] = {}
        self._kept: dict[str, Summary] = {}
        self._named: set[str] = set()
        self._turn = waiting.Turns()

    def is_used(self) -> bool:
        """Whether a protected file has ever been changed. It is quick."""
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
        async with self._turn:
            return await waiting.offload(lambda: self._settle(last), finish=True)

    async def use(self, folder: str, work: Callable[[Transaction], T]) -> T:
        """Do `work` with the changes to `folder`, and then bring its pending set up to date."""

        def run() -> T:
            with self._reader().transaction(self._open(), folder) as changes:
                outcome = work(changes)
                if folder in self._kept and len(changes.changes()) != self._kept[folder].changes:
                    self._keep(folder, changes)
                return outcome

        async with self._turn:
            return await waiting.offload(run, finish=True)

    def _open(self) -> int:
        with loop.lock:
            if self._link.released or (fd := self._link.box.open_private_layer()) is None:
                raise SandboxError("the sandbox is closed")
            return fd

    def _reader(self) -> PrivateChanges:
        from ringfence.changes.private import PrivateChanges

        written = self._link.blueprint.written_folders
        self._changes = self._changes or PrivateChanges(written, self._limit)
        return self._changes

    def _settle(self, last: bool) -> list[Denial]:
        from ringfence.changes import store

        denials, folder = [], self._link.blueprint.cwd
        try:
            stamps = self._reader().stamps(self._open())
            if stamps != self._stamps and len(stamps) > 1:
                self._reader().add_worktrees(self._open())
            for folder in sorted(stamps.keys() | self._stamps.keys()):
                if stamps.get(folder) != self._stamps.get(folder):
                    with self._reader().transaction(self._open(), folder) as changes:
                        with contextlib.suppress(Conflict):  # Those then wait with the others.
                            changes.commit()
                        denials += self._keep(folder, changes)
            self._stamps = stamps
        except (OSError, SandboxError) as error:
            fix = f"changes to its protected files could not be kept for review: {error}"
            denials.append(Denial("protected", folder, fix))
        for folder, summary in self._kept.items() if last else ():
            with contextlib.suppress(OSError, SandboxError), store.locked(folder):
                store.drop_repeats(store.load(summary))
        return denials

    def _keep(self, folder: str, changes: Transaction) -> list[Denial]:
        """Replace the folder's pending set."""
        from ringfence.changes import store
        from ringfence.changes.edits import listed

        kept, earlier = changes.keep(interim=True), self._kept.pop(folder, None)
        if earlier:
            with store.locked(folder):
                store.discard(earlier)
        if not kept:
            return []
        self._kept[folder] = kept.summary
        paths = [f"{folder}/{change.path}" for change in listed(kept.edits)]
        new = [path for path in paths if path not in self._named][:MAX_NAMED]
        self._named.update(paths)
        fix = (
            "the host may execute this, so the change is held back: read it with `ringfence diff`, "
            "and apply it with `ringfence commit PATH`"
        )
        if folder != self._link.blueprint.cwd:
            fix += f", in {folder}"
        return [Denial("protected", path, fix) for path in new]
