"""A tool call in progress, and the questions that it puts to the user.

Up to protocol 2025-11-25 the server sends `elicitation/create` during the call. From 2026-07-28 it
instead ends the request with the question, and the client repeats the request with the answer. So
a call is a task of its own, which can outlast a request.
"""

import asyncio
import contextlib
import re
import secrets
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Self

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from ringfence.server.mcp.replies import visible

# seconds; less than the sandbox's own wait, so no stale question stays open
_ANSWER_TIMEOUT = 280.0
_HEARTBEAT = 10.0  # Seconds between reports of progress, which hold off a client's timeout.
_FIELD = "approve"
# Some clients accept a form with no fields without showing it.
_FORM = {
    "type": "object",
    "properties": {_FIELD: {"type": "boolean", "title": "Approve"}},
    "required": [_FIELD],
}


class _Question(NamedTuple):
    message: str
    answer: asyncio.Future[bool]


class Call:
    def __init__(
        self,
        context: ServerRequestContext[Any],
        params: types.CallToolRequestParams,
        work: Callable[[Self], Coroutine[Any, Any, types.CallToolResult]],
    ) -> None:
        self.name, self.arguments = params.name, params.arguments or {}
        self.can_ask = _can_elicit(context)
        self.ticket: str | None = None
        """The `requestState` that the client must return with its answer, while a question is open.
        """
        self._questions: list[_Question] = []
        self._wakeup = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None
        self._began = asyncio.get_running_loop().time()
        self.task = asyncio.create_task(work(self))
        self.task.add_done_callback(lambda _: self._wakeup.set())
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once no request can collect the result."""

    async def ask(self, question: str, quoted: str) -> bool:
        """Ask the user. Only a timely yes is True. `quoted` is untrusted, and is shown as plain
        text.
        """
        if not self.can_ask:
            return False
        asked = _Question(_message(question, quoted), asyncio.get_running_loop().create_future())
        self._questions.append(asked)
        self._wakeup.set()
        try:
            ends: list[asyncio.Future[Any]] = [asked.answer, self.task]
            await asyncio.wait(ends, timeout=_ANSWER_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        finally:
            _settle(asked, None)
        return asked.answer.result()

    def resume(self, params: types.CallToolRequestParams) -> None:
        """Take the answer that the client came back with."""
        assert self._expiry
        self._expiry.cancel()
        self.ticket = None
        _settle(self._questions.pop(0), (params.input_responses or {}).get(_FIELD))

    async def serve_request(
        self, context: ServerRequestContext[Any]
    ) -> types.CallToolResult | types.InputRequiredResult:
        """Serve one request. If that is cancelled, so is the work."""
        try:
            while not self.task.done():
                if not self._questions:
                    await self._wait(context)
                elif self._questions[0].answer.done():
                    del self._questions[0]
                elif context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    return self._input_required(self._questions[0])
                else:
                    await _elicit(context, self._questions.pop(0))
            if self.task.cancelled():
                text = "[The call was ended, since its sandbox was closed.]"
                return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)
            return self.task.result()
        finally:
            if not self.ticket:
                self.end()

    def end(self) -> None:
        if not self.over.done():
            self.over.set_result(None)
            self.task.cancel()
            if self._expiry:
                self._expiry.cancel()

    async def _wait(self, context: ServerRequestContext[Any]) -> None:
        self._wakeup.clear()
        try:
            await asyncio.wait_for(self._wakeup.wait(), _HEARTBEAT)
        except TimeoutError:
            await context.session.report_progress(asyncio.get_running_loop().time() - self._began)

    def _input_required(self, question: _Question) -> types.InputRequiredResult:
        self.ticket = secrets.token_urlsafe(24)
        self._expiry = asyncio.get_running_loop().call_later(_ANSWER_TIMEOUT, self.end)
        form = types.ElicitRequestFormParams(message=question.message, requested_schema=_FORM)
        return types.InputRequiredResult(
            input_requests={_FIELD: types.ElicitRequest(params=form)}, request_state=self.ticket
        )


async def _elicit(context: ServerRequestContext[Any], question: _Question) -> None:
    async def exchange() -> None:
        response = None
        try:
            with contextlib.suppress(MCPError, ValidationError):
                session = context.session
                response = await session.elicit_form(question.message, _FORM, context.request_id)
        finally:
            _settle(question, response)

    asking = asyncio.create_task(exchange())
    try:
        await asyncio.wait([question.answer])
    finally:
        asking.cancel()  # This withdraws a question that no longer matters.


def _settle(question: _Question, response: object) -> None:
    if not question.answer.done():
        question.answer.set_result(
            isinstance(response, types.ElicitResult)
            and response.action == "accept"
            and (response.content or {}).get(_FIELD) is True
        )


def _can_elicit(context: ServerRequestContext[Any]) -> bool:
    declared = context.session.client_capabilities
    if not declared or (modes := declared.elicitation) is None:
        return False
    return modes.form is not None or modes.url is None  # Naming no mode means forms.


def _message(question: str, quoted: str) -> str:
    """Put `quoted` in a Markdown code fence that is longer than any run of backticks within it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`*", quoted))))
    lines = map(visible, quoted.removesuffix("\n").split("\n"))
    return "\n".join((question, "", fence, *lines, fence))
