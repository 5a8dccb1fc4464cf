"""Checks on the host paths that a sandbox can reach, made in the caller's process.

After each run and at closing, these checks look for held-back files, planted files and
lost writes, and their findings become denials. This module also ends a sandbox whose protecting
mount has fallen off, and warns when two live sandboxes can write the same folder.
"""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

from ringfence import loop, waiting
from ringfence.paths import within
from ringfence.platform import portable
from ringfence.result import Denial
from ringfence.sandbox.file_checks.tripwire import Tripwire

if TYPE_CHECKING:
    from ringfence.sandbox.session import Session

_MOUNT_CHECK = 0.05  # seconds between checks

_writers: set[Session] = set()  # the live sessions that write host folders directly
portable.after_fork(_writers.clear)


class FileChecks:
    """Make it and close it with the loop's lock held."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._connection = connection = session.connection
        policy = session.policy
        self.held = self.lost_writes = self._tripwire = None
        self._removed: set[str] = set()  # masked sockets and FIFOs that the host has removed
        if connection.blueprint.holds_back:
            from ringfence.sandbox.file_checks.held import HeldFiles

            self.held = HeldFiles(connection, policy.disk)
        elif connection.blueprint.watched:
            self._tripwire = Tripwire(connection.blueprint)
        if policy.workspace or policy.write or policy.read:
            from ringfence.sandbox.file_checks.lost_writes import LostWrites

            self.lost_writes = LostWrites(connection, policy)

    async def start(self) -> None:
        """Call it before the first run. It may raise a warning, if warnings are errors."""
        with loop.lock:
            self._keep_checking_mounts()
            self._claim_folders()
        if self.held:
            await self.held.inherit()

    def close(self) -> None:
        _writers.discard(self._session)

    def check_mounts(self) -> None:
        """End the sandbox if the host replaced a file, so that the mount over it fell off."""
        connection = self._connection
        if connection.problem or not (path := self._replaced()):
            return
        problem = (
            f"{path!r} was replaced on the host, after which "
            f"{connection.blueprint.backend} can't hide or protect it, so the sandbox was "
            "ended; open another, or use the native or landlock back end"
        )
        with loop.lock:
            self._session.cut_short(problem=problem)
            connection.fail(problem)  # Closing leaves an idle single-use box usable for a moment.

    async def after_run(self) -> None:
        if self._tripwire:
            self._report(self._tripwire.after_run())
        if self.held:
            self._report(await self.held.settle(last=self._session.single_use))
        self._report(await self._find_lost_writes())

    async def before_close(self) -> None:
        self._report_late(await self._find_lost_writes())  # by programs in the background
        if self.held and not self._connection.released:
            self._report_late(await self.held.settle(last=True))

    async def after_release(self) -> None:
        tripwire, self._tripwire = self._tripwire, None
        if tripwire and self._connection.has_run:
            self._report_late(await waiting.offload(tripwire.on_close))

    def _replaced(self) -> str | None:
        """A file that the host has saved anew, so that the mount on it has fallen off."""
        blueprint = self._connection.blueprint
        for path, identity in blueprint.mounted_over.items():
            try:
                found = os.lstat(path)
            except OSError as error:
                if isinstance(error, FileNotFoundError) and path in blueprint.masked_endpoints:
                    self._removed.add(path)
                    continue
                return path
            # A new file may take the inode number of one that was removed.
            if (found.st_dev, found.st_ino) != identity or path in self._removed:
                return path
        return None

    def _keep_checking_mounts(self) -> None:
        self.check_mounts()
        if self._connection.blueprint.mounted_over and not self._connection.problem:
            loop.later(_MOUNT_CHECK, self._keep_checking_mounts, lax=True)

    def _claim_folders(self) -> None:
        """Warn if another sandbox writes one of the same folders, and so can reach this one."""
        if not (paths := self._connection.blueprint.written_folders):
            return
        others = {
            path
            for writer in _writers
            if writer.id != self._session.id  # An elevated session has its base's id.
            for path in writer.connection.blueprint.written_folders
        }
        for path in paths:
            if any(within(path, other) or within(other, path) for other in others):
                warnings.warn(
                    f"two live sandboxes can both write {path!r}, so each can change what the "
                    'other reads; give each its own folder, or use workspace_mode="overlay"',
                    stacklevel=1,
                )
                break
        _writers.add(self._session)

    async def _find_lost_writes(self) -> list[Denial]:
        if self.lost_writes and self._connection.has_run:
            return await self.lost_writes.after_run()
        return []

    def _report(self, denials: list[Denial]) -> None:
        with loop.lock:
            for denial in denials:
                self._session.deny(denial)

    def _report_late(self, denials: list[Denial]) -> None:
        """No result carries what is found at closing, so without `on_event` it is a warning."""
        self._report(denials)
        if not self._session.reporter.has_callback:
            for found in denials:
                warnings.warn(f"{found.target!r} is new or changed; {found.fix}", stacklevel=1)
