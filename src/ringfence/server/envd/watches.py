"""Watches on a sandbox's folders."""

from __future__ import annotations

import asyncio
import contextlib
import secrets

import msgspec

from ringfence.guest.files import records
from ringfence.server.envd.allowances import Allowances
from ringfence.server.envd.places import Entry, Places, entry
from ringfence.server.envd.rpc import Message
from ringfence.server.errors import HttpError, unsupported
from ringfence.server.hosted import Hosted

MAX_BATCH = 1 << 20  # bytes of changes in one answer; the rest wait for the next


class WatchFolder(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False


class Change(Message):
    name: str
    type: str
    entry: Entry | None = None


class Watch:
    """Changes that nobody takes wait in the sandbox, so they cost the server one window."""

    def __init__(self, hosted: Hosted, asked: WatchFolder) -> None:
        if hosted.box.backend == "wasm":
            raise unsupported("watches on the wasm back end", "list the folder again instead")
        places = Places(hosted)
        self._path = places.resolve(asked.path)
        self._reader = records.DetailReader()
        self._turn = asyncio.Lock()
        self._marks_due = 1
        with contextlib.ExitStack() as held:
            held.enter_context(hosted.attached(Allowances).watches.hold())
            job = places.job("watch", self._path, asked.recursive, asked.include_entry)
            self._job = held.enter_context(job)
            self.close = held.pop_all().close

    async def next(self) -> Change | None:
        """The next change, or nothing for a mark or a sign of life."""
        await asyncio.sleep(0)  # In a flood, nothing below would suspend.
        while (detail := self._reader.take()) is None:
            if not (data := await self._job.receive()):
                raise HttpError(500, "the watch has ended; watch again")
            self._reader.feed(data)
        if detail.change not in records.CHANGES:
            self._marks_due = max(0, self._marks_due - (detail.change == records.MARK))
            return None
        described = entry(self._path, detail) if detail.mode else None
        return Change(detail.name, f"EVENT_TYPE_{detail.change.upper()}", described)

    async def begun(self) -> None:
        while self._marks_due:
            await self.next()

    async def so_far(self) -> list[Change]:
        """All that was done before this call. The guest marks the place when it is asked to."""
        changes, size = [], 0
        async with self._turn:
            self._marks_due += 1
            await self._job.write(b".")
            try:
                while self._marks_due and size < MAX_BATCH:
                    size += 64
                    if change := await self.next():
                        changes.append(change)
                        size += len(msgspec.json.encode(change))
            except OSError:
                if not changes:  # Otherwise the next call tells of it.
                    raise
        return changes


class Watchers:
    """The watches that clients poll."""

    def __init__(self, hosted: Hosted) -> None:
        self._hosted = hosted
        self._by_id: dict[str, Watch] = {}

    async def create(self, asked: WatchFolder) -> str:
        watch = Watch(self._hosted, asked)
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
