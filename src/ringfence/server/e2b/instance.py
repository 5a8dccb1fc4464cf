"""One running sandbox of the E2B server, and the quotas on what its clients hold in the server."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from ringfence.policy import format_size
from ringfence.sandbox import internal
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.server.http import RETRY_AFTER, HttpError

HOME = "/home/user"
_MAX_SAMPLES = 120

MAX_STREAMS = 128
MAX_PROCESSES = 128
MAX_WATCHES = 16
MAX_FILE_JOBS = 8  # File jobs run outside the sandbox's own limits.
MAX_TRANSFERS = 32
MAX_QUEUED = 512
MAX_ARRIVING = 32 << 20
MAX_UNREAD_INPUT = 32 << 20
MAX_SPOOLED = 1 << 30  # or the limit of one upload, if that is more


class UsageSample(NamedTuple):
    time: float
    cores: float  # average use since the previous sample
    memory: int
    disk: int


class Attachment(Protocol):
    def close(self) -> Awaitable[None] | None: ...


A = TypeVar("A", bound=Attachment)


def not_found(sandbox_id: str) -> HttpError:
    """The error of a data route. The SDKs recognise a dead sandbox by this status and text."""
    return HttpError(502, f"the sandbox {sandbox_id[:80]!r} was not found")


class Instance:
    """A sandbox while it runs. Resuming a paused sandbox makes a new instance."""

    def __init__(self, sandbox_id: str, box: AsyncSandbox, env: dict[str, str]) -> None:
        self.id, self.box = sandbox_id, box
        self.env = env
        """The client's variables, for each process and interpreter that a route starts."""
        self.ended = asyncio.Event()
        self.samples: deque[UsageSample] = deque(maxlen=_MAX_SAMPLES)
        self._last = time.monotonic(), 0.0
        self._attached: dict[object, Any] = {}

    def attached(self, make: Callable[[Instance], A]) -> A:
        """Per-instance state: `make(self)`, made on first use and closed at the end."""
        if self.ended.is_set():
            raise not_found(self.id)
        if make not in self._attached:
            self._attached[make] = make(self)
        found: A = self._attached[make]
        return found

    @property
    def is_broken(self) -> bool:
        return bool(internal.problem(self.box))

    def sample(self) -> None:
        """Add a usage sample. One that comes within a second of the last replaces it."""
        sample = internal.sample(self.box)
        now, (before, cpu_time) = time.monotonic(), self._last
        cores = (sample.cpu_time - cpu_time) / max(now - before, 1e-3)
        if self.samples and now - before < 1:
            cores = self.samples.pop().cores
        else:
            self._last = now, sample.cpu_time
        self.samples.append(UsageSample(time.time(), cores, sample.memory, sample.disk))

    async def narrow(self, only: tuple[str, ...], deny: tuple[str, ...]) -> None:
        await internal.narrow_network(self.box, only, deny)

    async def end(self) -> None:
        self.ended.set()
        try:
            await self.box.close()
        finally:
            while self._attached:
                if (closing := self._attached.popitem()[1].close()) is not None:
                    await closing


class Quota:
    """A counter with a limit. Going over it raises a 429."""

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
        """Hold an amount that changes. Gives a function that sets the current amount."""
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


class WaitQueue:
    """Serves a fixed number of callers at once. A bounded number of others wait."""

    def __init__(self, served: int, what: str) -> None:
        self._served, self._waiting = asyncio.Semaphore(served), Quota(MAX_QUEUED, what)

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        with self._waiting.hold():
            async with self._served:
                yield


class Quotas:
    """One sandbox's quotas. They are separate, so a full one can't block the call that frees it."""

    def __init__(self, instance: Instance) -> None:
        processes = min(MAX_PROCESSES, instance.box.policy.processes or MAX_PROCESSES)
        self.processes = Quota(processes, "commands running")
        self.streams = Quota(MAX_STREAMS, "streams open")
        self.watches = Quota(MAX_WATCHES, "watches")
        self.file_jobs = WaitQueue(MAX_FILE_JOBS, "file calls waiting")
        self.transfers = WaitQueue(MAX_TRANSFERS, "uploads and downloads waiting")
        self.arriving = Quota(MAX_ARRIVING, "requests on their way")
        self.unread_input = Quota(MAX_UNREAD_INPUT, "input that no command has read")
        self.spooled = Quota(MAX_SPOOLED, "uploads on their way")

    def close(self) -> None:
        """Nothing to do: each holder releases its own share."""
