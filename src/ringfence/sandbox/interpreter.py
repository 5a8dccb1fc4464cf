"""The caller's side of the persistent Python interpreter, guest/python/kernel.py.

A cell can forge the interpreter's answer, so the answer is bounded and checked as it is parsed.
"""

from __future__ import annotations

import binascii
import dataclasses
import functools
import marshal
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ringfence import guest
from ringfence.guest import wire
from ringfence.policy import RunLimits, format_size
from ringfence.result import CellError, Denial, Result
from ringfence.sandbox import job_specs
from ringfence.sandbox.repl import ReplProcess
from ringfence.sandbox.reporter import mask_cell
from ringfence.sandbox.session import OnOutput

if TYPE_CHECKING:
    from ringfence.plan.spec import ProgramJob

MAX_DISPLAYS = 16 << 20  # bytes for one cell
MAX_VALUES = 1_000_000  # in a cell's JSON; each takes up to 200 bytes here, for 2 bytes sent
MAX_DEPTH = 100
MAX_TEXT = 1 << 20  # characters of a value or a traceback
_BINARY = ("image/png", "image/jpeg", "image/gif", "application/pdf")


class Interpreter(ReplProcess):
    max_answer = MAX_DISPLAYS + 3 * 12 * MAX_TEXT
    extracts = False  # whether displays come with the data behind them

    def spec(self) -> ProgramJob:
        spec = job_specs.for_python(_source("kernel.py"))
        self.session.job_specs.complete(spec, *self.options)
        blanks = {
            "PRELUDE": spec.pop("prelude", ""),  # for the cells, not the kernel's own imports
            "EXTRACTS": _source("extracts.py") if self.extracts else "",
        }
        for name, text in blanks.items():
            spec["source"] = spec["source"].replace(
                f'\n{name} = ""'.encode(), f"\n{name} = {text!r}".encode(), 1
            )
        spec["no_input"] = True
        return spec

    def status(self, answer: bytes) -> int:
        return 0 if answer.startswith(b"0 ") else 1

    async def run(
        self, code: str, limits: RunLimits, on_output: OnOutput | None, env: dict[str, str]
    ) -> Result:
        source = job_specs.for_python(code)["source"]

        def encode_request(number: int, most: int) -> bytes:
            payload = marshal.dumps((number, source, most, MAX_DISPLAYS, env), wire.MARSHAL_VERSION)
            return wire.NUMBER.pack(len(payload)) + payload

        return await self.exchange(encode_request, limits, on_output)

    async def exchange(
        self,
        encode_request: Callable[[int, int], bytes],
        limits: RunLimits,
        on_output: OnOutput | None,
    ) -> Result:
        """Run one cell. `encode_request` gets its number, and the longest value or traceback."""
        most = min(MAX_TEXT, limits.output or MAX_TEXT)
        async with self._request_lock:
            number = self.number + 1
            result, answer = await self.ask(number, encode_request(number, most), limits, on_output)
        result = _with_answer(result, answer[2:]) if len(answer) > 2 else result
        redactor = self.session.reporter.redactor
        return mask_cell(result, redactor) if redactor else result


@functools.cache
def _source(name: str) -> str:
    with open(
        os.path.join(os.path.dirname(guest.__file__), "python", name), encoding="utf-8"
    ) as file:
        return file.read()


def _with_answer(result: Result, text: bytes) -> Result:
    import json

    try:
        if _has_too_many_values(text):
            text = text.partition(b'"displays":')[0] + b'"displays":[],"cut":0,"dropped":1}'
            if _has_too_many_values(text):
                raise ValueError
        answer = json.loads(text.decode())
        error = CellError(*map(_text, answer["error"])) if answer["error"] else None
        value = None if answer["value"] is None else _text(answer["value"])
        cut, dropped = bool(answer["cut"]), bool(answer["dropped"])
        displays = []
        for shown in answer["displays"]:
            try:
                displays.append(_display(shown))
            except _TooDeep:
                dropped = True
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        error = CellError("RuntimeError", "the cell wrote over the interpreter's answer", "")
        return dataclasses.replace(result, exit_code=1, error=error, message=_raised(error))
    most = f"{format_size(MAX_DISPLAYS)} and {MAX_VALUES:,} JSON values, {MAX_DEPTH} deep,"
    fix = f"show less than {most} in one cell, or save it to a file"
    return dataclasses.replace(
        result,
        value=value,
        displays=displays,
        error=error,
        truncated=result.truncated or cut or dropped,
        denials=[*result.denials, *[Denial("display", "displays", fix)] * dropped],
        message=_raised(error) if error and result.reason == "exited" else result.message,
    )


def _raised(error: CellError) -> str:
    return f"The cell raised {error.name[:100]!r}; `error` has the traceback."


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value.encode(errors="replace").decode()


def _has_too_many_values(text: bytes) -> bool:
    """Whether the JSON has more than `MAX_VALUES` values, judged without parsing it."""

    def marks(part: bytes) -> int:
        return sum(map(part.count, b"[{,:"))

    if marks(text) <= MAX_VALUES:
        return False
    bare = text.replace(rb"\\", b"").replace(rb"\"", b"")
    if bare.count(b'"') > 2 * MAX_VALUES:
        return True
    return marks(b"".join(bare.split(b'"')[::2])) > MAX_VALUES


class _TooDeep(Exception):
    pass


def _plain(data: object, depth: int = 0) -> object:
    """`data` without NaN, infinity or lone surrogates, which JSON and UTF-8 writers refuse."""
    if depth > MAX_DEPTH:
        raise _TooDeep
    if isinstance(data, dict):
        return {_text(key): _plain(item, depth + 1) for key, item in data.items()}
    if isinstance(data, list):
        return [_plain(item, depth + 1) for item in data]
    if isinstance(data, float) and not math.isfinite(data):
        return None
    return _text(data) if isinstance(data, str) else data


def _display(shown: dict[str, Any]) -> dict[str, Any]:
    return {
        _text(kind): binascii.a2b_base64(data)
        if kind in _BINARY
        else _plain(data)
        if kind.endswith("json")
        else _text(data)
        for kind, data in shown.items()
    }
