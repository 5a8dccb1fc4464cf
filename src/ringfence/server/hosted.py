"""One running sandbox, as the data routes see it."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from ringfence.sandbox.runtime import loop
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.server.errors import HttpError

HOME = "/home/user"
_READINGS = 120


class Reading(NamedTuple):
    time: float
    cores: float  # in use since the reading before
    memory: int
    disk: int


class Attachment(Protocol):
    def close(self) -> Awaitable[None] | None: ...


A = TypeVar("A", bound=Attachment)


def not_found(sandbox_id: str) -> HttpError:
    """For a data route. The SDKs know a dead sandbox by this status and these words."""
    return HttpError(502, f"the sandbox {sandbox_id[:80]!r} was not found")


class Hosted:
    """It lasts as long as its box: after a pause and a resume, there is a new one."""

    def __init__(self, sandbox_id: str, box: AsyncSandbox, env: dict[str, str]) -> None:
        self.id, self.box = sandbox_id, box
        self.env = env
        """The client's variables, for each process and interpreter that a route starts."""
        self.ended = asyncio.Event()
        self.readings: deque[Reading] = deque(maxlen=_READINGS)
        self._last = time.monotonic(), 0.0
        self._attached: dict[object, Any] = {}

    def attached(self, make: Callable[[Hosted], A]) -> A:
        """The one `make(self)` of this sandbox. Its `close` is called when the box has ended."""
        if self.ended.is_set():
            raise not_found(self.id)
        if make not in self._attached:
            self._attached[make] = make(self)
        found: A = self._attached[make]
        return found

    @property
    def is_broken(self) -> bool:
        return bool(self.box._session.connection.problem)

    def sample(self) -> None:
        """Add a reading. Within one second, it takes the place of the last."""
        with loop.lock:
            sample = self.box._session.monitor.refresh()
        now, (before, cpu_time) = time.monotonic(), self._last
        cores = (sample.cpu_time - cpu_time) / max(now - before, 1e-3)
        if self.readings and now - before < 1:
            cores = self.readings.pop().cores
        else:
            self._last = now, sample.cpu_time
        self.readings.append(Reading(time.time(), cores, sample.memory, sample.disk))

    async def narrow(self, only: tuple[str, ...], deny: tuple[str, ...]) -> None:
        await self.box._session._egress.narrow(only, deny)

    async def end(self) -> None:
        self.ended.set()
        try:
            await self.box.close()
        finally:
            while self._attached:
                if (closing := self._attached.popitem()[1].close()) is not None:
                    await closing
