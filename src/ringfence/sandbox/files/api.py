"""A sandbox's files, as the sandbox sees them. Each operation is a file job in the guest."""

from __future__ import annotations

import builtins
import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ringfence import loop
from ringfence.errors import PolicyError, SandboxError
from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.platform import portable
from ringfence.policy.kinds import quote
from ringfence.sandbox import job_specs
from ringfence.sandbox.files import quota, transfer
from ringfence.sandbox.files.transfer import Operation
from ringfence.sandbox.job_specs import StrPath
from ringfence.sandbox.session import Session
from ringfence.waiting import method, offload
from ringfence.workspace import record_check

READ_LIMIT = 256 << 20


@dataclass(frozen=True, slots=True)
class FileInfo:
    """For a link, all but `is_symlink` describe what it leads to, if that exists."""

    size: int
    st_mode: int
    mtime: float
    is_symlink: bool

    @property
    def mode(self) -> int:
        """The permission bits."""
        return stat.S_IMODE(self.st_mode)

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.st_mode)

    @property
    def st_size(self) -> int:
        return self.size

    @property
    def st_mtime(self) -> float:
        return self.mtime


class AsyncFiles:
    """Relative paths start at the workspace. Failures are the usual `OSError`s."""

    def __init__(self, get_session: Callable[[], Session]) -> None:
        self._get_session = get_session

    async def read(self, path: StrPath) -> bytes:
        """The content of a file of at most 256 MiB. `download` takes larger ones."""
        if (data := await self._read_within(path, READ_LIMIT)) is None:
            raise OSError(errno.EFBIG, records.TOO_BIG_TO_READ, self._inside(path))
        return data

    async def _read_within(self, path: StrPath, limit: int) -> bytes | None:
        """The content, or None if it is longer than `limit`."""
        try:
            with self._job("read", self._inside(path), limit) as job:
                return await job.answer(limit)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
        return None

    async def read_text(
        self, path: StrPath, encoding: str = "utf-8", errors: str = "strict"
    ) -> str:
        """The content as text, with its line ends as they are."""
        return (await self.read(path)).decode(encoding, errors)

    async def write(self, path: StrPath, data: str | bytes, mode: int | None = None) -> None:
        """Make or replace a file, and its parents. With no `mode`, an existing one is kept."""
        if mode is not None and (not isinstance(mode, int) or mode < 0):
            raise PolicyError(f"mode: {quote(mode)} is not a file's mode; write it like 0o644")
        if isinstance(data, str):
            data = job_specs.encode("data", data, nul=True)
        elif not isinstance(data, bytes):
            try:
                data = bytes(memoryview(data))
            except TypeError:
                raise PolicyError(f"data: give text or bytes, not {type(data).__name__}") from None
        await self._put(transfer.pack({self._inside(path): data}, mode), len(data), from_disk=False)

    async def list(self, path: StrPath = ".") -> builtins.list[str]:
        """The names in a folder, sorted."""
        name = self._inside(path)
        with self._job("list", name) as job:
            data = await job.answer(records.MAX_LISTING)
        if data is None or data.count(b"\0") > records.MAX_ENTRIES:
            raise OSError(errno.E2BIG, records.TOO_MANY, name)
        names = os.fsdecode(data).split("\0")[:-1]
        if b"/" in data or not {"", ".", ".."}.isdisjoint(names):
            raise SandboxError("the sandbox answered `list` with a name that no file can have")
        return sorted(names)

    async def stat(self, path: StrPath) -> FileInfo:
        """The size, mode, time and kind of what is at `path`."""
        with self._job("stat", self._inside(path)) as job:
            data = await job.answer(records.STAT.size)
        if data is None or len(data) != records.STAT.size:
            raise SandboxError("the sandbox answered `stat` with nonsense")
        is_symlink, mode, size, mtime = records.STAT.unpack(data)
        return FileInfo(size, mode & 0xFFFF, mtime, is_symlink)

    async def mkdir(self, path: StrPath) -> None:
        """Make a folder and its parents. One that exists is fine."""
        with self._job("mkdir", self._inside(path)) as job:
            await job.finish()

    async def move(self, path: StrPath, new_path: StrPath) -> None:
        """Give a file or folder a new path, copying it if it can't be renamed."""
        names = self._inside(path), self._inside(new_path)
        try:
            with self._job("rename", *names) as job:
                return await job.finish()
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        async with quota.reserve(self._get_session(), None) as space:
            with self._job("carry", *names, space) as job:
                await job.finish()

    async def remove(self, path: StrPath) -> None:
        """Remove a file, a link, or a folder with all that is in it."""
        with self._job("remove", self._inside(path)) as job:
            await job.finish()

    async def upload(self, host_path: StrPath, path: StrPath) -> None:
        """Copy a file or folder of the host's to `path`. A folder is merged into what is there."""
        self._get_session().require_open()
        source = os.fsdecode(host_path)
        found = await offload(lambda: os.stat(source))
        is_folder = stat.S_ISDIR(found.st_mode)
        if not (is_folder or stat.S_ISREG(found.st_mode)):
            raise OSError(errno.EINVAL, records.NOT_REGULAR, source)
        pieces = transfer.pack({self._inside(path): Path(source)})
        await self._put(pieces, None if is_folder else found.st_size, from_disk=True)

    async def download(
        self, path: StrPath, host_path: StrPath, *, links: Iterable[StrPath] | StrPath = ()
    ) -> builtins.list[str]:
        """Copy a file or folder to `host_path`, whole or not at all. A folder is merged.

        Links that lead out of it are held back and returned, but for those named in `links`.
        """
        portable.refuse_on_windows("download", "take each file with `read`")
        from ringfence.workspace.download import Download, held_back_denial

        session, name = self._get_session(), self._inside(path)
        limit = record_check.size_limit(session.policy)
        tops = session.connection.cwd, session.connection.blueprint.cwd
        sources = [os.path.normpath(os.path.join(top, name)) for top in tops if top]
        named = map(_name, [links] if isinstance(links, str | os.PathLike) else links)
        download = Download(_name(host_path), sources, set(map(os.path.normpath, named)))
        checker = record_check.RecordChecker(limit, name)

        def stage(data: bytes) -> None:
            for item in checker.feed(data):
                download.add(item)

        try:
            with self._job(
                "send", name, limit, False, hidden=transfer.hidden_in(session, name)
            ) as job:
                await job.pour(stage)
            checker.finish()
            await offload(download.finish, finish=True)
        except wire.ProtocolError as error:
            raise SandboxError(f"the sandbox answered `download` with {error}") from None
        finally:
            await offload(download.close, finish=True)
        if download.held_back:
            with loop.lock:
                session.deny(held_back_denial(download.held_back))
            await session.reporter.flush()
        return download.held_back

    def _inside(self, path: StrPath) -> str:
        return self._get_session().inside(_name(path))

    async def _put(self, pieces: Iterator[bytes], size: int | None, *, from_disk: bool) -> None:
        session = self._get_session()
        async with quota.reserve(session, size) as space:
            with Operation(session.connection, "put", space) as job:
                await job.send(pieces, from_disk=from_disk)

    @contextlib.contextmanager
    def _job(
        self, operation: str, name: str, *arguments: object, hidden: Iterable[str] = ()
    ) -> Iterator[Operation]:
        try:
            with Operation(
                self._get_session().connection, operation, name, *arguments, hidden=hidden
            ) as job:
                yield job
        except OSError as error:
            error.filename = error.filename or name
            raise


class Files:
    __doc__ = AsyncFiles.__doc__

    def __init__(self, wrapped: AsyncFiles) -> None:
        self._wrapped = wrapped

    read = method(AsyncFiles.read)
    read_text = method(AsyncFiles.read_text)
    write = method(AsyncFiles.write)
    list = method(AsyncFiles.list)
    stat = method(AsyncFiles.stat)
    mkdir = method(AsyncFiles.mkdir)
    move = method(AsyncFiles.move)
    remove = method(AsyncFiles.remove)
    upload = method(AsyncFiles.upload)
    download = method(AsyncFiles.download)


def _name(path: StrPath) -> str:
    """Refuse what the `os` module would, in its way."""
    name = os.fsdecode(path)
    if "\0" in name:
        raise ValueError(f"embedded null byte in the path {name!r}")
    if not 0 < len(os.fsencode(name)) <= records.MAX_NAME:
        number = errno.ENAMETOOLONG if name else errno.ENOENT
        raise OSError(number, os.strerror(number), name)
    return name
