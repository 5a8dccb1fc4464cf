"""Connects a session to the `Transaction` through which its changes are listed and committed.

It records the host's folder when the sandbox starts, and opens the sandbox's layer on first use.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ringfence import loop, state, waiting
from ringfence.errors import PolicyError, SandboxError
from ringfence.platform import portable
from ringfence.policy import Policy
from ringfence.safefs.listing import Listing, listings
from ringfence.sandbox.session import Session

if TYPE_CHECKING:
    from ringfence.backends.replica import Replica
    from ringfence.workspace import Transaction
    from ringfence.workspace.archive import Origin
    from ringfence.workspace.baseline import Baseline, FirstIndex
    from ringfence.workspace.layer import GitLayer
    from ringfence.workspace.pending import PendingSet
    from ringfence.workspace.transaction import Detached

T = TypeVar("T")

_FILE_CLOCK = 5 if sys.platform == "linux" else 0  # CLOCK_REALTIME_COARSE, or CLOCK_REALTIME
_FULL = (errno.ENOSPC, errno.EDQUOT)


def is_overlay(policy: Policy) -> bool:
    return policy.workspace is not None and policy.workspace_mode == "overlay"


async def fence(moment_ns: int) -> None:
    """Wait until the kernel's coarse file clock is past `moment_ns`, so later edits look newer."""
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
        self._lock = waiting.Lock()
        self._listings: Mapping[str, Listing] = {}
        self._git_listings: dict[str, Listing] = {}
        self._index: FirstIndex | None = None
        if is_overlay(session.policy):
            self._record_host(
                session.connection.blueprint.cwd, session.connection.blueprint.git_folder
            )

    def _record_host(self, root: str, git_folder: str | None) -> None:
        self._listings = listings(root, after_ns=self._since_ns)
        if git_folder:  # Its changes are reviewed beneath `.git`.
            found = listings(git_folder, after_ns=self._since_ns)
            self._git_listings = {f".git/{path}".rstrip("/"): found[path] for path in found}
            self._listings = {**self._listings, **self._git_listings}
        if ".git" in self._listings and not portable.WINDOWS:
            from ringfence.workspace.baseline import FirstIndex

            self._index = FirstIndex(root, git_folder, self._since_ns)

    @property
    def root(self) -> str | None:
        session = self._session
        return (
            os.path.realpath(session.connection.blueprint.cwd) if session.policy.workspace else None
        )

    async def origin(self) -> Origin | None:
        from ringfence.workspace.archive import Origin

        if (root := self.root) is None:
            return None
        if is_overlay(self._session.policy):
            known = await self.baseline()
            return Origin(root, known.since_ns, known.listings, known.agreements())
        now = time.time_ns()  # With no layer between, the files are the host's of this moment.
        await fence(now)
        return Origin(root, now, listings(root), {})

    def date_back(self, origin: Origin | None) -> None:
        """Take the baseline from a snapshot's `origin`, if that is this workspace's folder."""
        if origin and origin.root == self.root:
            from ringfence.workspace.baseline import Baseline

            since_ns = min(self._since_ns, origin.since_ns)
            self.adopt(Baseline(since_ns, {**origin.listings, **self._git_listings}, origin.agreed))

    async def baseline(self) -> Baseline:
        """A copy of what is known of the host's folder, for `adopt`."""
        async with self._lock:
            return self._known().branch()

    def adopt(self, baseline: Baseline) -> None:
        self._baseline = baseline.branch()
        self._since_ns, self._listings = baseline.since_ns, baseline.listings

    async def forget_stale(self, parent: Review) -> None:
        """Ignore, in a fork of a copied workspace, the files that the user has edited since the
        copy.

        The fork got their old versions, which are no more its changes than they are its
        `parent`'s.
        """
        from ringfence.workspace.edits import parents

        ours, _ = await self.use(lambda transaction: transaction.differences())
        if any(ours.values()):
            theirs, unknown = await parent.use(lambda transaction: transaction.differences())
            stale = {
                path
                for path in ours.keys() - theirs.keys()
                if unknown.isdisjoint(each or "." for each in (path, *parents(path)))
            }
            await self.use(lambda transaction: transaction.pass_over(stale))

    async def use(self, work: Callable[[Transaction], T]) -> T:
        """Do `work` with the transaction, on a thread that may block."""
        await self._session.let_die()
        held, root = self._session.held, self.root
        if held and root and self._session.policy.workspace_mode == "write" and held.is_used():
            return await held.use(root, work)
        async with self._lock:
            try:
                if self._index and self._baseline is None:  # A large index takes a while to read.
                    await waiting.offload(self._known, finish=True)
                transaction = self._open()
                if self._session.connection.box.has_remote_files:
                    from ringfence.sandbox.files import remote_sync

                    await remote_sync.update(self._session)
                return await waiting.offload(lambda: work(transaction), finish=True)
            except OSError as error:
                if error.errno in _FULL:
                    raise _no_space("the changes") from None
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise SandboxError(f"could not go through the changes: {error}") from None
                raise

    async def keep_last(
        self, close: Callable[[], Awaitable[None]]
    ) -> tuple[PendingSet | None, dict[str, str]]:
        """Keep the changes of a sandbox that is done, and say why any was left out.

        Its scratch space may be what fills the state folder, so this may `close` it first.
        """
        from ringfence.workspace.edits import listed, naming

        def keep(
            transaction: Transaction,
        ) -> tuple[PendingSet | None, dict[str, str], Detached | None]:
            kept, detached = transaction.keep_or_detach()
            return kept, transaction.left_out, detached

        kept, left_out, detached = await self.use(keep)
        if detached is None:
            return kept, left_out
        await close()
        try:
            kept = await waiting.offload(partial(detached.keep, kept), finish=True)
        except OSError as error:
            if error.errno not in _FULL:
                raise
            lost = naming([change.path for change in listed(detached.edits)])
            raise _no_space(f"the changes to {lost}") from None
        return kept, detached.left_out

    def may_have_changes(self) -> bool:
        """False only for overlays whose upper layers are empty."""
        connection = self._session.connection
        with loop.lock, contextlib.suppress(OSError):
            is_local = not (
                connection.problem
                or connection.blueprint.copies_files
                or connection.box.has_remote_files
            )
            if is_local and (layer := connection.box.open_layer()) is not None:
                return _may_hold_changes(layer) or _may_hold_changes(
                    connection.box.open_git_layer()
                )
        return True

    async def require_possible(self) -> None:
        async with self._lock:
            self._open()

    async def close(self) -> None:
        async with self._lock:
            if self._index:
                self._index.close()
            if self._transaction:
                self._transaction.close()
                self._transaction = None

    def _known(self) -> Baseline:
        _require_support()
        from ringfence.workspace.baseline import Baseline

        if self._baseline is None:
            index = self._index.agreements() if self._index else {}
            self._baseline = Baseline(self._since_ns, self._listings, index)
        return self._baseline

    def _open(self) -> Transaction:
        _require_support()
        from ringfence.workspace import Transaction

        session, policy = self._session, self._session.policy
        with loop.lock:
            session.require_files()
            if policy.workspace and policy.workspace_mode == "write":
                raise PolicyError(
                    'workspace_mode: "write" changes the folder directly, so there is nothing to '
                    'review; use "overlay"'
                )
            if self._transaction is None:
                with contextlib.ExitStack() as undo:
                    if git := self._open_git():
                        undo.callback(os.close, git.layer)
                    layer = session.connection.box.open_layer()
                    undo.pop_all()
                fd, manifest = layer[:2] if isinstance(layer, tuple) else (layer, None)
                blueprint = session.connection.blueprint
                self._transaction = Transaction(
                    layer=fd,
                    manifest=manifest,
                    root=self.root,
                    baseline=self._known(),
                    protected=blueprint.protected,
                    limit=policy.disk,
                    git=git,
                    shown=layer.git_files if isinstance(layer, tuple) else blueprint.git_files,
                    scratch_files=session.lost_writes.scratch_files
                    if session.lost_writes
                    else None,
                )
            return self._transaction

    def _open_git(self) -> GitLayer | None:
        from ringfence.plan.protected import covers, is_protected
        from ringfence.workspace.layer import GitLayer

        connection = self._session.connection
        folder, known = connection.blueprint.git_folder, connection.blueprint.protected_paths
        if not folder or (layer := connection.box.open_git_layer()) is None:
            return None

        def protected(path: str) -> bool:
            return is_protected(path) or covers(known, folder, path.partition("/")[2])

        fd, manifest = layer[:2] if isinstance(layer, tuple) else (layer, None)
        return GitLayer(folder, fd, manifest, protected)


def _may_hold_changes(layer: int | Replica | None) -> bool:
    """False if `layer` is None or an empty upper layer. Closes it."""
    if layer is None:
        return False
    try:
        return not isinstance(layer, int) or bool(os.listdir(layer))
    finally:
        os.close(layer if isinstance(layer, int) else layer.fd)


def _no_space(what: str) -> SandboxError:
    return SandboxError(
        f"the state folder {state.state_root()} has no room for {what}; "
        "make some, or set XDG_STATE_HOME to another folder"
    )
