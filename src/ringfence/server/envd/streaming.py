"""A response that is sent as it is made, and that ends its maker when the client leaves."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ringfence.server.errors import HttpError


class Streamed(Response):
    def __init__(self, body: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(headers)
        self._body = body
        self._first = b""

    async def begun(self) -> Streamed:
        """Make the first piece now, while a failure can still have a status of its own."""
        self._first = await anext(self._body, b"")
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._body):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            sending = asyncio.create_task(self._send_all(send))
            leaving = asyncio.create_task(_departure(receive))
            try:
                await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                sending.cancel()
                leaving.cancel()
                await asyncio.wait([sending])
            # After a failure the body has no proper end, which is how the client learns of it.
            with contextlib.suppress(HttpError, asyncio.CancelledError):
                sending.result()

    async def _send_all(self, send: Send) -> None:
        if self._first:
            await send(_piece(self._first))
        async for piece in self._body:
            await send(_piece(piece))
            await asyncio.sleep(0)  # Neither side need ever wait, and others must get a turn.
        await send({"type": "http.response.body"})


def _piece(data: bytes) -> dict[str, object]:
    return {"type": "http.response.body", "body": data, "more_body": True}


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
