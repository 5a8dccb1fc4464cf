"""Hands a sandbox's events to the user's callback: in order, and never on the loop's thread."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ringfence.events import Event
from ringfence.sandbox import loop
from ringfence.sandbox.waiting import Bell

if TYPE_CHECKING:
    from ringfence.redaction import Redactor

MAX_WAITING = 10_000


class Reporter:
    def __init__(
        self, callback: Callable[[Event], object] | None, redactor: Redactor | None
    ) -> None:
        self.redactor = redactor
        self._callback = callback
        self.is_heard = callback is not None
        self._waiting: deque[Event] = deque(maxlen=MAX_WAITING)
        self._busy = False
        self._thread: int | None = None
        self._bell = Bell()

    def emit(self, kind: str, /, **data: Any) -> None:
        """Hold the loop's lock."""
        if self._callback:
            self._waiting.append(Event(kind, self.redactor.value(data) if self.redactor else data))
            if not self._busy:
                self._busy = True
                loop.in_background(self._deliver)

    async def flush(self) -> None:
        if self._busy and self._thread != threading.get_ident():
            await self._bell.until(lambda: not self._busy)

    def _deliver(self) -> None:
        self._thread = threading.get_ident()
        while True:
            with loop.lock:
                if not self._waiting or not self._callback:
                    self._busy, self._thread = False, None
                    return self._bell.ring()
                event = self._waiting.popleft()
            try:
                self._callback(event)
            except BaseException:
                # There is no caller to raise it to, and the limits must go on being enforced.
                sys.excepthook(*sys.exc_info())
