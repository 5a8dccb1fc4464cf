"""Runs one cell, and yields its events as lines of JSON."""

from __future__ import annotations

import asyncio
import itertools
import json
from collections.abc import AsyncGenerator, Iterable, Mapping

from ringfence.errors import RingfenceError
from ringfence.server.contexts import events
from ringfence.server.contexts.events import Event
from ringfence.server.contexts.roster import Entry

# `print` writes its words and its newline apart, and clients expect them in one event.
_GATHER_TIME = 0.02
_HELD_PIECES = 16  # With these unsent, the cell waits for its client.


async def lines(entry: Entry, code: str, env: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
    """Closing this interrupts the cell. The clients' own `timeout` is no more than hanging up."""
    held: asyncio.Queue[tuple[str, str] | None] = asyncio.Queue(_HELD_PIECES)

    async def run() -> list[Event]:
        try:
            result, number = await entry.execute(code, env, lambda *piece: held.put(piece))
        except RingfenceError as refusal:
            return [events.error(type(refusal).__name__, str(refusal))]
        count = {"type": "number_of_executions", "execution_count": number}
        return [count, *events.outcome(result)]

    def wake(_: object) -> None:
        if held.empty():
            held.put_nowait(None)

    running = asyncio.create_task(run())
    running.add_done_callback(wake)
    try:
        while not (running.done() and held.empty()):
            pieces = [await held.get()]
            if held.qsize() < _HELD_PIECES // 2:
                await asyncio.wait([running], timeout=_GATHER_TIME)
            pieces += [held.get_nowait() for _ in range(held.qsize())]
            if text := _encode(_joined(filter(None, pieces))):
                yield text
        yield _encode([*running.result(), {"type": "end_of_execution"}])
    finally:
        running.cancel()
        await asyncio.wait([running])


def _joined(pieces: Iterable[tuple[str, str]]) -> Iterable[Event]:
    for stream, same in itertools.groupby(pieces, lambda piece: piece[0]):
        yield events.output(stream, "".join(text for _, text in same))


def _encode(batch: Iterable[Event]) -> bytes:
    return "".join(f"{_line(event)}\n" for event in batch).encode()


def _line(event: Event) -> str:
    """In ASCII, since the clients also end a line at U+2028 and the like."""
    try:
        return json.dumps(event, allow_nan=False)
    except (ValueError, RecursionError):
        return _line(events.error("ValueError", "a display is nested too deeply or holds NaN"))
