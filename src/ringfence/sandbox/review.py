"""A sandbox's changes to its workspace, for the owner to look at and apply."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from ringfence import portable, state
from ringfence.errors import PolicyError, SandboxError
from ringfence.listing import Listing, listings
from ringfence.policy import Policy
from ringfence.sandbox import loop, waiting
from ringfence.sandbox.session import Session

if TYPE_CHECKING:
    from ringfence.changes import Transaction
    from ringfence.changes.baseline import Baseline
    from ringfence.sandbox.origin import Origin

T = TypeVar("T")

_FILE_CLOCK = 5 if sys.platform == "linux" else 0  # CLOCK_REALTIME_COARSE, or CLOCK_REALTIME


def is_overlay(policy: Policy) -> bool:
    return policy.workspace is not None and policy.workspace_mode == "overlay"


async def fence(moment_ns: int) -> None:
    """Wait until no edit can get a file time at or before `moment_ns`; that clock ticks slowly."""
    if portable.WINDOWS:  # Nothing is committed there.
        return
    while 0 <= moment_ns - time.clock_gettime_ns(_FILE_CLOCK) < 20_000_000:
        await waiting.sleep(0.001)


def _require_support() -> None:
    portable.refuse_on_windows(
        "changes, diff, commit and rollback",
        'take files with `files.read` or `collect`, set workspace_mode="write"',
    )


class Review:
    """Edits made on the host after `since_ns` are the user's own, and are never overwritten."""

    def __init__(self, session: Session, since_ns: int) -> None:
        self._since_ns = since_ns
        self._session = session
        self._baseline: Baseline | None = None
        self._transaction: Transaction | None = None
        self._turn = waiting.Turns()
        self._listings: Mapping[str, Listing] = {}
        if is_overlay(session.policy):
            self._listings = listings(session.link.blueprint.cwd, after_ns=since_ns)

    @property
    def root(self) -> str | None:
        session = self._session
        return os.path.realpath(session.link.blueprint.cwd) if session.policy.workspace else None

    async def origin(self) -> Origin | None:
        from ringfence.sandbox.origin import Origin

        if (root := self.root) is None:
            return None
        if is_overlay(self._session.policy):
            known = await self.baseline()
            return Origin(root, known.since_ns, known.listings, known.agreements())
        now = time.time_ns()  # With no layer between, the files are the host's of this moment.
        await fence(now)
        return Origin(root, now, listings(root), {})

    def date_back(self, origin: Origin | None) -> None:
        """Files from a snapshot of this folder are as old as it, and so is what they replace."""
        if origin and origin.root == self.root:
            from ringfence.changes.baseline import Baseline

            since_ns = min(self._since_ns, origin.since_ns)
            self.adopt(Baseline(since_ns, origin.listings, origin.agreed))

    async def baseline(self) -> Baseline:
        """A copy of what is known of the host's folder, for `adopt`."""
        async with self._turn:
            return self._known().branch()

    def adopt(self, baseline: Baseline) -> None:
        self._baseline = baseline.branch()
        self._since_ns, self._listings = baseline.since_ns, baseline.listings

    async def use(self, work: Callable[[Transaction], T]) -> T:
        """Do `work` with the transaction, on a thread that may block."""
        async with self._turn:
            try:
                transaction = self._open()
                if self._session.link.box.has_remote_files:
                    from ringfence.sandbox import retrieval

                    await retrieval.update(self._session)
                return await waiting.offload(lambda: work(transaction), finish=True)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise SandboxError(
                        f"the state folder {state.state_root()} has no room for the changes; "
                        "make some, or set XDG_STATE_HOME to another folder"
                    ) from None
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise SandboxError(f"could not go through the changes: {error}") from None
                raise

    def may_have_changes(self) -> bool:
        """False only for an overlay whose upper layer is empty."""
        link = self._session.link
        with loop.lock, contextlib.suppress(OSError):
            is_local = not (
                link.problem or link.blueprint.copies_files or link.box.has_remote_files
            )
            if is_local and (layer := link.box.open_layer()) is not None:
                try:
                    return not isinstance(layer, int) or bool(os.listdir(layer))
                finally:
                    os.close(layer if isinstance(layer, int) else layer[0])
        return True

    async def require_possible(self) -> None:
        async with self._turn:
            self._open()

    async def close(self) -> None:
        async with self._turn:
            if self._transaction:
                self._transaction.close()
                self._transaction = None

    def _known(self) -> Baseline:
        _require_support()
        from ringfence.changes.baseline import Baseline

        self._baseline = self._baseline or Baseline(self._since_ns, self._listings)
        return self._baseline

    def _open(self) -> Transaction:
        _require_support()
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
                blueprint, layer = session.link.blueprint, session.link.box.open_layer()
                fd, manifest = layer[:2] if isinstance(layer, tuple) else (layer, None)
                self._transaction = Transaction(
                    layer=fd,
                    manifest=manifest,
                    root=self.root,
                    baseline=self._known(),
                    protected=blueprint.protected,
                    limit=policy.disk,
                )
            return self._transaction
