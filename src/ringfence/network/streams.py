"""Byte streams over sockets and TLS, and the copying between two of them."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import socket
import ssl
import struct
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

CHUNK = 1 << 16
_SPLICE = 1 << 20
_MOST_BIG_PIPES = 8  # Pipe buffers count against a kernel limit that all the user's programs share.
_big_pipes: set[int] = set()
_RESET = struct.pack("ii", 1, 0)


class TokenBucket:
    """A rate limit that allows a burst. Spending more than is there means waiting."""

    def __init__(self, rate: float, burst: float) -> None:
        self.rate = rate
        self._burst = burst / rate
        self._paid_at = 0.0

    def spend(self, amount: int) -> float:
        """Take `amount` tokens, and return how many seconds the spender must wait."""
        now = time.monotonic()
        self._paid_at = max(self._paid_at, now - self._burst) + amount / self.rate
        return max(0.0, self._paid_at - now)


class Stream:
    def __init__(self, sock: socket.socket, bucket: TokenBucket | None = None) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.bucket = bucket
        self._sends = 0
        self.held = b""
        """What was read and put back."""
        self._chunk = int(min(CHUNK, max(512, bucket.rate / 20))) if bucket else CHUNK

    async def receive(self) -> bytes:
        if self.held:
            data, self.held = self.held, b""
            return data
        return await self._receive()

    async def _receive(self) -> bytes:
        while True:
            try:
                data = self.socket.recv(self._chunk)
            except BlockingIOError:
                await self.ready(write=False)
                continue
            if self.bucket or len(data) == CHUNK:
                self.held = data  # A timeout that ends the wait must not lose it.
                # The sleep also lets other streams run when this one is busy.
                await asyncio.sleep(self.bucket.spend(len(data)) if self.bucket else 0)
                self.held = b""
            return data

    async def exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self.receive()):
                raise ConnectionError("it ended too soon")
            data += more
        self.held = data[size:]
        return data[:size]

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.socket, data)
        self._sends += 1
        if self._sends % 8 == 0:  # One read can hold thousands of tiny requests or chunks.
            await asyncio.sleep(0)

    async def finish(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def has_ended(self) -> bool:
        """Whether an idle connection has anything to read, which can only be its end."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def reset(self) -> None:
        """Make the coming close send a TCP reset, so that the peer sees an error."""
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)

    async def ready(self, *, write: bool) -> None:
        loop, fd = asyncio.get_running_loop(), self.socket.fileno()
        done = loop.create_future()
        (loop.add_writer if write else loop.add_reader)(fd, _resolve, done)
        try:
            await done
        finally:
            (loop.remove_writer if write else loop.remove_reader)(fd)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class TlsStream(Stream):
    def __init__(self, under: Stream, context: ssl.SSLContext, name: str | None) -> None:
        """With a `name` this is the client side of TLS, and without one the server side."""
        self.socket, self.bucket, self.held = under.socket, None, b""
        self._under = under
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out, name is None, name)
        self._sending = asyncio.Lock()

    async def handshake(self) -> None:
        await self._do(self._tls.do_handshake)

    async def _receive(self) -> bytes:
        try:
            return await self._do(lambda: self._tls.read(CHUNK))
        except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
            return b""

    async def send(self, data: bytes) -> None:
        if data:
            await self._do(lambda: self._tls.write(data))

    async def finish(self) -> None:
        with contextlib.suppress(OSError):
            with contextlib.suppress(ssl.SSLError):
                self._tls.unwrap()
            await self._flush()
        await self._under.finish()

    async def _do(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                pass
            finally:
                await self._flush()
            if data := await self._under.receive():
                self._in.write(data)
            else:
                self._in.write_eof()

    async def _flush(self) -> None:
        if self._out.pending:
            async with self._sending:
                await self._under.send(self._out.read())


async def pump(source: Stream, sink: Stream) -> None:
    """Copy until the source ends, and pass that end on."""
    plain = type(source) is type(sink) is Stream and not source.bucket and hasattr(os, "splice")
    while data := await source.receive():
        await sink.send(data)
        if plain and len(data) == CHUNK:
            await _splice(source, sink)
            break
    await sink.finish()


async def _splice(source: Stream, sink: Stream) -> None:
    """Copy with splice(2). Its pipe costs two descriptors, so only busy streams use it."""
    out, into = os.pipe()
    try:
        if len(_big_pipes) < _MOST_BIG_PIPES:
            _big_pipes.add(into)
            with contextlib.suppress(OSError):
                fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _SPLICE)
        while True:
            try:
                left = os.splice(source.socket.fileno(), into, _SPLICE, flags=os.SPLICE_F_NONBLOCK)
            except BlockingIOError:
                await source.ready(write=False)
                continue
            if not left:
                return
            while left:
                try:
                    left -= os.splice(out, sink.socket.fileno(), left, flags=os.SPLICE_F_NONBLOCK)
                except BlockingIOError:
                    await sink.ready(write=True)
            await asyncio.sleep(0)
    finally:
        _big_pipes.discard(into)
        os.close(out)
        os.close(into)


async def both(one: Coroutine[Any, Any, None], other: Coroutine[Any, Any, None]) -> None:
    """Run the two to their ends. If one fails, the other is ended, and the failure is raised."""
    tasks = [asyncio.ensure_future(one), asyncio.ensure_future(other)]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)  # They must let go of their sockets before those are closed.
        raise
