"""File operations for the envd routes. Each runs as a job in the sandbox, never on host paths."""

from __future__ import annotations

import contextlib
import datetime
import errno
import posixpath
import stat
from collections.abc import AsyncGenerator, Iterator

from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.guest.files.records import Detail
from ringfence.sandbox import internal
from ringfence.sandbox.files.transfer import Operation
from ringfence.server.e2b.envd.rpc import Message
from ringfence.server.e2b.instance import Instance, Quotas
from ringfence.server.http import HttpError

MAX_LISTED = 100_000
MAX_LISTING = 32 << 20  # bytes, with each entry's whole path
METADATA = "user.e2b."  # what the names of its extended attributes begin with
_TYPES = {
    stat.S_IFREG: "FILE_TYPE_FILE",
    stat.S_IFDIR: "FILE_TYPE_DIRECTORY",
    stat.S_IFLNK: "FILE_TYPE_SYMLINK",
}


class EntryInfo(Message):
    name: str
    path: str
    type: str
    size: int
    mode: int
    permissions: str
    owner: str
    group: str
    modified_time: datetime.datetime
    metadata: dict[str, str]
    is_symlink: bool = False
    symlink_target: str | None = None


def entry_info(top: str, detail: Detail) -> EntryInfo:
    path = posixpath.normpath(f"{top.rstrip('/')}/{detail.name}")
    folder, name = posixpath.split(path)
    return EntryInfo(
        name or "/",
        path,
        _TYPES.get(stat.S_IFMT(detail.mode), "FILE_TYPE_UNSPECIFIED"),
        detail.size,
        stat.S_IMODE(detail.mode),
        stat.filemode(detail.mode),
        detail.owner,
        detail.group,
        datetime.datetime.fromtimestamp(detail.mtime_ns / 1e9, datetime.UTC),
        {k.removeprefix(METADATA): v for k, v in detail.attributes if k.startswith(METADATA)},
        bool(detail.link),
        posixpath.normpath(posixpath.join(folder, detail.link)) if detail.link else None,
    )


class FileJobs:
    def __init__(self, instance: Instance) -> None:
        self._box = instance.box
        self._quotas = instance.attached(Quotas)
        self.slot = self._quotas.file_jobs.slot

    def resolve(self, path: str) -> str:
        """The absolute path inside. Relative paths and `~` start at the working folder."""
        if path == "~" or path.startswith("~/"):
            path = f".{path[1:]}"
        if "\0" in path or len(path.encode()) > records.MAX_NAME:
            raise HttpError(400, f"a path has at most {records.MAX_NAME} bytes, and no NUL")
        return internal.path_inside(
            self._box, posixpath.normpath(posixpath.join(self._box.cwd, path))
        )

    def job(self, operation: str, *arguments: object) -> Operation:
        return internal.file_job(self._box, operation, *arguments)

    async def describe(self, path: str) -> EntryInfo:
        async with self.slot():
            try:
                with self.job("details", path, 0) as job:
                    data = await job.answer(records.MAX_DETAIL)
            except NotADirectoryError:
                raise OSError(errno.ENOENT, "A file is in the place of its folder", path) from None
        reader = records.DetailReader()
        reader.feed(data or b"")
        if (detail := reader.take()) is None:
            raise wire.ProtocolError("no description of the file")
        return entry_info(path, detail)

    async def is_folder(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (await self.describe(path)).type == _TYPES[stat.S_IFDIR]
        return False

    async def folder(self, cwd: str) -> str:
        if not await self.is_folder(path := self.resolve(cwd)):
            raise HttpError(400, f"cwd: {path!r} is no folder in the sandbox; make it first")
        return path

    async def entries(self, path: str, depth: int) -> list[EntryInfo]:
        reader, size = records.DetailReader(), 0
        found: list[EntryInfo] = []

        def add(data: bytes) -> None:
            nonlocal size
            reader.feed(data)
            size += len(data)
            for detail in iter(reader.take, None):
                found.append(entry_info(path, detail))
                size += len(path) * (1 + bool(detail.link))
                if len(found) > MAX_LISTED or size > MAX_LISTING:
                    limits = f"{MAX_LISTED:,} entries or {MAX_LISTING >> 20}MiB"
                    raise HttpError(400, f"the list is over {limits}; ask for less depth")

        async with self.slot():
            with self.job("details", path, depth) as job:
                await job.pour(add)
        return found

    async def content(self, path: str) -> AsyncGenerator[bytes, None]:
        async with self._quotas.transfers.slot():
            with self.job("read", path, 1 << 62) as job:
                while piece := await job.receive():
                    yield piece

    async def store(
        self, paths: list[str], pieces: Iterator[bytes], size: int, metadata: dict[str, str]
    ) -> None:
        """`pieces` are the records of the files at `paths`."""
        async with self.slot(), internal.reserve_disk(self._box, size) as space:
            with self.job("store", paths, space, METADATA, metadata) as job:
                await job.send(pieces, from_disk=size > records.CHUNK)
