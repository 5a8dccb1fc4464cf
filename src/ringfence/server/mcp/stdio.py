"""MCP on our standard streams: one client, which has gone when they close."""

import asyncio
import contextlib
import json
import os
import re
import signal
import threading
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError
from typing import Any, cast

from mcp import types
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage

from ringfence.policy import format_size
from ringfence.server.mcp.client import Client
from ringfence.server.mcp.settings import MAX_MESSAGE, Settings
from ringfence.server.mcp.tools import make_server

_EDGE = 256  # bytes at each end of an oversized message, where clients put its id
_ID = re.compile(rb'[{,]\s*"id"\s*:\s*(0|[1-9]\d{0,17}|"[\w.:-]*")\s*[,}]')


async def serve(settings: Settings) -> None:
    client = Client(settings)
    server = make_server(settings, lambda _: client)
    events = asyncio.get_running_loop()
    incoming = asyncio.Queue[str | types.JSONRPCError](1)

    async def lines() -> AsyncIterator[str]:
        while line := await incoming.get():
            if isinstance(line, str):
                yield line
            else:
                await writer.send(SessionMessage(line))

    # The SDK's own reader has no limit, and no signal can end its wait.
    threading.Thread(target=_read, args=(os.dup(0), incoming, events), daemon=True).start()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # No child process may consume a request.
    try:
        # While this lasts, whatever else writes to stdout reaches stderr.
        async with stdio_server(cast(Any, lines())) as (reader, writer):
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                events.add_signal_handler(number, lambda: events.create_task(incoming.put("")))
            await server.run(reader, writer, server.create_initialization_options())
    except* BrokenPipeError:
        pass  # The client has gone.
    finally:
        await client.close()


def _read(
    fd: int, incoming: asyncio.Queue[str | types.JSONRPCError], events: asyncio.AbstractEventLoop
) -> None:
    def put(item: str | types.JSONRPCError) -> None:
        asyncio.run_coroutine_threadsafe(incoming.put(item), events).result()

    with contextlib.suppress(RuntimeError, CancelledError):  # The event loop has ended.
        with contextlib.suppress(OSError), open(fd, "rb") as stream:
            while line := stream.readline(MAX_MESSAGE + 1):
                if len(line) <= MAX_MESSAGE:
                    put(line.decode(errors="replace"))
                    continue
                head, tail = line[:_EDGE], line[-_EDGE:]
                while not tail.endswith(b"\n") and (more := stream.readline(MAX_MESSAGE)):
                    tail = (tail + more)[-_EDGE:]
                put(_too_large(head + tail))
        put("")


def _too_large(edges: bytes) -> types.JSONRPCError:
    found = _ID.search(edges)
    message = f"a message may have {format_size(MAX_MESSAGE)}; send the content in parts"
    error = types.ErrorData(code=types.INVALID_REQUEST, message=message)
    return types.JSONRPCError(jsonrpc="2.0", id=found and json.loads(found[1]), error=error)
