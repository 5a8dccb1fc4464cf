"""What uvicorn leaves unlimited: how many connections there are, and how slow each may be."""

from __future__ import annotations

import asyncio
import resource

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEAD = 32 << 10
HEAD_TIME = 10.0
IDLE_TIME = 120  # Longer than clients and balancers keep a connection, so that they close first.
UNREAD_TIME = 300.0
MAX_CONNECTIONS = 4096


class Connection(H11Protocol):
    _head_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None
    _heard = 0.0

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._heard = self.loop.time()
        self._expect_head()
        # Sandboxes need most of the descriptors.
        most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        if len(self.connections) > most:
            # Whoever holds connections without a word loses them, and so can't shut others out.
            idle = (
                c for c in self.connections if isinstance(c, Connection) and not c._is_answering
            )
            oldest = min(idle, key=lambda each: each._heard)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def data_received(self, data: bytes) -> None:
        before, self._heard = self.cycle, self.loop.time()
        super().data_received(data)
        if self.cycle is not before and self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
        elif not self._is_answering:
            self._expect_head()  # That also bounds the rest of a body that was refused.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_TIME, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in (self._head_timer, self._unread_timer, self.timeout_keep_alive_task):
            if timer:
                timer.cancel()

    def _expect_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_TIME, self.transport.abort)
