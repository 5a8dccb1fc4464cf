"""Updates the host's copy of a remote workspace, so that it can be reviewed.

Only files that differ are transferred. The others keep their ctime, which tells the review that
they are unchanged.
"""

from __future__ import annotations

import contextlib
import os
import stat

from ringfence import safefs
from ringfence.errors import SandboxError
from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.guest.files.outbound import fingerprint
from ringfence.guest.files.records import Record
from ringfence.guest.streams import write_all
from ringfence.policy import format_size
from ringfence.sandbox.files import transfer
from ringfence.sandbox.session import Session
from ringfence.waiting import offload
from ringfence.workspace import record_check

_SLACK = 512 << 20  # for the files that were uploaded, which `disk` doesn't count
_MOST_WITH_NO_LIMIT = 2 << 30


async def update(session: Session) -> None:
    layer = session.connection.box.open_layer()
    assert isinstance(layer, tuple)
    disk = session.policy.disk
    limit = _MOST_WITH_NO_LIMIT if disk is None else 2 * disk + _SLACK
    try:
        with contextlib.closing(StandIn(layer.fd, limit)) as stand_in:
            known = await offload(stand_in.take_stock, finish=True)
            with transfer.Operation(session.connection, "send changes", limit, known) as job:
                await job.pour(stand_in.feed)
            await offload(stand_in.finish, finish=True)
    except wire.ProtocolError as error:
        raise SandboxError(f"the sandbox answered a review with {error}") from None
    except OSError as error:
        problem = {
            records.TOO_BIG: f"it has over {format_size(limit)}, perhaps sparse or hard-linked",
            records.TOO_DEEP: f"it is more than {records.MAX_DEPTH} folders deep",
        }.get(error.strerror or "", error.strerror)
        raise SandboxError(
            f"could not fetch the workspace: {problem}; delete what is not needed inside"
        ) from None


class StandIn:
    """Writes the host's copy. Owns `top`, which nothing else writes. Every method may block.

    A checked stream names each folder before its content, and each is made a real folder here,
    so no name leads through a link.
    """

    def __init__(self, top: int, limit: int) -> None:
        self._top, self._file = top, -1
        self._checker = record_check.RecordChecker(limit, ".")
        self._named: dict[str, set[str]] = {}  # by open folder, the names received for it

    def take_stock(self) -> dict[str, bytes]:
        """The fingerprint of each file."""
        known, folders = {}, ["."]
        for folder in folders:
            self._open_up(folder)
            for last in self._list(folder):
                name = f"{folder}/{last}".removeprefix("./")
                if (kind := self._kind(name)) == stat.S_IFDIR:
                    folders.append(name)
                elif kind == stat.S_IFREG:
                    with contextlib.suppress(PermissionError):
                        known[name] = fingerprint(self._open(name, os.O_RDONLY))
        return known

    def feed(self, data: bytes) -> None:
        for item in self._checker.feed(data):
            if not isinstance(item, Record):
                write_all(self._file, item)
            elif item.name:
                self._add(item)
            elif item.kind != records.FOLDER:
                raise wire.ProtocolError("a file in place of the workspace")
            else:
                self._named["."] = set()

    def finish(self) -> None:
        self._checker.finish()
        self._leave(0)

    def close(self) -> None:
        for fd in {self._top, self._file} - {-1}:
            os.close(fd)

    def _add(self, entry: Record) -> None:
        folder, _, last = (name := entry.name).rpartition("/")
        self._leave(name.count("/") + 1)
        self._named[folder or "."].add(last)
        there = self._kind(name)
        if entry.kind == records.UNSEEN:
            return
        if entry.kind == records.FOLDER:
            self._named[name] = set()
            if there != stat.S_IFDIR:
                self._remove(name)
                os.mkdir(name, entry.mode | 0o700, dir_fd=self._top)
        elif entry.kind == records.FILE:
            self._remove(name)
            os.fchmod(self._open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL), entry.mode)
        elif there != stat.S_IFLNK or os.readlink(name, dir_fd=self._top) != entry.link:
            self._remove(name)
            os.symlink(entry.link, name, dir_fd=self._top)

    def _leave(self, depth: int) -> None:
        """Remove unnamed entries as each folder ends; a later entry may put a link in its place."""
        while len(self._named) > depth:
            folder, named = self._named.popitem()
            for name in set(self._list(folder)) - named:
                self._remove(f"{folder}/{name}")

    def _list(self, folder: str) -> list[str]:
        return os.listdir(self._open(folder, os.O_RDONLY | os.O_DIRECTORY))

    def _open(self, name: str, flags: int) -> int:
        """Open `name`, and close the file that was open before."""
        before, self._file = self._file, -1
        if before >= 0:
            os.close(before)
        self._file = safefs.open_file(name, self._top, flags)
        return self._file

    def _open_up(self, folder: str) -> None:
        if (mode := os.lstat(folder, dir_fd=self._top).st_mode) & 0o700 != 0o700:
            os.chmod(folder, mode & 0o777 | 0o700, dir_fd=self._top)

    def _kind(self, name: str) -> int:
        try:
            return stat.S_IFMT(os.lstat(name, dir_fd=self._top).st_mode)
        except FileNotFoundError:
            return 0

    def _remove(self, name: str) -> None:
        if self._kind(name):
            safefs.remove(name, self._top)
