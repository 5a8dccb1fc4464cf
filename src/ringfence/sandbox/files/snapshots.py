"""Snapshots, forks and rollbacks: saves a workspace's files, and makes a workspace equal to
them.

The files travel as a stream of records, through file jobs in the guest. `workspace/archive.py`
has the snapshot's format.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from functools import partial
from pathlib import Path

from ringfence import state
from ringfence.errors import PolicyError, SandboxError
from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.guest.files.records import Record
from ringfence.plan.access import resolve_access
from ringfence.platform import portable
from ringfence.policy import Policy, format_size
from ringfence.policy.kinds import quote
from ringfence.safefs.tree import FILE, LINK, Vanished
from ringfence.sandbox.files import quota, transfer
from ringfence.sandbox.files.transfer import Operation
from ringfence.sandbox.job_specs import StrPath
from ringfence.sandbox.session import Session
from ringfence.waiting import offload
from ringfence.workspace import archive, record_check
from ringfence.workspace.archive import Origin
from ringfence.workspace.edits import GIT, Edit, is_folder, is_in_git, parents
from ringfence.workspace.tree import WorkspaceTree


def require_support(what: str) -> None:
    portable.refuse_on_windows(what, "carry files with `files`, `collect` or `box.files`")


class Records:
    """A stream of records, kept in a file that has no name."""

    def __init__(self) -> None:
        self._folder = state.state_folder("snapshots")
        with self._keeping():
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def keep(self, data: bytes) -> bytes:
        with self._keeping():
            self._file.write(data)
            self._file.flush()
        return data

    def pieces(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(partial(self._file.read, records.CHUNK), b"")

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # What it fails to flush is being dropped anyway.
            self._file.close()

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SandboxError(
                f"can't keep the starting files in {self._folder!r} ({error.strerror}); "
                "make room there, or set XDG_STATE_HOME"
            ) from None


class Seed(Records):
    """The files that a sandbox started from, for a rollback."""

    async def plant(self, session: Session) -> None:
        async with _mirror(session, "rollback") as job:
            await job.send(self.pieces(), from_disk=True)


async def save(session: Session, path: StrPath | None, origin: Origin | None) -> Path:
    """Write the workspace to `path`, or to a new file in the state folder."""
    session.require_open()
    limit = record_check.size_limit(session.policy)
    if origin:
        origin = await offload(partial(_without_hidden, origin, session.policy), finish=True)
    checker, draft = record_check.RecordChecker(limit, "."), _Draft(path, origin)

    def write(data: bytes) -> None:
        for item in checker.feed(data):
            draft.writer.add(item)

    try:
        await offload(draft.open, finish=True)
        with Operation(session.connection, "send", ".", limit, True, whole=True) as job:
            await job.pour(write)
        checker.finish()
        return await offload(draft.publish, finish=True)
    except wire.ProtocolError as error:
        raise SandboxError(f"the sandbox answered `snapshot` with {error}") from None
    finally:
        await offload(draft.close, finish=True)


def _without_hidden(origin: Origin, policy: Policy) -> Origin:
    """The names in a hidden folder must not travel with the file."""
    try:
        access = resolve_access(policy)
    except PolicyError:  # A granted path has gone since; the files are to be saved all the same.
        return origin.without({f"{origin.root}/{path}" for path in origin.listings})
    return origin.without({*access.hidden, *access.withheld})


async def restore(session: Session, path: StrPath, seed: Seed | None = None) -> Origin | None:
    """Make the workspace equal to the snapshot. Nothing may have run in `session` yet."""
    require_support("snapshot")
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise PolicyError(f"snapshot: {quote(path)} is not a path; give what `snapshot()` returned")
    origins: list[Origin] = []
    items = _records(os.fsdecode(path), record_check.size_limit(session.policy), origins.append)
    with contextlib.closing(items):
        pieces = transfer.gather(items)
        async with _mirror(session, "snapshot") as job:
            await job.send(map(seed.keep, pieces) if seed else pieces, from_disk=True)
    return origins[0] if origins else None


async def copy(source: Session, target: Session, seed: Seed) -> None:
    """Make the workspace of `target`, in which nothing has run yet, equal to that of `source`."""
    limit = record_check.size_limit(target.policy)
    checker = record_check.RecordChecker(limit, ".")
    try:
        async with _mirror(target, "fork") as job:
            with Operation(source.connection, "send", ".", limit, True, whole=True) as sender:
                while data := await sender.receive():
                    for _ in checker.feed(data):
                        pass  # The data is checked, and then passed on unchanged.
                    await offload(partial(seed.keep, data), finish=True)
                    if not await job.write(data):
                        break
                else:
                    checker.finish()
            await job.finish()
    except wire.ProtocolError as error:
        raise SandboxError(f"the sandbox answered `fork` with {error}") from None


@contextlib.asynccontextmanager
async def _mirror(session: Session, what: str) -> AsyncIterator[Operation]:
    if session.policy.workspace and session.policy.workspace_mode == "write":
        raise PolicyError(
            f'{what}: with workspace_mode="write" it would overwrite and delete the real files; '
            'use "overlay", and commit what you want'
        )
    connection = session.connection
    try:
        async with quota.reserve(session, 0) as space:
            with Operation(
                connection, "mirror", connection.cwd, space, seed=True, whole=True
            ) as job:
                yield job
    except OSError as error:
        raise transfer.refusal(what, error) from None
    await quota.recount(session)


def _records(
    path: str, limit: int, on_origin: Callable[[Origin], object]
) -> Generator[bytes, None, None]:
    checker = record_check.RecordChecker(limit, path)
    try:
        # Opening a FIFO would wait for a writer.
        with open(path, "rb", opener=lambda *how: os.open(how[0], how[1] | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(errno.EINVAL, records.NOT_REGULAR)
            for item in archive.read(file, on_origin):
                if isinstance(item, Record):
                    checker.check(item)
                yield item.pack() if isinstance(item, Record) else item
        checker.finish()
    except archive.Unreadable as error:
        raise PolicyError(f"snapshot: {path!r} {error}") from None
    except wire.ProtocolError as error:
        raise PolicyError(f"snapshot: {path!r} is unsafe or corrupt: it holds {error}") from None
    except OSError as error:
        problem = error.strerror
        if problem == records.TOO_BIG:
            problem = f"It unpacks to more than {format_size(limit)}; raise `disk`"
        raise PolicyError(f"snapshot: {path!r}: {problem}") from None


class _Draft:
    """A snapshot that gets its name only when it is whole. Every method may block."""

    def __init__(self, path: StrPath | None, origin: Origin | None) -> None:
        self._wanted, self._origin = path, origin
        self._undo = contextlib.ExitStack()

    def open(self) -> None:
        unique = os.urandom(6).hex()
        if self._wanted is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{unique}.tar.gz"
            self._path = Path(state.state_folder("snapshots"), name)
        else:
            self._path = Path(self._wanted).absolute()
        if self._path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(self._path))
        if self._path.exists() and not self._path.is_file():
            raise OSError(errno.EINVAL, records.NOT_REGULAR, str(self._path))
        self._draft = self._path.with_name(f".ringfence-{unique}")
        try:
            fd = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None
        self._undo.callback(self._draft.unlink, missing_ok=True)
        self._file = self._undo.enter_context(os.fdopen(fd, "wb"))
        self.writer = archive.Writer(self._file, self._origin)
        self._undo.callback(self.writer.close)

    def publish(self) -> Path:
        from ringfence.safefs import durable  # It doesn't import on Windows.

        self.writer.finish()
        self.writer.close()
        self._file.flush()
        with durable.Batch() as batch:
            batch.add(self._file.fileno())
        os.replace(self._draft, self._path)
        durable.sync_folder(str(self._path.parent))
        return self._path

    def close(self) -> None:
        self._undo.close()


class GitSeed(Seed):
    """A seed for a fork that also holds the changes to a git folder outside the workspace.

    That folder is the same on the host for both sandboxes, so only its changes travel. `place`
    is its path from the workspace.
    """

    def __init__(self, place: str) -> None:
        super().__init__()
        self._place = place
        self._removed: list[str] = []
        self._written = Records()

    def take(self, edits: list[Edit], layer: WorkspaceTree) -> None:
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

    def _records(self, edits: list[Edit], layer: WorkspaceTree) -> Iterator[bytes]:
        for edit in edits:
            name, new = self._inside(edit.path), edit.new
            if new and is_folder(new):
                yield Record(records.FOLDER, name, new.mode).pack()
            elif new and new.kind == LINK:
                yield Record(records.LINK, name, link=new.content).pack()
            elif new:
                # The layer's bytes: those to be committed may have the host's secrets merged in.
                with layer.file(edit.path) as (fd, now):
                    if now.size > (edit.written or new).size:
                        raise Vanished(edit.path)
                    yield Record(records.FILE, name, now.mode, now.size).pack()
                    for at in range(0, now.size, records.CHUNK):
                        wanted = min(records.CHUNK, now.size - at)
                        if len(piece := os.pread(fd, wanted, at)) < wanted:
                            raise Vanished(edit.path)
                        yield piece


def _is_overwritten(edit: Edit) -> bool:
    old, new = edit.old, edit.new
    return bool(old and new and old.kind == new.kind == FILE and old.mode & 0o200)
