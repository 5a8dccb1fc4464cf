"""Runs one cell, and streams its events as lines of JSON for as long as the client stays."""

from __future__ import annotations

import asyncio
import itertools
import json
from collections.abc import Iterable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ringfence.errors import RingfenceError
from ringfence.server.contexts import events
from ringfence.server.contexts.events import Event
from ringfence.server.contexts.roster import Entry

MEDIA_TYPE = "application/x-ndjson"
# `print` writes its words and its newline apart, and clients expect them in one event.
_GATHER_TIME = 0.02
_GATHER_SIZE = 1 << 16


class Execution(Response):
    def __init__(self, entry: Entry, code: str, env: Mapping[str, str]) -> None:
        self._entry, self._code, self._env = entry, code, env
        self._held: list[tuple[str, str]] = []
        self._size = 0
        self._has_output = asyncio.Event()
        self._sending = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        headers = [(b"content-type", MEDIA_TYPE.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        jobs = (self._run(), self._trickle(), _until_gone(receive))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            # That interrupts the cell. The clients' own `timeout` is no more than hanging up.
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            task.result()

    async def _run(self) -> None:
        try:
            result, number = await self._entry.execute(self._code, self._env, self._hold)
        except RingfenceError as refusal:
            last = [events.error(type(refusal).__name__, str(refusal))]
        else:
            count = {"type": "number_of_executions", "execution_count": number}
            last = [count, *events.outcome(result)]
        await self._flush([*last, {"type": "end_of_execution"}])

    async def _hold(self, stream: str, text: str) -> None:
        self._held.append((stream, text))
        self._size += len(text)
        self._has_output.set()
        if self._size >= _GATHER_SIZE:  # The cell waits for a client that is slow to read.
            await self._flush()

    async def _trickle(self) -> None:
        while await self._has_output.wait():
            await asyncio.sleep(_GATHER_TIME)
            await self._flush()

    async def _flush(self, last: Iterable[Event] = ()) -> None:
        """With `last`, the response ends."""
        async with self._sending:
            held, self._held, self._size = self._held, [], 0
            self._has_output.clear()
            outputs = [
                events.output(stream, "".join(text for _, text in pieces))
                for stream, pieces in itertools.groupby(held, lambda piece: piece[0])
            ]
            if body := b"".join(map(_line, [*outputs, *last])):
                await self._send(
                    {"type": "http.response.body", "body": body, "more_body": not last}
                )


def _line(event: Event) -> bytes:
    """In ASCII, since the clients also end a line at U+2028 and the like."""
    try:
        return json.dumps(event, allow_nan=False).encode() + b"\n"
    except (ValueError, RecursionError):
        return _line(events.error("ValueError", "a display is nested too deeply or holds NaN"))


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
