"""A sandbox's code contexts: runs cells in them, and streams the events that E2B's SDKs read."""

from __future__ import annotations

import asyncio
import base64
import itertools
import json
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ringfence.errors import RingfenceError
from ringfence.guest.python import extracts
from ringfence.policy import run_limits
from ringfence.result import Result
from ringfence.sandbox.context import Context
from ringfence.sandbox.session import OnOutput
from ringfence.server.e2b.contexts import magics
from ringfence.server.e2b.instance import Instance, Quota
from ringfence.server.http import HttpError

MAX_CONTEXTS = 16  # besides each language's default one
MAX_CELLS = 32
MAX_OUTPUT = 16 << 20  # of one cell, where the policy has no limit: the server holds it all
_QUICK = 4096  # characters; longer code is translated on a thread
# `print` writes its words and its newline apart, and clients expect them in one event.
_GATHER_TIME = 0.02
_HELD_PIECES = 16  # With these unsent, the cell waits for its client.

Event: TypeAlias = dict[str, Any]

_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    extracts.TABLE: "data",
    extracts.CHART: "chart",
}
_NAMES = {"timeout": "TimeoutError", "memory": "MemoryError", "cancelled": "Cancelled"}


class CellContext:
    """One interpreter, under an id that stays the same when the interpreter is restarted."""

    def __init__(self, instance: Instance, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._instance = instance
        self._renew()

    def _renew(self) -> None:
        self.context = Context(self._instance.box, self.language, self._instance.env, self.cwd)
        self.count = 0

    async def restart(self) -> None:
        old = self.context
        self._renew()
        await old.close()

    async def execute(
        self, code: str, env: Mapping[str, str], on_output: OnOutput
    ) -> tuple[Result, int]:
        """The cell's result, and its number in this context."""
        context, cell = self.context, magics.Cell(code, [])
        self.count = number = self.count + 1
        if self.language == "python" and len(code) < _QUICK:
            cell = magics.translate(code)
        elif self.language == "python":
            cell = await asyncio.to_thread(magics.translate, code)
        limits = run_limits(self._instance.box.policy, {})
        if limits.output is None:
            limits = limits._replace(output=MAX_OUTPUT, overflow="truncate")
        return await context.execute(cell.code, limits, env, on_output, cell.commands), number


class Contexts:
    """The code contexts of one sandbox, including a default one for each language in use."""

    def __init__(self, instance: Instance) -> None:
        self.entries: dict[str, CellContext] = {}
        self.cells = Quota(MAX_CELLS, "cells running or waiting")
        self._instance = instance
        self._defaults: dict[str, CellContext] = {}

    def default(self, language: str) -> CellContext:
        if language not in self._defaults:
            self._defaults[language] = self._add(language, self._instance.box.cwd)
        return self._defaults[language]

    def create(self, language: str, cwd: str) -> CellContext:
        if len(self.entries) - len(self._defaults) >= MAX_CONTEXTS:
            raise HttpError(409, f"a sandbox can have {MAX_CONTEXTS} contexts; remove one first")
        return self._add(language, cwd)

    def _add(self, language: str, cwd: str) -> CellContext:
        entry = CellContext(self._instance, language, cwd)
        self.entries[entry.id] = entry
        return entry

    def find(self, context_id: str) -> CellContext:
        if context_id not in self.entries:
            raise HttpError(404, f"the context {context_id[:80]!r} was not found; create one")
        return self.entries[context_id]

    async def remove(self, context_id: str) -> None:
        entry = self.entries.pop(self.find(context_id).id)
        if self._defaults.get(entry.language) is entry:
            del self._defaults[entry.language]
        await entry.context.close()

    def close(self) -> None:
        """Forget the contexts. Their interpreters ended with the sandbox."""
        self.entries.clear()
        self._defaults.clear()


async def lines(
    entry: CellContext, code: str, env: Mapping[str, str]
) -> AsyncGenerator[bytes, None]:
    """Run a cell, and yield its events as lines of JSON.

    Closing the generator interrupts the cell. That is how an SDK's `timeout` works: it hangs up.
    """
    held: asyncio.Queue[tuple[str, str] | None] = asyncio.Queue(_HELD_PIECES)

    async def run() -> list[Event]:
        try:
            result, number = await entry.execute(code, env, lambda *piece: held.put(piece))
        except RingfenceError as refusal:
            return [error(type(refusal).__name__, str(refusal))]
        count = {"type": "number_of_executions", "execution_count": number}
        return [count, *outcome(result)]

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
        yield output(stream, "".join(text for _, text in same))


def _encode(batch: Iterable[Event]) -> bytes:
    return "".join(f"{_line(event)}\n" for event in batch).encode()


def _line(event: Event) -> str:
    """Encode an event in ASCII, since the SDKs also split lines at U+2028 and the like."""
    try:
        return json.dumps(event, allow_nan=False)
    except (ValueError, RecursionError):
        return _line(error("ValueError", "a display is nested too deeply or holds NaN"))


def output(stream: str, text: str) -> Event:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str = "") -> Event:
    traceback = traceback or f"{name}: {value}"
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def outcome(result: Result) -> Iterator[Event]:
    yield from _results(result)
    notes = [f"{denial.kind} refused: {denial.target}; {denial.fix}" for denial in result.denials]
    if result.truncated:
        notes.append("part of the output was dropped; print less, or save it to a file")
    if result.restarted:
        notes.append("the context's program ended, so its variables are lost; files are kept")
    for note in notes:
        yield output("stderr", f"ringfence: {note}\n")
    raised = result.error
    if result.reason not in ("exited", "signaled"):
        name = _NAMES.get(result.reason, "LimitError")
        yield error(name, result.message, raised.traceback if raised else "")
    elif raised:
        yield error(raised.name, raised.message, raised.traceback)
    elif not result.ok:
        yield error("ExitError", result.message)


def _results(result: Result) -> Iterator[Event]:
    # A value with rich forms is also a display: the last one with its text and something more.
    main = None
    for shown in result.displays if result.value is not None else ():
        if len(shown) > 1 and shown.get("text/plain") == result.value:
            main = shown
    for shown in result.displays:
        yield _result(shown, shown is main)
    if main is None and result.value is not None:
        yield _result({"text/plain": result.value}, True)


def _result(shown: dict[str, Any], is_main: bool) -> Event:
    event: Event = {"type": "result", "is_main_result": is_main}
    for mime, data in shown.items():
        sent = base64.b64encode(data).decode() if isinstance(data, bytes) else data
        if mime in _FIELDS:
            event[_FIELDS[mime]] = sent
        else:
            event.setdefault("extra", {})[mime] = sent
    return event
