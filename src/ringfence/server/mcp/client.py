"""One MCP client: its tool calls, its sandbox, and the saving of its uncommitted changes."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext

from ringfence.aio import AsyncSandbox
from ringfence.errors import RingfenceError, SandboxError
from ringfence.events import Request
from ringfence.sandbox import internal
from ringfence.sandbox.egress import secret_values
from ringfence.sandbox.files.review import is_overlay
from ringfence.sandbox.reporter import redactor_for
from ringfence.server.mcp.calls import Call
from ringfence.server.mcp.settings import Settings
from ringfence.waiting import offload
from ringfence.workspace import Transaction, quota, store
from ringfence.workspace.pending import Summary
from ringfence.workspace.report import Report

_MOST_LISTED = 20  # of the paths that were left out
# Pause this many times as long as a save took, so saving uses a tenth of the time at most.
_PAUSE_FACTOR = 9
MAX_CALLS = 32
_LONGEST_QUESTION = 20_000  # characters; nobody can vet more, and a part would mislead

_QUESTIONS = {
    "network": "The sandbox wants to reach a host that the policy doesn't list. Allow it?",
    "command": "The sandbox wants to run a command that the policy refuses. Allow it, once?",
}


async def _reserve_store_space(root: str, say: Callable[[str], None]) -> None:
    """Refuse a new sandbox if the store has no room for its changes."""
    for old in await offload(lambda: quota.admit(os.path.realpath(root))):
        say(f"to make room, dropped the pending set {old.id} of only git-ignored files")


def _drop_duplicates(kept: Summary) -> None:
    """Drop older pending sets that equal `kept`. Only for a final save, which nothing replaces."""
    with contextlib.suppress(RingfenceError, OSError), store.locked(kept.workspace):
        store.drop_repeats(store.load(kept))
    store.sweep()


class Autosaver:
    """Keeps a sandbox's changes as a pending set, where `ringfence diff` finds them.

    It saves as the work goes on, since a sandbox may die, and an MCP client kills its server soon
    after asking it to exit.
    """

    def __init__(self, box: AsyncSandbox, say: Callable[[str], None]) -> None:
        self._box, self._say = box, say
        self._kept: Summary | None = None
        self._left_out: dict[str, str] = {}
        self._stale = asyncio.Event()
        self._saving = asyncio.create_task(self._save_when_stale())

    def touch(self) -> None:
        self._stale.set()

    async def finish(self) -> str | None:
        """Save once more, if the files can still be read. Returns a message about what is kept."""
        await self._stop()
        try:
            if internal.has_files(self._box):
                await internal.with_transaction(self._box, self._save)
        except (RingfenceError, OSError) as error:
            self._say(f"the latest changes could not be kept: {error}")
        for line in Report(left_out=self._left_out).left_out_lines()[:_MOST_LISTED]:
            self._say(f"left out {line}")
        if not (kept := self._kept):
            return None
        await offload(lambda: _drop_duplicates(kept))
        return (
            f"uncommitted changes ({kept.changes}) are kept as {kept.id}: "
            f"ringfence diff {kept.id}, then ringfence commit {kept.id}"
        )

    async def discard(self) -> None:
        await self._stop()
        await offload(lambda: self._replace(None), finish=True)

    async def _stop(self) -> None:
        self._saving.cancel()
        await asyncio.wait([self._saving])

    async def _save_when_stale(self) -> None:
        while await self._stale.wait():
            self._stale.clear()
            began = time.monotonic()
            # `finish` reports a failure that persists.
            with contextlib.suppress(RingfenceError, OSError):
                await internal.with_transaction(self._box, self._save)
            await asyncio.sleep(_PAUSE_FACTOR * (time.monotonic() - began))

    def _save(self, transaction: Transaction) -> None:
        kept = transaction.keep(interim=True)
        self._left_out = transaction.left_out
        self._replace(kept.summary if kept else None)

    def _replace(self, kept: Summary | None) -> None:
        earlier, self._kept = self._kept, kept
        if earlier:
            with store.locked(earlier.workspace):
                now = {each.id: each for each in store.summaries(earlier.workspace, strict=False)}
                if earlier.id in now and not now[earlier.id].interrupted:
                    store.discard(earlier)


class Client:
    """The state of one client. Its sandbox is opened by the first call that needs it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.notices: list[str] = []
        """What the next reply must mention."""
        self.runs: dict[Call, str] = {}
        """The calls that are running code, with that code."""
        self.editing = asyncio.Lock()
        self._redactor = redactor_for(settings.policy, secret_values(settings.policy))
        self._calls: set[Call] = set()
        self._last_used = time.monotonic()
        self._box: AsyncSandbox | None = None
        self._autosaver: Autosaver | None = None
        self._lock = asyncio.Lock()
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
        """Give an answer to the call that asked for it. Each answer is accepted once."""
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
        async with self._lock:
            if self._closed:
                raise SandboxError("the sandbox is closed")
            if self._box and (problem := internal.problem(self._box)):
                self.notices.append(f"The last sandbox ended ({problem}), and this is a new one.")
                if kept := await self._end(keep=True):
                    self.notices.append(f"For the user, its {kept}.")
            if self._box is None:
                policy, asks = self.settings.policy, self.settings.ask and call.can_ask
                if policy.workspace and is_overlay(policy):
                    await _reserve_store_space(policy.workspace, self.settings.say)
                self._box = await AsyncSandbox.open(policy, approve=self._approve if asks else None)
                if is_overlay(policy):
                    self._autosaver = Autosaver(self._box, self.settings.say)
            return self._box

    def note_changes(self) -> None:
        if self._autosaver:
            self._autosaver.touch()

    def mask(self, text: str) -> str:
        return self._redactor.text(text) if self._redactor else text

    async def reset(self) -> None:
        async with self._lock:
            await self._end(keep=False)

    async def close(self) -> None:
        self._closed = True
        calls = list(self._calls)
        for call in calls:
            call.end()
        # A run can take seconds to stop, which the changes mustn't wait for.
        async with self._lock:
            await self._end(keep=True)
        await asyncio.gather(*(call.task for call in calls), *self._endings, return_exceptions=True)

    async def _end(self, *, keep: bool) -> str | None:
        """Close the sandbox, in a task that goes on even if the calling one is cancelled."""
        ending = asyncio.create_task(self._close_sandbox(self._box, self._autosaver, keep))
        self._box = self._autosaver = None
        self._endings.add(ending)
        ending.add_done_callback(self._endings.discard)
        return await asyncio.shield(ending)

    async def _close_sandbox(
        self, box: AsyncSandbox | None, autosaver: Autosaver | None, keep: bool
    ) -> str | None:
        kept = None
        try:
            if autosaver and not keep:
                await autosaver.discard()
            elif autosaver and (kept := await autosaver.finish()):
                self.settings.say(kept)
        finally:
            if box:
                await box.close()
        return kept

    async def _approve(self, request: Request) -> bool:
        # A connection can't be traced to a call, so the latest running call asks the user.
        own = [call for call, code in self.runs.items() if code == request.target]
        if not (calls := own or list(self.runs)):
            return False
        if len(shown := str(request)) > _LONGEST_QUESTION:
            self.notices.append(
                f"Nobody is asked about more than {_LONGEST_QUESTION:,} characters."
            )
            return False
        return await calls[-1].ask(_QUESTIONS[request.kind], self.mask(shown))
