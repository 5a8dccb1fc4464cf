"""Carries into a fork what a sandbox changed in a git folder outside its workspace.

The workspace's own files are mirrored. The git folder is the same on the host for both sandboxes,
so only its changes travel.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ringfence.guest.files import records
from ringfence.guest.files.records import Entry
from ringfence.safefs.tree import FILE, LINK, Vanished
from ringfence.sandbox.files import quota, transfer
from ringfence.sandbox.files.snapshots import Records, Seed
from ringfence.sandbox.files.transfer import Operation
from ringfence.sandbox.session import Session
from ringfence.workspace.edits import GIT, Edit, is_folder, is_in_git, parents
from ringfence.workspace.tree import Tree


class GitSeed(Seed):
    """A seed that also holds the changes to the git folder at `place`, from the workspace."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self._place = place
        self._removed: list[str] = []
        self._written = Records()

    def take(self, edits: list[Edit], layer: Tree) -> None:
        """Note the edits beneath `.git`, but for protected ones. It may block."""
        held = {above for edit in edits if edit.protected for above in parents(edit.path)}
        ours = [e for e in edits if is_in_git(e.path) and not e.protected]
        gone = {e.path for e in ours if e.old and not _is_overwritten(e) and e.path not in held}
        self._removed = [self._inside(p) for p in sorted(gone) if gone.isdisjoint(parents(p))]
        self._written.clear()
        for piece in transfer.gather(self._records(ours, layer)):
            self._written.keep(piece)

    async def plant(self, session: Session) -> None:
        await super().plant(session)
        await self.plant_git(session)

    async def plant_git(self, session: Session) -> None:
        try:
            for path in self._removed:
                with (
                    contextlib.suppress(FileNotFoundError),
                    Operation(session.connection, "remove", path) as job,
                ):
                    await job.finish()
            async with quota.reserve(session, None) as space:
                with Operation(session.connection, "put", space) as job:
                    await job.send(self._written.pieces(), from_disk=True)
        except OSError as error:
            raise transfer.refusal("fork", error) from None
        await quota.recount(session)

    def close(self) -> None:
        self._written.close()
        super().close()

    def _inside(self, path: str) -> str:
        return self._place + path.removeprefix(GIT)

    def _records(self, edits: list[Edit], layer: Tree) -> Iterator[bytes]:
        for edit in edits:
            name, new = self._inside(edit.path), edit.new
            if new and is_folder(new):
                yield Entry(records.FOLDER, name, new.mode).pack()
            elif new and new.kind == LINK:
                yield Entry(records.LINK, name, link=new.content).pack()
            elif new:
                # The layer's bytes: those to be committed may have the host's secrets merged in.
                with layer.file(edit.path) as (fd, now):
                    if now.size > (edit.written or new).size:
                        raise Vanished(edit.path)
                    yield Entry(records.FILE, name, now.mode, now.size).pack()
                    for at in range(0, now.size, records.CHUNK):
                        wanted = min(records.CHUNK, now.size - at)
                        if len(piece := os.pread(fd, wanted, at)) < wanted:
                            raise Vanished(edit.path)
                        yield piece


def _is_overwritten(edit: Edit) -> bool:
    old, new = edit.old, edit.new
    return bool(old and new and old.kind == new.kind == FILE and old.mode & 0o200)
