"""The methods of `filesystem.Filesystem`: the SDKs' `files`, but for reading and writing."""

from __future__ import annotations

import contextlib
from typing import Annotated

import msgspec

from ringfence.guest.files import records
from ringfence.server.envd import rpc
from ringfence.server.envd.places import Entry, Places
from ringfence.server.envd.rpc import Message
from ringfence.server.envd.watches import Change, Watch, Watchers, WatchFolder
from ringfence.server.errors import HttpError
from ringfence.server.hosted import Hosted


class At(Message):
    path: str = ""


class ListFolder(At):
    depth: Annotated[int, msgspec.Meta(ge=0)] = 1


class Move(Message):
    source: str
    destination: str


class Described(Message):
    entry: Entry


class Listing(Message):
    entries: list[Entry]


class Watcher(Message):
    watcher_id: str


class Changes(Message):
    events: list[Change]


async def describe(hosted: Hosted, asked: At) -> Described:
    """Describe a file, folder or link."""
    places = Places(hosted)
    return Described(await places.describe(places.resolve(asked.path)))


async def list_folder(hosted: Hosted, asked: ListFolder) -> Listing:
    """List a folder, to some depth."""
    places, depth = Places(hosted), min(asked.depth or 1, records.MAX_DEPTH)
    return Listing(await places.entries(places.resolve(asked.path), depth))


async def make_folder(hosted: Hosted, asked: At) -> Described:
    """Make a folder and its parents."""
    places = Places(hosted)
    if await places.is_folder(path := places.resolve(asked.path)):
        raise HttpError(409, f"the folder {path!r} exists already")
    async with places.turn():
        await hosted.box.files.mkdir(path)
    return Described(await places.describe(path))


async def move(hosted: Hosted, asked: Move) -> Described:
    """Give a file or folder a new path."""
    places = Places(hosted)
    source, destination = places.resolve(asked.source), places.resolve(asked.destination)
    async with places.turn():
        await hosted.box.files.move(source, destination)
    return Described(await places.describe(destination))


async def remove(hosted: Hosted, asked: At) -> Message:
    """Remove a file, or a folder with all that is in it. One that isn't there is fine."""
    places = Places(hosted)
    async with places.turn():
        with contextlib.suppress(FileNotFoundError):
            await hosted.box.files.remove(places.resolve(asked.path))
    return Message()


async def watch_folder(hosted: Hosted, asked: WatchFolder, timeout: float | None) -> rpc.Messages:
    """Stream the changes in a folder."""
    with contextlib.closing(Watch(hosted, asked)) as watch:
        await watch.begun()
        yield {"start": {}}
        while True:
            if change := await watch.next():
                yield {"filesystem": change}


async def create_watcher(hosted: Hosted, asked: WatchFolder) -> Watcher:
    """Start to keep the changes in a folder."""
    return Watcher(await hosted.attached(Watchers).create(asked))


async def watcher_events(hosted: Hosted, asked: Watcher) -> Changes:
    """Take the changes that a watcher has kept."""
    return Changes(await hosted.attached(Watchers).find(asked.watcher_id).so_far())


async def remove_watcher(hosted: Hosted, asked: Watcher) -> Message:
    """Stop a watcher."""
    hosted.attached(Watchers).remove(asked.watcher_id)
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
