"""One client: its sandbox, made when it is first needed, and its calls."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext

from ringfence.aio import AsyncSandbox
from ringfence.errors import SandboxError
from ringfence.events import Request
from ringfence.sandbox.egress import secret_values
from ringfence.sandbox.files.review import is_overlay
from ringfence.sandbox.reporter import redactor_for
from ringfence.server.mcp.calls import Call
from ringfence.server.mcp.keeping import Keeper, admit
from ringfence.server.mcp.settings import Settings

MAX_CALLS = 32
_LONGEST_QUESTION = 20_000  # characters; nobody can vet more, and a part would mislead

_QUESTIONS = {
    "network": "The sandbox wants to reach a host that the policy doesn't list. Allow it?",
    "command": "The sandbox wants to run a command that the policy refuses. Allow it, once?",
}


class Client:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.news: list[str] = []
        """What the next reply must mention."""
        self.runs: dict[Call, str] = {}
        """The calls that are running code, with that code."""
        self.editing = asyncio.Lock()
        self._redactor = redactor_for(settings.policy, secret_values(settings.policy))
        self._calls: set[Call] = set()
        self._last_used = time.monotonic()
        self._box: AsyncSandbox | None = None
        self._keeper: Keeper | None = None
        self._turn = asyncio.Lock()
        self._endings: set[asyncio.Task[str | None]] = set()
        self._closed = False

    @property
    def idle_time(self) -> float:
        return 0.0 if self._calls else time.monotonic() - self._last_used

    def begin(
        self,
        context: ServerRequestContext[Any],
        params: types.CallToolRequestParams,
        work: Callable[[Call], Coroutine[Any, Any, types.CallToolResult]],
    ) -> Call:
        if len(self._calls) >= MAX_CALLS:
            message = f"{MAX_CALLS} calls are in progress; wait for one to end"
            raise MCPError(types.INVALID_REQUEST, message)
        call = Call(context, params, work)
        self._calls.add(call)
        call.over.add_done_callback(lambda _: self._forget(call))
        return call

    def resume(self, params: types.CallToolRequestParams) -> Call:
        """An answer counts once, and only for the call that asked."""
        for call in self._calls:
            asked = call.ticket, call.name, call.arguments
            if asked == (params.request_state, params.name, params.arguments or {}):
                call.resume(params)
                return call
        message = "no such question is open for this call; repeat the call without requestState"
        raise MCPError(types.INVALID_PARAMS, message)

    def _forget(self, call: Call) -> None:
        self._calls.discard(call)
        self._last_used = time.monotonic()

    async def sandbox(self, call: Call) -> AsyncSandbox:
        async with self._turn:
            if self._closed:
                raise SandboxError("the sandbox is closed")
            if self._box and (problem := self._box._session.connection.problem):
                self.news.append(f"The last sandbox ended ({problem}), and this is a new one.")
                if kept := await self._end(keep=True):
                    self.news.append(f"For the user, its {kept}.")
            if self._box is None:
                policy, asks = self.settings.policy, self.settings.ask and call.can_ask
                if policy.workspace and is_overlay(policy):
                    await admit(policy.workspace, self.settings.tell)
                self._box = await AsyncSandbox.open(policy, approve=self._approve if asks else None)
                if is_overlay(policy):
                    self._keeper = Keeper(self._box, self.settings.tell)
            return self._box

    def note_changes(self) -> None:
        if self._keeper:
            self._keeper.touch()

    def mask(self, text: str) -> str:
        return self._redactor.text(text) if self._redactor else text

    async def reset(self) -> None:
        async with self._turn:
            await self._end(keep=False)

    async def close(self) -> None:
        self._closed = True
        calls = list(self._calls)
        for call in calls:
            call.end()
        # A run can take seconds to stop, which the changes mustn't wait for.
        async with self._turn:
            await self._end(keep=True)
        await asyncio.gather(*(call.task for call in calls), *self._endings, return_exceptions=True)

    async def _end(self, *, keep: bool) -> str | None:
        """It goes on if the call that began it is cancelled."""
        ending = asyncio.create_task(self._wind_up(self._box, self._keeper, keep))
        self._box = self._keeper = None
        self._endings.add(ending)
        ending.add_done_callback(self._endings.discard)
        return await asyncio.shield(ending)

    async def _wind_up(
        self, box: AsyncSandbox | None, keeper: Keeper | None, keep: bool
    ) -> str | None:
        kept = None
        try:
            if keeper and not keep:
                await keeper.discard()
            elif keeper and (kept := await keeper.finish()):
                self.settings.tell(kept)
        finally:
            if box:
                await box.close()
        return kept

    async def _approve(self, request: Request) -> bool:
        # Nothing says whose a connection is, so the latest run carries the question.
        own = [call for call, code in self.runs.items() if code == request.target]
        if not (calls := own or list(self.runs)):
            return False
        if len(shown := str(request)) > _LONGEST_QUESTION:
            self.news.append(f"Nobody is asked about more than {_LONGEST_QUESTION:,} characters.")
            return False
        return await calls[-1].ask(_QUESTIONS[request.kind], self.mask(shown))
