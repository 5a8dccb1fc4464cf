"""How much of the server the clients of one sandbox may hold at once."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from ringfence.policy import format_size
from ringfence.server.errors import RETRY_AFTER, HttpError
from ringfence.server.hosted import Hosted

MAX_STREAMS = 128
MAX_PROCESSES = 128
MAX_WATCHES = 16
MAX_FILE_JOBS = 8  # They are outside the sandbox's own limits.
MAX_TRANSFERS = 32
MAX_IN_LINE = 512
MAX_ARRIVING = 32 << 20
MAX_UNREAD_INPUT = 32 << 20
MAX_SPOOLED = 1 << 30  # or the limit of one upload, if that is more


class Allowance:
    def __init__(self, limit: int, what: str) -> None:
        self.limit, self._what, self._used = limit, what, 0

    @contextlib.contextmanager
    def hold(self, amount: int = 1) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)

    @contextlib.contextmanager
    def varying(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that is told how much the block holds by now."""
        held = 0

        def count(amount: int) -> None:
            nonlocal held
            self.take(amount - held)
            held = amount

        try:
            yield count
        finally:
            self.give_back(held)

    def take(self, amount: int) -> None:
        if self._used + amount > self.limit:
            shown = self.limit if self.limit < 1 << 20 else f"{format_size(self.limit)} of"
            message = f"a sandbox has at most {shown} {self._what}; end some, or try again"
            raise HttpError(429, message, RETRY_AFTER)
        self._used += amount

    def give_back(self, amount: int) -> None:
        self._used -= amount


class Line:
    """Some are served at once, and the others wait."""

    def __init__(self, served: int, what: str) -> None:
        self._served, self._waiting = asyncio.Semaphore(served), Allowance(MAX_IN_LINE, what)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        with self._waiting.hold():
            async with self._served:
                yield


class Allowances:
    """Each is apart, so that a full one never stops the call that would make room in it."""

    def __init__(self, hosted: Hosted) -> None:
        processes = min(MAX_PROCESSES, hosted.box.policy.processes or MAX_PROCESSES)
        self.processes = Allowance(processes, "commands running")
        self.streams = Allowance(MAX_STREAMS, "streams open")
        self.watches = Allowance(MAX_WATCHES, "watches")
        self.file_jobs = Line(MAX_FILE_JOBS, "file calls waiting")
        self.transfers = Line(MAX_TRANSFERS, "uploads and downloads waiting")
        self.arriving = Allowance(MAX_ARRIVING, "requests on their way")
        self.unread_input = Allowance(MAX_UNREAD_INPUT, "input that no command has read")
        self.spooled = Allowance(MAX_SPOOLED, "uploads on their way")

    def close(self) -> None:
        """Whoever holds some gives it back."""
