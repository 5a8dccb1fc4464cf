"""What each key has: its sandboxes, running or paused, and its snapshots."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator

from ringfence.server.errors import HttpError
from ringfence.server.hosted import Hosted
from ringfence.server.store import Record


class Entry:
    """A sandbox from its creation to its end, through every pause."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.hosted: Hosted | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.turn = asyncio.Lock()
        """Held by whatever starts, saves or ends it."""

    def running(self) -> Hosted:
        if self.hosted is None:
            raise HttpError(409, f"the sandbox {self.record.id} is paused; connect to resume it")
        return self.hosted


class Account:
    """What one key has."""

    def __init__(self) -> None:
        self.sandboxes: dict[str, Entry] = {}
        self.stored: dict[str, Record] = {}
        self.running = 0
        self.saving = asyncio.Lock()  # One at a time, so that a quota holds between two checks.

    def snapshots(self) -> Iterator[Record]:
        return (record for record in self.stored.values() if record.kind == "snapshot")

    def snapshot(self, name: str) -> Record | None:
        return next((each for each in self.snapshots() if name in (each.id, each.name)), None)
