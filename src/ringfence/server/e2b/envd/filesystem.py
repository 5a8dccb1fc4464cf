"""envd's `filesystem.Filesystem` service: stat, list, mkdir, move, remove and watch."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from typing import Annotated

import msgspec

from ringfence.guest.files import records
from ringfence.server.e2b.envd import rpc
from ringfence.server.e2b.envd.file_jobs import EntryInfo, FileJobs, entry_info
from ringfence.server.e2b.envd.rpc import Message
from ringfence.server.e2b.instance import Instance, Quotas
from ringfence.server.http import HttpError, unsupported

MAX_BATCH = 1 << 20  # bytes of changes in one answer; the rest wait for the next


class WatchFolder(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False


class Change(Message):
    name: str
    type: str
    entry: EntryInfo | None = None


class Watch:
    """Watches a folder. Unread changes queue in the sandbox, and not in the server."""

    def __init__(self, instance: Instance, asked: WatchFolder) -> None:
        if instance.box.backend == "wasm":
            raise unsupported("watches on the wasm back end", "list the folder again instead")
        jobs = FileJobs(instance)
        self._path = jobs.resolve(asked.path)
        self._reader = records.DetailReader()
        self._lock = asyncio.Lock()
        self._marks_due = 1
        with contextlib.ExitStack() as held:
            held.enter_context(instance.attached(Quotas).watches.hold())
            job = jobs.job("watch", self._path, asked.recursive, asked.include_entry)
            self._job = held.enter_context(job)
            self.close = held.pop_all().close

    async def next(self) -> Change | None:
        """The next change, or None if the guest sent a mark or a keep-alive."""
        await asyncio.sleep(0)  # In a flood, nothing below would suspend.
        while (detail := self._reader.take()) is None:
            if not (data := await self._job.receive()):
                raise HttpError(500, "the watch has ended; watch again")
            self._reader.feed(data)
        if detail.change not in records.CHANGES:
            self._marks_due = max(0, self._marks_due - (detail.change == records.MARK))
            return None
        described = entry_info(self._path, detail) if detail.mode else None
        return Change(detail.name, f"EVENT_TYPE_{detail.change.upper()}", described)

    async def begun(self) -> None:
        while self._marks_due:
            await self.next()

    async def so_far(self) -> list[Change]:
        """The changes made before this call. The guest is asked to mark that point."""
        changes, size = [], 0
        async with self._lock:
            self._marks_due += 1
            await self._job.write(b".")
            try:
                while self._marks_due and size < MAX_BATCH:
                    size += 64
                    if change := await self.next():
                        changes.append(change)
                        size += len(msgspec.json.encode(change))
            except OSError:
                if not changes:  # If there are changes, the next call raises the error.
                    raise
        return changes


class Watchers:
    """The watches that clients poll."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._by_id: dict[str, Watch] = {}

    async def create(self, asked: WatchFolder) -> str:
        watch = Watch(self._instance, asked)
        try:
            await watch.begun()
        except BaseException:
            watch.close()
            raise
        self._by_id[name := secrets.token_hex(8)] = watch
        return name

    def find(self, name: str) -> Watch:
        if name not in self._by_id:
            raise HttpError(404, f"the watcher {name[:64]!r} is not running")
        return self._by_id[name]

    def remove(self, name: str) -> None:
        self.find(name).close()
        del self._by_id[name]

    def close(self) -> None:
        while self._by_id:
            self._by_id.popitem()[1].close()


class At(Message):
    path: str = ""


class ListFolder(At):
    depth: Annotated[int, msgspec.Meta(ge=0)] = 1


class Move(Message):
    source: str
    destination: str


class Described(Message):
    entry: EntryInfo


class Listing(Message):
    entries: list[EntryInfo]


class Watcher(Message):
    watcher_id: str


class Changes(Message):
    events: list[Change]


async def describe(instance: Instance, asked: At) -> Described:
    """Describe a file, folder or link."""
    jobs = FileJobs(instance)
    return Described(await jobs.describe(jobs.resolve(asked.path)))


async def list_folder(instance: Instance, asked: ListFolder) -> Listing:
    """List a folder, to some depth."""
    jobs, depth = FileJobs(instance), min(asked.depth or 1, records.MAX_DEPTH)
    return Listing(await jobs.entries(jobs.resolve(asked.path), depth))


async def make_folder(instance: Instance, asked: At) -> Described:
    """Make a folder and its parents."""
    jobs = FileJobs(instance)
    if await jobs.is_folder(path := jobs.resolve(asked.path)):
        raise HttpError(409, f"the folder {path!r} exists already")
    async with jobs.slot():
        await instance.box.files.mkdir(path)
    return Described(await jobs.describe(path))


async def move(instance: Instance, asked: Move) -> Described:
    """Give a file or folder a new path."""
    jobs = FileJobs(instance)
    source, destination = jobs.resolve(asked.source), jobs.resolve(asked.destination)
    async with jobs.slot():
        await instance.box.files.move(source, destination)
    return Described(await jobs.describe(destination))


async def remove(instance: Instance, asked: At) -> Message:
    """Remove a file, or a folder with all that is in it. One that isn't there is fine."""
    jobs = FileJobs(instance)
    async with jobs.slot():
        with contextlib.suppress(FileNotFoundError):
            await instance.box.files.remove(jobs.resolve(asked.path))
    return Message()


async def watch_folder(
    instance: Instance, asked: WatchFolder, timeout: float | None
) -> rpc.Messages:
    """Stream the changes in a folder."""
    with contextlib.closing(Watch(instance, asked)) as watch:
        await watch.begun()
        yield {"start": {}}
        while True:
            if change := await watch.next():
                yield {"filesystem": change}


async def create_watcher(instance: Instance, asked: WatchFolder) -> Watcher:
    """Start to keep the changes in a folder."""
    return Watcher(await instance.attached(Watchers).create(asked))


async def watcher_events(instance: Instance, asked: Watcher) -> Changes:
    """Take the changes that a watcher has kept."""
    return Changes(await instance.attached(Watchers).find(asked.watcher_id).so_far())


async def remove_watcher(instance: Instance, asked: Watcher) -> Message:
    """Stop a watcher."""
    instance.attached(Watchers).remove(asked.watcher_id)
    return Message()


_SERVICE = "/filesystem.Filesystem"
ROUTES = [
    rpc.unary(f"{_SERVICE}/Stat", describe, At, Described),
    rpc.unary(f"{_SERVICE}/ListDir", list_folder, ListFolder, Listing),
    rpc.unary(f"{_SERVICE}/MakeDir", make_folder, At, Described),
    rpc.unary(f"{_SERVICE}/Move", move, Move, Described),
    rpc.unary(f"{_SERVICE}/Remove", remove, At),
    rpc.server_stream(f"{_SERVICE}/WatchDir", watch_folder, WatchFolder, {"keepalive": {}}),
    rpc.unary(f"{_SERVICE}/CreateWatcher", create_watcher, WatchFolder, Watcher),
    rpc.unary(f"{_SERVICE}/GetWatcherEvents", watcher_events, Watcher, Changes),
    rpc.unary(f"{_SERVICE}/RemoveWatcher", remove_watcher, Watcher),
]
