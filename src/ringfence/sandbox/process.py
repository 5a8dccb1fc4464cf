"""A program that runs in a sandbox while its caller does other things."""

from __future__ import annotations

import contextlib
import errno
import signal as signals
from collections.abc import AsyncGenerator, AsyncIterator

from ringfence.errors import PolicyError
from ringfence.guest import wire
from ringfence.result import Result
from ringfence.sandbox import loop, orders
from ringfence.sandbox.run import Run
from ringfence.sandbox.session import Session, TextStreams


class AsyncProcess:
    """What `spawn` returns. Output that nobody reads never holds the program up."""

    def __init__(self, session: Session, run: Run, on_terminal: bool) -> None:
        self._on_terminal = on_terminal
        self._text = TextStreams()
        self._session = session
        self._run = run
        self._result: Result | None = None

    async def write(self, data: str | bytes) -> None:
        """Send input, waiting while the program is behind. `BrokenPipeError` once it takes none."""
        job, content = self._run.job, orders.input_bytes(data) or b""
        with loop.lock:
            if not job.takes_input:
                raise BrokenPipeError(errno.EPIPE, "The program takes no more input")
            job.write(content)
        await job.bell.until(lambda: job.input_sent)

    async def close_stdin(self) -> None:
        with loop.lock:
            self._run.job.write(None)

    async def output(self) -> AsyncIterator[str]:
        """The text of both streams as it comes, in whole characters."""
        async with contextlib.aclosing(self.chunks()) as chunks:
            async for chunk in chunks:
                if text := self._text.decode(*chunk)[1]:
                    yield text
        for _, text in self._text.finish():
            if text:
                yield text

    async def resize(self, rows: int, columns: int) -> None:
        """Set the size of the program's terminal."""
        if not self._on_terminal:
            raise PolicyError("resize: this program has no terminal; spawn it with pty=True")
        size = wire.SIZE.pack(*orders.terminal_size((rows, columns)))
        with loop.lock:
            self._run.job.send(wire.RESIZE, size)

    async def chunks(self) -> AsyncGenerator[tuple[str, bytes], None]:
        """The output as it comes: the stream's name, and exact bytes."""
        with loop.lock:
            self._run.pace(True)
        try:
            while chunk := await self._run.next_chunk():
                yield chunk
        finally:
            with loop.lock:
                self._run.pace(False)

    async def signal(self, number: int) -> None:
        """Signal the program's process group; on a terminal, the one in the foreground."""
        if number not in signals.valid_signals():
            raise PolicyError(f"signal: {number!r} is no signal; use one such as signal.SIGTERM")
        with loop.lock:
            self._run.job.send(wire.SIGNAL, wire.NUMBER.pack(number))

    async def kill(self) -> None:
        """End the program and all that it started."""
        with loop.lock:
            if not self._run.done:
                self._run.stop("cancelled")
        await self._run.bell.until(lambda: self._run.done)

    async def wait(self) -> Result:
        """Wait for the program's end."""
        if self._result is None:
            self._result = await self._session.follow(self._run, None)
        return self._result
