"""A sandbox's changes to its workspace, for the owner to look at and apply."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ringfence.errors import PolicyError
from ringfence.policy import Policy
from ringfence.sandbox import loop, waiting
from ringfence.sandbox.session import Session

if TYPE_CHECKING:
    from ringfence.changes import Transaction
    from ringfence.changes.baseline import Listings

T = TypeVar("T")

_CLOCK_REALTIME_COARSE = 5
_MOST_NAMES, _MOST_FOLDERS = 1000, 64  # about a millisecond's worth


def is_overlay(policy: Policy) -> bool:
    return policy.workspace is not None and policy.workspace_mode == "overlay"


async def fence(moment_ns: int) -> None:
    """Wait until no edit can get a file time at or before `moment_ns`; that clock ticks slowly."""
    while 0 <= moment_ns - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < 20_000_000:
        await waiting.sleep(0.001)


def _list_top(root: str) -> Listings:
    """The names in the folders nearest the top. A file that the user deletes leaves no time."""
    listings, folders, room = {}, [""], _MOST_NAMES
    for folder in itertools.islice(folders, _MOST_FOLDERS):
        with contextlib.suppress(OSError), os.scandir(path := f"{root}/{folder}") as scan:
            entries = list(itertools.islice(scan, room))
            if not (room := room - len(entries)):
                break
            listings[folder] = os.stat(path).st_ino, frozenset(entry.name for entry in entries)
            below = (e.name for e in entries if e.is_dir(follow_symlinks=False))
            folders += (os.path.join(folder, name) for name in below if name != ".git")
    return listings


class Review:
    """Edits made on the host after `since_ns` are the user's own, and are never overwritten."""

    def __init__(self, session: Session, since_ns: int) -> None:
        self.since_ns = since_ns
        self._session = session
        self._transaction: Transaction | None = None
        self._turn = waiting.Turns()
        self._listings = _list_top(session.link.blueprint.cwd) if is_overlay(session.policy) else {}

    async def use(self, work: Callable[[Transaction], T]) -> T:
        """Do `work` with the transaction, on a thread that may block."""
        async with self._turn:
            transaction = self._open()
            return await waiting.offload(lambda: work(transaction), finish=True)

    async def close(self) -> None:
        async with self._turn:
            if self._transaction:
                self._transaction.close()
                self._transaction = None

    def _open(self) -> Transaction:
        from ringfence.changes import Transaction

        session, policy = self._session, self._session.policy
        with loop.lock:
            session.require_open()
            if policy.workspace and policy.workspace_mode == "write":
                raise PolicyError(
                    'workspace_mode: "write" changes the folder directly, so there is nothing to '
                    'review; use "overlay"'
                )
            if self._transaction is None:
                blueprint = session.link.blueprint
                self._transaction = Transaction(
                    layer=session.link.box.open_layer(),
                    root=os.path.realpath(blueprint.cwd) if policy.workspace else None,
                    since_ns=self.since_ns,
                    protected=blueprint.protected,
                    limit=policy.disk,
                    listings=self._listings,
                )
            return self._transaction
