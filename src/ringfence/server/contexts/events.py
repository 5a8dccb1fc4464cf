"""What came of a cell, as the events that E2B's clients read."""

from __future__ import annotations

import base64
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

from ringfence.guest.python import extracts
from ringfence.result import Result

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
