"""The handle on a program that runs in a sandbox while its caller does other things."""

from __future__ import annotations

import contextlib
import errno
import signal as signals
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import TYPE_CHECKING

from ringfence import loop, waiting
from ringfence.errors import PolicyError
from ringfence.guest import wire
from ringfence.result import Result
from ringfence.sandbox import job_specs
from ringfence.sandbox.run import Run, TextStreams
from ringfence.sandbox.session import Session

if TYPE_CHECKING:
    import asyncio


class AsyncProcess:
    """What `spawn` returns. Output that nobody reads never holds the program up."""

    def __init__(self, session: Session, run: Run, on_terminal: bool) -> None:
        self._on_terminal = on_terminal
        self._text = TextStreams()
        self._session = session
        self._run = run
        self._result: Result | None = None
        self._reader: threading.Thread | asyncio.Task[object] | None = None
        self._writes = self._writes_sent = 0
        self._input_closed = False
        run.job.on_sent = self._count_sent

    async def write(self, data: str | bytes) -> None:
        """Send input, waiting while the program is behind. `BrokenPipeError` once it takes none."""
        job, content = self._run.job, job_specs.input_bytes(data) or b""
        with loop.lock:
            if not job.takes_input:
                raise BrokenPipeError(errno.EPIPE, "The program takes no more input")
            self._writes = number = self._writes + 1
            job.write(content)
            self._count_sent()
            if self._writes_sent >= number:
                return
        with self._not_reading():
            await job.condition.until(lambda: job.input_sent)
        if self._writes_sent < number:
            raise BrokenPipeError(errno.EPIPE, "The program left some of its input unread")

    def _count_sent(self) -> None:
        """Count the writes as sent, unless the queue was dropped as the program closed stdin."""
        job = self._run.job
        if job.input_sent and (job.takes_input or self._input_closed):
            self._writes_sent = self._writes

    async def close_stdin(self) -> None:
        with loop.lock:
            self._input_closed |= self._run.job.takes_input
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
        size = wire.SIZE.pack(*job_specs.terminal_size((rows, columns)))
        with loop.lock:
            self._run.job.send(wire.RESIZE, size)

    async def chunks(self) -> AsyncGenerator[tuple[str, bytes], None]:
        """The output as it comes: the stream's name, and exact bytes."""
        try:
            while True:
                self._read_by(_caller())
                if not (chunk := await self._run.next_chunk()):
                    break
                yield chunk
        finally:
            self._read_by(None)

    async def _claim(self) -> int | None:
        """Make the program wait for this caller to read. Returns its pid if `tell_pid` was set."""
        self._read_by(_caller())
        job = self._run.job
        await job.condition.until(lambda: job.pid is not None or not job.running)
        return job.pid

    @property
    def _ended(self) -> bool:
        return self._run.done

    def _read_by(self, reader: threading.Thread | asyncio.Task[object] | None) -> None:
        with loop.lock:
            self._reader = reader
            self._run.pace(reader is not None)

    @contextlib.contextmanager
    def _not_reading(self) -> Iterator[None]:
        """Stop pacing the program while its reader waits for it, or if the reader has gone."""
        with loop.lock:
            if (reader := self._reader) and (
                reader is _caller()
                or (
                    not reader.is_alive() if isinstance(reader, threading.Thread) else reader.done()
                )
            ):
                self._run.pace(False)
        try:
            yield
        finally:
            with loop.lock:
                self._read_by(self._reader)

    async def signal(self, number: int) -> None:
        """Signal the program's process group; on a terminal, the one in the foreground."""
        if (
            not isinstance(number, int)
            or isinstance(number, bool)
            or number not in signals.valid_signals()
        ):
            raise PolicyError(f"signal: {number!r} is no signal; use one such as signal.SIGTERM")
        with loop.lock:
            self._run.job.send(wire.SIGNAL, wire.NUMBER.pack(number))

    async def kill(self) -> None:
        """End the program and all that it started, even if the program itself has ended."""
        with loop.lock:
            if not self._run.done:
                self._run.stop("cancelled")
            else:
                self._session.connection.send(wire.KILL, self._run.job.number)
        await self._run.condition.until(lambda: self._run.done)

    async def wait(self) -> Result:
        """Wait for the program's end. Cancelling or interrupting the wait kills the program."""
        if self._result is None:
            with self._not_reading():
                self._result = await self._session.follow(self._run, None)
        return self._result


def _caller() -> threading.Thread | asyncio.Task[object] | None:
    if waiting.is_blocking():
        return threading.current_thread()
    import asyncio

    return asyncio.current_task()
