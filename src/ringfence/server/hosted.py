"""One running sandbox, as the data routes see it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from ringfence.sandbox.lasting import AsyncSandbox
from ringfence.server.errors import HttpError

HOME = "/home/user"


class Attachment(Protocol):
    def close(self) -> Awaitable[None] | None: ...


A = TypeVar("A", bound=Attachment)


def not_found(sandbox_id: str) -> HttpError:
    """For a data route. The SDKs know a dead sandbox by this status and these words."""
    return HttpError(502, f"the sandbox {sandbox_id[:80]!r} was not found")


class Hosted:
    """It lasts as long as its box: after a pause and a resume, there is a new one."""

    def __init__(
        self, sandbox_id: str, box: AsyncSandbox, env: dict[str, str], access_token: str
    ) -> None:
        self.id, self.box, self.access_token = sandbox_id, box, access_token
        self.env = env
        """The client's variables, for each process and interpreter that a route starts."""
        self.ended = asyncio.Event()
        self._attached: dict[object, Any] = {}

    def attached(self, make: Callable[[Hosted], A]) -> A:
        """The one `make(self)` of this sandbox. Its `close` is called when the box has ended."""
        if self.ended.is_set():
            raise not_found(self.id)
        if make not in self._attached:
            self._attached[make] = make(self)
        found: A = self._attached[make]
        return found

    async def end(self) -> None:
        self.ended.set()
        try:
            await self.box.close()
        finally:
            while self._attached:
                if (closing := self._attached.popitem()[1].close()) is not None:
                    await closing
