"""Keeps a sandbox's uncommitted changes in the store, where `ringfence diff` finds them.

They are saved as the work goes on, not only at its end: a sandbox may die, and a client gives its
server only a moment to leave before it kills it.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from ringfence.aio import AsyncSandbox
from ringfence.errors import RingfenceError
from ringfence.sandbox.runtime.waiting import offload
from ringfence.workspace import Transaction, quota, store
from ringfence.workspace.pending import Summary
from ringfence.workspace.report import Report

_MOST_TOLD = 20  # of the paths that were left out
_REST = 9  # times as long as a save took, so that saving takes a tenth of the time at most


async def admit(root: str, tell: Callable[[str], None]) -> None:
    """Refuse a new sandbox if the store has no room for its changes."""
    for old in await offload(lambda: quota.admit(os.path.realpath(root))):
        tell(f"to make room, dropped the pending set {old.id} of only git-ignored files")


def _settle(kept: Summary) -> None:
    """Only a set that no later save will replace may stand in for its equals."""
    with contextlib.suppress(RingfenceError, OSError), store.locked(kept.workspace):
        store.drop_repeats(store.load(kept))
    store.sweep()


class Keeper:
    def __init__(self, box: AsyncSandbox, tell: Callable[[str], None]) -> None:
        self._box, self._tell = box, tell
        self._kept: Summary | None = None
        self._left_out: dict[str, str] = {}
        self._stale = asyncio.Event()
        self._saving = asyncio.create_task(self._save_when_stale())

    def touch(self) -> None:
        self._stale.set()

    async def finish(self) -> str | None:
        """Save once more, if its files are still there. Returns a sentence on what is kept."""
        await self._stop()
        try:
            if self._box._session.has_files:
                await self._box._review.use(self._save)
        except (RingfenceError, OSError) as error:
            self._tell(f"the latest changes could not be kept: {error}")
        for line in Report(left_out=self._left_out).left_out_lines()[:_MOST_TOLD]:
            self._tell(f"left out {line}")
        if not (kept := self._kept):
            return None
        await offload(lambda: _settle(kept))
        return (
            f"uncommitted changes ({kept.changes}) are kept as {kept.id}: "
            f"ringfence diff {kept.id}, then ringfence commit {kept.id}"
        )

    async def discard(self) -> None:
        await self._stop()
        await offload(lambda: self._replace(None), finish=True)

    async def _stop(self) -> None:
        self._saving.cancel()
        await asyncio.wait([self._saving])

    async def _save_when_stale(self) -> None:
        while await self._stale.wait():
            self._stale.clear()
            began = time.monotonic()
            with contextlib.suppress(RingfenceError, OSError):  # `finish` tells what lasts.
                await self._box._review.use(self._save)
            await asyncio.sleep(_REST * (time.monotonic() - began))

    def _save(self, transaction: Transaction) -> None:
        kept = transaction.keep(interim=True)
        self._left_out = transaction.left_out
        self._replace(kept.summary if kept else None)

    def _replace(self, kept: Summary | None) -> None:
        earlier, self._kept = self._kept, kept
        if earlier:
            with store.locked(earlier.workspace):
                now = {each.id: each for each in store.summaries(earlier.workspace, strict=False)}
                if earlier.id in now and not now[earlier.id].interrupted:
                    store.discard(earlier)
