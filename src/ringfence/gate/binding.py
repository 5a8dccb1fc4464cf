"""Answers one sandbox's tool requests under its grant, in the caller's process.

The grant's token plays no part, so it can't leak into the sandbox.
"""

import json
import sys
from typing import Any

from ringfence.errors import PolicyError
from ringfence.events import Event
from ringfence.gate import payload
from ringfence.gate.call import Report, ToolCall, offered, target
from ringfence.gate.grants import Grant
from ringfence.gate.refusal import Refusal, describe
from ringfence.gate.running import Blocking, running_loop
from ringfence.policy.kinds import quote, suggest

MAX_REQUEST = payload.MAX_SIZE

_MODES = ("all", "approved", "read_only")
_KEYS = {"tool", "arguments", "positional"}


class Binding:
    """`mode` is the policy's `tools`. `report(kind, /, **data)` gets the events.

    Async tools run on the event loop that is running here. Pass `blocking` if that loop will be
    held up while the sandbox runs, as it is by a synchronous call. `log` is the file that
    `report` writes to, so that a gate with the same one doesn't record a call twice.
    """

    def __init__(
        self, grant: Grant, mode: str, report: Report, *, blocking: bool = False, log: str = ""
    ) -> None:
        if not isinstance(grant, Grant):
            raise PolicyError("grant: pass what gate.grant() returned, not its token")
        if mode not in _MODES:
            raise PolicyError(f"tools: {quote(mode)} is unknown; {suggest(mode, _MODES)}")
        self._grant = grant
        self._mode = mode
        self._listener = report
        self._gate = gate = grant._table.gate
        self._gates_log = gate._recorder if gate._recorder and gate._recorder.path != log else None
        self._calls: set[ToolCall] = set()
        self._runner = Blocking(None if blocking else running_loop())

    def answer(self, request: bytes) -> bytes:
        """Answer any bytes with one line of JSON. Thread-safe; may block; never raises."""
        name: object = ""
        try:
            match payload.parse(request):
                case {"list": True, **rest} if not rest:
                    self._grant._require_live()
                    tools = offered(self._grant, self._mode)
                    return _line("result", [tool.described() for tool in tools])
                case {"tool": str(name)} as fields if fields.keys() <= _KEYS:
                    return self._call(name, fields)
            raise Refusal(
                'The request is malformed. Send {"tool": NAME, "arguments": {...}}.',
                "correct the request",
            )
        except Refusal as refusal:
            self._report("denial", kind="tool", target=target(name), fix=refusal.fix)
            return _line("denied", refusal.message)
        except BaseException as error:
            return _line("failed", describe(error))

    def abandon(self) -> None:
        """Report the tools that are still running, since their end may never be reported."""
        for call in list(self._calls):
            if running := call.running:
                self._report("tool", **running, error="unfinished when the sandbox closed")

    def _call(self, name: object, fields: dict[str, Any]) -> bytes:
        positional = fields.get("positional", [])
        if not isinstance(positional, list):
            raise payload.invalid("given by position must be a list")
        call = ToolCall(self._grant, self._mode, self._runner, self._report)
        if self._gates_log:
            self._gates_log.ready()
        self._calls.add(call)
        try:
            outcome = Blocking.drive(call.make(name, fields.get("arguments", {}), positional))
        finally:
            self._calls.discard(call)
        if outcome.error is not None:
            return _line("failed", describe(outcome.error))
        if call.encoded is None:
            kind = type(outcome.value).__name__
            return _line("failed", f"TypeError: the result of {name}, a {kind}, is not JSON")
        return b'{"result":%b}\n' % call.encoded

    def _report(self, kind: str, /, **data: Any) -> None:
        try:
            self._listener(kind, **data)
            if self._gates_log:
                self._gates_log.event(kind, data)
            if self._gate._on_event:
                self._gate._on_event(Event(kind, data))
        except Exception:
            sys.excepthook(*sys.exc_info())


def _line(key: str, value: object) -> bytes:
    return json.dumps({key: value}).encode() + b"\n"
