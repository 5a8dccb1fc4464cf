"""The methods of `process.Process`: the SDKs' `commands` and `pty`."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import AsyncIterator
from typing import Annotated, Literal

import msgspec

from ringfence.server.envd import rpc
from ringfence.server.envd.allowances import Allowances
from ringfence.server.envd.commands import Command, Commands, Config
from ringfence.server.envd.rpc import Message
from ringfence.server.errors import HttpError
from ringfence.server.hosted import Hosted

MAX_COMMAND = 1 << 20  # characters, with its arguments and variables
_ACTIVITY_CHECK: object = {"event": {"keepalive": {}}}


class TerminalSize(Message):
    rows: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 24
    cols: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 80


class Terminal(Message):
    size: TerminalSize = msgspec.field(default_factory=TerminalSize)


class Start(Message):
    process: Config
    pty: Terminal | None = None
    tag: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    stdin: bool = True


class Selector(Message):
    pid: int | None = None
    tag: str | None = None


class Select(Message):
    process: Selector


class Resize(Select):
    pty: Terminal | None = None


class SendSignal(Select):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 15, 9]


class Input(Message):
    stdin: bytes | None = None
    pty: bytes | None = None


class SendInput(Select):
    input: Input


class MoreInput(Message):
    input: Input


class StreamInput(Message):
    start: Select | None = None
    data: MoreInput | None = None


class ProcessInfo(Message):
    pid: int
    config: Config
    tag: str | None = None


class ProcessList(Message):
    processes: list[ProcessInfo]


def _find(hosted: Hosted, wanted: Selector) -> Command:
    if (wanted.pid is None) == (wanted.tag is None):
        raise HttpError(400, "name the process by its pid or by its tag")
    for command in hosted.attached(Commands).running():
        if command.pid == wanted.pid or (wanted.tag and command.tag == wanted.tag):
            return command
    name = wanted.pid if wanted.tag is None else repr(wanted.tag[:256])
    raise HttpError(404, f"the process {name} is not running")


async def start(hosted: Hosted, asked: Start, timeout: float | None) -> rpc.Messages:
    """Start a command or a terminal, and stream its output."""
    config = asked.process
    texts = [config.cmd, *config.args, *config.envs, *config.envs.values()]
    if sum(map(len, texts)) + 32 * len(texts) > MAX_COMMAND:
        raise HttpError(400, "the command and its variables are over 1MiB; put them in a file")
    size = (asked.pty.size.rows, asked.pty.size.cols) if asked.pty else None
    command = Command(config, asked.tag, size, takes_input=asked.stdin or size is not None)
    hosted.attached(Commands).start(command, timeout)
    async with contextlib.aclosing(command.events()) as events:
        async for event in events:
            yield event


async def connect(hosted: Hosted, asked: Select, timeout: float | None) -> rpc.Messages:
    """Stream a running command's output from now on."""
    async with contextlib.aclosing(_find(hosted, asked.process).events()) as events:
        async for event in events:
            yield event


async def list_running(hosted: Hosted, asked: Message) -> ProcessList:
    """List the commands and terminals that are running."""
    running = hosted.attached(Commands).running()
    return ProcessList([ProcessInfo(each.pid, each.config, each.tag) for each in running])


async def update(hosted: Hosted, asked: Resize) -> Message:
    """Resize a terminal."""
    command = _find(hosted, asked.process)
    if asked.pty:
        if not command.size:
            raise HttpError(400, "the process has no terminal; start one with pty.create")
        await command.process.resize(asked.pty.size.rows, asked.pty.size.cols)
    return Message()


async def send_signal(hosted: Hosted, asked: SendSignal) -> Message:
    """Ask a command to end, or kill it with all that it started."""
    process = _find(hosted, asked.process).process
    if asked.signal in ("SIGNAL_SIGKILL", 9):
        await process.kill()
    else:
        await process.signal(signal.SIGTERM)
    return Message()


async def send_input(hosted: Hosted, asked: SendInput) -> Message:
    """Write to a command's input or terminal."""
    await _write(hosted, _find(hosted, asked.process), asked.input)
    return Message()


async def stream_input(hosted: Hosted, messages: AsyncIterator[StreamInput]) -> None:
    """Write a stream to a command's input or terminal."""
    command = None
    async for message in messages:
        if message.start:
            command = _find(hosted, message.start.process)
        elif message.data:
            if command is None:
                raise HttpError(400, "the stream's first message must name the process")
            await _write(hosted, command, message.data.input)


async def _write(hosted: Hosted, command: Command, given: Input) -> None:
    if (data := given.pty if command.size else given.stdin) is None:
        kind, way = ("a terminal", "pty") if command.size else ("no terminal", "commands")
        raise HttpError(400, f"the process has {kind}; use {way}.send_stdin")
    if not command.takes_input:
        raise HttpError(400, "the command takes no input; start it with stdin=True")
    await command.write(data, hosted.attached(Allowances).unread_input)


async def close_stdin(hosted: Hosted, asked: Select) -> Message:
    """End a command's input."""
    command = _find(hosted, asked.process)
    if command.size:
        raise HttpError(400, r"a terminal's input can't be closed; send it Ctrl+D, which is \x04")
    await command.process.close_stdin()
    return Message()


ROUTES = [
    rpc.server_stream("/process.Process/Start", start, Start, _ACTIVITY_CHECK),
    rpc.server_stream("/process.Process/Connect", connect, Select, _ACTIVITY_CHECK),
    rpc.unary("/process.Process/List", list_running, Message, ProcessList),
    rpc.unary("/process.Process/Update", update, Resize),
    rpc.unary("/process.Process/SendSignal", send_signal, SendSignal),
    rpc.unary("/process.Process/SendInput", send_input, SendInput),
    rpc.client_stream("/process.Process/StreamInput", stream_input, StreamInput),
    rpc.unary("/process.Process/CloseStdin", close_stdin, Select),
]
