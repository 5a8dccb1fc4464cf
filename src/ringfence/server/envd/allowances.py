"""How much of the server the clients of one sandbox may hold at once."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from ringfence.policy import format_size
from ringfence.server.errors import RETRY_AFTER, HttpError
from ringfence.server.hosted import Hosted

MAX_STREAMS = 128
MAX_PROCESSES = 128
MAX_WATCHES = 16
MAX_FILE_CALLS = 512
MAX_FILE_JOBS = 8  # of those calls; the others wait
MAX_TRANSFERS = 64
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

    def take(self, amount: int) -> None:
        if self._used + amount > self.limit:
            shown = self.limit if self.limit < 1 << 20 else f"{format_size(self.limit)} of"
            message = f"a sandbox has at most {shown} {self._what}; end some, or try again"
            raise HttpError(429, message, RETRY_AFTER)
        self._used += amount

    def give_back(self, amount: int) -> None:
        self._used -= amount


class Allowances:
    """Each is apart, so that a full one never stops the call that would make room in it."""

    def __init__(self, hosted: Hosted) -> None:
        processes = min(MAX_PROCESSES, hosted.box.policy.processes or MAX_PROCESSES)
        self.processes = Allowance(processes, "commands running")
        self.streams = Allowance(MAX_STREAMS, "streams open")
        self.watches = Allowance(MAX_WATCHES, "watches")
        self.file_calls = Allowance(MAX_FILE_CALLS, "file calls waiting")
        self.file_jobs = asyncio.Semaphore(MAX_FILE_JOBS)
        self.transfers = Allowance(MAX_TRANSFERS, "uploads and downloads going on")
        self.arriving = Allowance(MAX_ARRIVING, "requests on their way")
        self.unread_input = Allowance(MAX_UNREAD_INPUT, "input that no command has read")
        self.spooled = Allowance(MAX_SPOOLED, "uploads on their way")

    def close(self) -> None:
        """Whoever holds some gives it back."""
