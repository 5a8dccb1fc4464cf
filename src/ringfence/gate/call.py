"""A registered tool, and the steps of one call to it: grant, arguments, check, approval, run.

The steps are written once, for sync, async and sandboxed callers.
"""

from __future__ import annotations

import copy
import inspect
import json
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from ringfence.errors import Denied
from ringfence.events import Request
from ringfence.gate import payload
from ringfence.gate.limits import Rate
from ringfence.gate.refusal import Refusal, describe, presentable
from ringfence.gate.running import Outcome, Overruns, Runner
from ringfence.policy.kinds import format_size, format_time, quote

if TYPE_CHECKING:
    from ringfence.gate.grants import Grant
    from ringfence.gate.parameters import Parameters

Approve: TypeAlias = Callable[[Request], bool | Awaitable[bool]]
Check: TypeAlias = Callable[[dict[str, Any]], object]
Report: TypeAlias = Callable[..., object]

ANSWER_TIME = 300.0
MAX_OVERRUNS = 16


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Parameters
    read_only: bool
    rate: Rate | None
    check: Check | None
    timeout: float
    max_result: float
    approval: bool
    overruns: Overruns = field(default_factory=set)

    def described(self, key: str = "parameters") -> dict[str, Any]:
        schema = copy.deepcopy(self.parameters.schema)
        return {"name": self.name, "description": self.description, key: schema}


@dataclass(slots=True, eq=False)
class ToolCall:
    grant: Grant
    mode: str
    runner: Runner
    report: Report | None
    encoded: bytes | None = None  # The result, if it is JSON.
    running: dict[str, Any] | None = None  # The tool's name and arguments, while it runs.

    async def make(self, name: object, arguments: object, positional: Sequence[object]) -> Outcome:
        """What the tool returned or raised. Raises `Refusal`."""
        table = self.grant._table
        self.grant._require_live()
        tool = self._find(name)
        values = tool.parameters.validate(arguments, positional)
        if len(tool.overruns) >= MAX_OVERRUNS:
            raise Refusal(
                f"Earlier calls to {tool.name} timed out and are still running. Try again later.",
                "make the tool end by itself, or async",
            )
        await self._check(tool, values)
        if tool.approval:
            table.admit(self.grant, tool, spend=False)  # Ask nobody about a call that must fail.
            await self._ask(tool, values)
            await self._check(tool, values)  # What the check saw may have changed meanwhile.
        table.admit(self.grant, tool, spend=True)
        return await self._run(tool, values)

    def _find(self, name: object) -> Tool:
        tool = self.grant._table.gate._tools.get(name) if isinstance(name, str) else None
        fix = withheld(tool, self.grant, self.mode) if tool else "register a tool of that name"
        if tool and not fix:
            return tool
        # The same words either way, so that a caller can't learn what else there is.
        names = ", ".join(tool.name for tool in offered(self.grant, self.mode))
        choice = f"Use one of: {names}." if names else "No tool is."
        raise Refusal(f"The tool {quote(target(name))} is not granted. {choice}", fix)

    async def _check(self, tool: Tool, values: dict[str, Any]) -> None:
        if tool.check is None:
            return
        try:
            verdict = tool.check(dict(values))
            if inspect.isawaitable(verdict):
                outcome = await self.runner.finish(verdict, tool.timeout)
                verdict = outcome.unwrap() if outcome else "its check took too long"
            if verdict and not isinstance(verdict, str):
                return
            reason = verdict or "its check doesn't allow these arguments"
        except Exception as error:
            reason = str(error) if isinstance(error, Denied) else describe(error)
        raise Refusal(
            f"The call to {tool.name} was refused: {str(reason).rstrip('.')}.",
            "change the arguments, or the tool's check",
        )

    async def _ask(self, tool: Tool, values: dict[str, Any]) -> None:
        approve = self.grant._table.gate._approve
        if approve is None:
            raise Refusal(
                f"{tool.name} needs approval, and there is nobody to ask. Do without it.",
                "give the gate an approver: Gate(approve=...)",
            )
        # A copy, so that nothing done to the request reaches the call.
        shown = json.loads(payload.encode_values(values))
        request = Request("tool", tool.name, {"arguments": shown})
        answer = await self.runner.run(partial(approve, request), ANSWER_TIME, tool.overruns)
        if answer and (error := answer.error) is not None:
            sys.excepthook(type(error), error, error.__traceback__)
        approved = answer is not None and answer.value is True
        if self.report:
            self.report(
                "approval",
                kind="tool",
                target=tool.name,
                details={"arguments": _for_events(values)},
                approved=approved,
            )
        if not approved:
            raise Refusal(
                f"The call to {tool.name} was not approved{'' if answer else ' in time'}. "
                "Don't repeat it; ask the user how to go on.",
                "approve the request",
            )

    async def _run(self, tool: Tool, values: dict[str, Any]) -> Outcome:
        # Copied first, since the tool may change its arguments.
        arguments = _for_events(values) if self.report else None
        self.running = {"name": tool.name, "arguments": arguments}
        started = time.perf_counter()
        ending: dict[str, Any] = {}
        try:
            outcome = await self.runner.run(
                tool.parameters.bind(values), tool.timeout, tool.overruns
            )
            if outcome is None:
                raise Refusal(
                    f"{tool.name} timed out after {format_time(tool.timeout)}. It may still "
                    "take effect, so check before calling it again.",
                    "raise the tool's timeout",
                )
            if outcome.error is not None:
                ending["error"] = describe(outcome.error)
            else:
                text = self._measure(tool, outcome.value)
                ending["result"] = payload.for_events(text) if self.report else None
            return outcome
        except BaseException as error:
            ending["error"] = error.message if isinstance(error, Refusal) else describe(error)
            raise
        finally:
            self.running = None
            if self.report:
                seconds = time.perf_counter() - started
                self.report("tool", name=tool.name, arguments=arguments, **ending, seconds=seconds)

    def _measure(self, tool: Tool, result: object) -> bytes:
        try:
            text = self.encoded = payload.encode_result(result)
        except (TypeError, ValueError):  # A host caller can still use it.
            text = payload.encode_result(ascii(result))
        if len(text) > tool.max_result:
            raise Refusal(
                f"{tool.name} ran, but its result is too large: {format_size(len(text))}, with a "
                f"limit of {format_size(int(tool.max_result))}. Ask for less.",
                "raise the tool's max_result",
            )
        return text


def withheld(tool: Tool, grant: Grant, mode: str) -> str:
    """What would make the tool available; empty if it is."""
    if not grant._covers(tool.name):
        return f'name "{tool.name}" in the grant'
    if mode == "approved" and grant._names is None:
        return f'name "{tool.name}" in the grant, or set tools="all"'
    if mode == "read_only" and not tool.read_only:
        return 'set tools="all"' if grant._names is None else 'set tools="approved"'
    return ""


def offered(grant: Grant, mode: str) -> list[Tool]:
    tools = list(grant._table.gate._tools.values())
    return [tool for tool in tools if not withheld(tool, grant, mode)]


def target(name: object) -> str:
    """The name that a caller asked for, made safe to repeat in a message."""
    return presentable(name)[:100] if isinstance(name, str) else f"<{type(name).__name__}>"


def _for_events(values: dict[str, Any]) -> Any:
    return payload.for_events(payload.encode_values(values))
