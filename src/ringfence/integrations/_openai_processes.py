"""The programs that the OpenAI Agents SDK starts in one session, and then polls by number."""

from __future__ import annotations

import asyncio
import contextlib
import io
import weakref

from ringfence.integrations import _explained, _needs
from ringfence.sandbox.process import AsyncProcess
from ringfence.status import exit_status

with _needs("openai-agents"):
    from agents.sandbox.session import pty_types
    from agents.sandbox.session.pty_types import PtyExecUpdate

_MAX_UPDATE = 4 << 20  # characters of output in one answer; the rest waits for the next


class Processes:
    """Each call waits for output for about `seconds`, and gives at most `tokens` of it."""

    def __init__(self) -> None:
        self.running: dict[int, AsyncProcess] = {}  # the one unused for longest comes first
        self._terminals: weakref.WeakSet[AsyncProcess] = weakref.WeakSet()

    async def add(
        self, process: AsyncProcess, tty: bool, seconds: float | None, tokens: int | None
    ) -> PtyExecUpdate:
        number = pty_types.allocate_pty_process_id(set(self.running))
        self.running[number] = process
        if len(self.running) > pty_types.PTY_PROCESSES_MAX:
            await self.running.pop(next(iter(self.running))).kill()
        if tty:
            self._terminals.add(process)
        else:
            await process.close_stdin()
        wait = pty_types.clamp_pty_yield_time_ms(_milliseconds(seconds, 10_000))
        return await self._exchange(number, process, "", wait, tokens)

    async def write(
        self, number: int, chars: str, seconds: float | None, tokens: int | None
    ) -> PtyExecUpdate:
        process = self.running[number]
        if chars and process not in self._terminals:
            raise RuntimeError("stdin is not available for this process")  # The SDK matches this.
        self.running[number] = self.running.pop(number)
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=_milliseconds(seconds, 250), input_empty=not chars
        )
        return await self._exchange(number, process, chars, wait, tokens)

    async def kill_all(self) -> None:
        while self.running:
            await self.running.popitem()[1].kill()

    async def _exchange(
        self, number: int, process: AsyncProcess, chars: str, wait_ms: int, tokens: int | None
    ) -> PtyExecUpdate:
        """Send input, then gather output until the program ends or the wait is over."""
        text, ended, status = io.StringIO(), False, None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_ms / 1000):
                if chars:
                    with contextlib.suppress(BrokenPipeError):  # Its end is reported below.
                        await process.write(chars)
                async for piece in process.output():
                    text.write(piece)
                    if text.tell() > _MAX_UPDATE:
                        break
                else:
                    ended = True
        output = text.getvalue()
        if ended:
            self.running.pop(number, None)
            result = await process.wait()
            output, status = _explained(output, result), exit_status(result)
        shown, count = pty_types.truncate_text_by_tokens(output, tokens)
        return PtyExecUpdate(None if ended else number, shown.encode(), status, count)


def _milliseconds(seconds: float | None, default: int) -> int:
    return default if seconds is None else int(seconds * 1000)
