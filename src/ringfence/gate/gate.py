"""The gate: registers tools, issues grants, and takes calls from the host."""

from __future__ import annotations

import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

from ringfence.errors import Denied, PolicyError
from ringfence.events import Event
from ringfence.gate import limits, payload
from ringfence.gate.call import Approve, Check, Tool, ToolCall, offered, target
from ringfence.gate.grants import Grant, GrantTable
from ringfence.gate.limits import Rate
from ringfence.gate.refusal import Refusal
from ringfence.gate.running import Awaiting, Blocking, Outcome, Runner
from ringfence.policy.kinds import quote, suggest

F = TypeVar("F", bound=Callable[..., Any])

_NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"  # What every model API accepts.
_LOGGED = ("name", "target", "fix", "approved", "seconds")
_logger = logging.getLogger("ringfence")

# How each model API wants a tool described.
FORMATS: dict[str, Callable[[Tool], dict[str, Any]]] = {
    "openai": lambda tool: {"type": "function", "function": tool.described()},
    # This API's strict mode is on unless turned off, and has no optional arguments.
    "openai-responses": lambda tool: {"type": "function", **tool.described(), "strict": False},
    "anthropic": lambda tool: tool.described("input_schema"),
    "mcp": lambda tool: {
        **tool.described("inputSchema"),
        "annotations": {"readOnlyHint": tool.read_only},
    },
}


class Gate:
    """Functions on the host that a model or a sandbox may call, given a grant."""

    def __init__(
        self,
        approve: Approve | None = None,
        *,
        audit: str | os.PathLike[str] | bool | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        for name, callback in (("approve", approve), ("on_event", on_event)):
            if callback is not None and not callable(callback):
                raise PolicyError(f"{name}: {quote(callback)} is not a function")
        self._approve = approve
        self._on_event = on_event
        self._tools: dict[str, Tool] = {}
        self._table = GrantTable(self)
        self._recorder = None
        if audit is not None and audit is not False:
            from ringfence.audit import Recorder

            self._recorder = Recorder("default" if audit is True else os.fspath(audit))

    @overload
    def tool(self, function: F, /) -> F: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = ...,
        read_only: bool = ...,
        rate: str | None = ...,
        check: Check | None = ...,
        timeout: float | str | None = ...,
        max_result: int | str | None = ...,
        approval: bool = ...,
    ) -> Callable[[F], F]: ...

    def tool(
        self,
        function: F | None = None,
        /,
        *,
        name: str | None = None,
        read_only: bool = False,
        rate: str | None = None,
        check: Check | None = None,
        timeout: float | str | None = 60,
        max_result: int | str | None = "1MiB",
        approval: bool = False,
    ) -> F | Callable[[F], F]:
        """Register a function as a tool, and return it unchanged."""
        from ringfence.gate.parameters import Parameters

        if check is not None and not callable(check):
            raise PolicyError(f"check: {quote(check)} is not a function")
        for option, value in (("read_only", read_only), ("approval", approval)):
            if not isinstance(value, bool):
                raise PolicyError(f"{option}: {quote(value)} is not True or False")

        def register(function: F) -> F:
            title = _name_of(function, name)
            tool = Tool(
                name=title,
                description=inspect.getdoc(function) or "",
                parameters=Parameters(title, function),
                read_only=read_only,
                rate=None if rate is None else Rate(rate),
                check=check,
                timeout=limits.seconds("timeout", timeout),
                max_result=limits.size("max_result", max_result),
                approval=approval,
            )
            # Replacing one would hand the new function to grants that were made for the old.
            if self._tools.setdefault(title, tool) is not tool:
                raise PolicyError(f'there is already a tool called "{title}"; pass another name')
            return function

        return register if function is None else register(function)

    def grant(
        self,
        names: Iterable[str] | None = None,
        *,
        expires: float | str | None = None,
        uses: int | None = None,
        rate: str | None = None,
    ) -> Grant:
        """The right to call the named tools, or all of them, for `expires` seconds."""
        return self._table.issue(None, names, expires, uses, rate)

    def call(self, token: str, name: str, arguments: Mapping[str, Any] | str | None = None) -> Any:
        """Return what the tool returns, or raise `Denied`. `arguments` may be JSON text."""
        return Blocking.drive(self._call(Blocking(), token, name, arguments)).unwrap()

    async def acall(
        self, token: str, name: str, arguments: Mapping[str, Any] | str | None = None
    ) -> Any:
        """As `call`, without blocking the event loop."""
        return (await self._call(Awaiting(), token, name, arguments)).unwrap()

    def schemas(self, format: str = "openai", grant: Grant | None = None) -> list[dict[str, Any]]:
        """The tools, or those that `grant` covers, as a model API takes them."""
        if format not in FORMATS:
            raise PolicyError(f"format: {quote(format)} is unknown; {suggest(format, FORMATS)}")
        if grant is not None and not (isinstance(grant, Grant) and grant._table is self._table):
            raise PolicyError("grant: pass a grant that this gate made")
        tools = offered(grant, "all") if grant else list(self._tools.values())
        return [FORMATS[format](tool) for tool in tools]

    async def _call(self, runner: Runner, token: str, name: str, arguments: object) -> Outcome:
        if self._recorder:
            self._recorder.ready()
        heard = self._recorder or self._on_event or _logger.isEnabledFor(logging.INFO)
        try:
            call = ToolCall(self._table.find(token), "all", runner, self._report if heard else None)
            if isinstance(arguments, str | bytes):
                arguments = payload.parse(arguments or "{}")
            return await call.make(name, {} if arguments is None else arguments, ())
        except Refusal as refusal:
            self._report("denial", kind="tool", target=target(name), fix=refusal.fix)
            return Outcome(error=Denied(refusal.message))

    def _report(self, kind: str, /, **data: Any) -> None:
        if self._recorder:
            self._recorder.event(kind, data)  # It logs its record too.
        else:
            # Arguments and results may hold secrets, and only the audit log masks those.
            _logger.info("%s %s", kind, {key: data[key] for key in data if key in _LOGGED})
        if self._on_event:
            try:
                self._on_event(Event(kind, data))
            except Exception:
                sys.excepthook(*sys.exc_info())  # The tool may have run, so its result must count.


def _name_of(function: object, name: str | None) -> str:
    if not callable(function):
        raise PolicyError(f"{quote(function)} is not a function; to name a tool, pass name=")
    title = getattr(function, "__name__", "") if name is None else name
    if not isinstance(title, str) or not re.fullmatch(_NAME, title):
        raise PolicyError(
            f'name: {quote(title)} is not a tool name; use up to 64 letters, digits, "_" and "-"'
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise PolicyError(f"{title} can't be a tool: it yields; return a list")
    return title
