"""envd's `process.Process` service, behind the SDKs' `commands` and `pty`.

A command outlives the request that started it, and any number of clients can stream its output.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Literal

import msgspec

from ringfence.policy import run_limits
from ringfence.result import Result
from ringfence.sandbox import internal
from ringfence.sandbox.process import AsyncProcess
from ringfence.server.e2b.envd import rpc
from ringfence.server.e2b.envd.file_jobs import FileJobs
from ringfence.server.e2b.envd.rpc import Message
from ringfence.server.e2b.instance import Instance, Quota, Quotas, not_found
from ringfence.server.http import HttpError

_PIECE = 1 << 17  # of output, in one message
_WRITE_COST = 1 << 16  # The least that a waiting write counts against the quota.
_BEYOND_PIDS = 1 << 22  # No process has such a number, so `kill` inside hits nothing by mistake.
# As `bash -l`, except that the sandbox's PATH stays ahead of the one that /etc/profile sets.
_LOG_IN = (
    '[ -r /etc/profile ] && { _p=$PATH; . /etc/profile; PATH="$_p:$PATH"; }; '
    "for _p in ~/.bash_profile ~/.bash_login ~/.profile; "
    'do [ -r "$_p" ] && { . "$_p"; break; }; done; unset _p; '
)
MAX_COMMAND = 1 << 20  # characters, with its arguments and variables
_KEEP_ALIVE_EVENT: object = {"event": {"keepalive": {}}}


class Config(rpc.Message):
    cmd: str = ""
    args: list[str] = []  # noqa: RUF012
    envs: dict[str, str] = {}  # noqa: RUF012
    cwd: str | None = None


class Listener:
    """One client's queue of a command's events. The command waits for its slowest listener."""

    def __init__(self) -> None:
        self._events: asyncio.Queue[dict[str, object] | HttpError] = asyncio.Queue()
        self._gone = False

    def tell(self, event: dict[str, object] | HttpError) -> None:
        if not self._gone:
            self._events.put_nowait(event)

    async def caught_up(self) -> None:
        await self._events.join()

    async def next(self) -> dict[str, object]:
        event = await self._events.get()
        self._events.task_done()
        if isinstance(event, HttpError):
            raise HttpError(event.status, event.message)
        return event

    def leave(self) -> None:
        self._gone = True
        while not self._events.empty():
            self._events.get_nowait()
            self._events.task_done()


class Command:
    process: AsyncProcess

    def __init__(
        self, config: Config, tag: str | None, size: tuple[int, int] | None, takes_input: bool
    ) -> None:
        self.config, self.tag, self.size, self.takes_input = config, tag, size, takes_input
        self.pid = 0
        self._listeners: set[Listener] = set()

    async def events(self) -> AsyncGenerator[object, None]:
        """Yield the start, further output, and the end. The command outlasts its clients."""
        self._listeners.add(listener := Listener())
        if self.pid:
            listener.tell({"start": {"pid": self.pid}})
        try:
            event: dict[str, object] = {}
            while "end" not in event:
                yield {"event": (event := await listener.next())}
        finally:
            self._listeners.remove(listener)
            listener.leave()

    def tell(self, event: dict[str, object] | HttpError) -> None:
        for listener in self._listeners:
            listener.tell(event)

    async def write(self, data: bytes, unread: Quota) -> None:
        """Write to the command's input. The data counts against `unread` until it is delivered."""

        def settle(writing: asyncio.Task[None]) -> None:
            unread.give_back(cost)
            if not writing.cancelled():
                writing.exception()  # Or asyncio would log one that nobody waits for.

        unread.take(cost := max(len(data), _WRITE_COST))
        writing = asyncio.create_task(self.process.write(data))
        writing.add_done_callback(settle)
        await asyncio.shield(writing)

    async def relay(self) -> None:
        async with contextlib.aclosing(self.process.chunks()) as chunks:
            async for stream, data in chunks:
                for start in range(0, len(data), _PIECE):
                    piece = data[start : start + _PIECE]
                    self.tell({"data": {"pty" if self.size else stream: piece}})
                    for listener in list(self._listeners):
                        await listener.caught_up()
                await asyncio.sleep(0)  # With no listener, a flood of output would never suspend.


class Commands:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._by_pid: dict[int, Command] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._spare_pids = itertools.count(_BEYOND_PIDS + 1)

    def running(self) -> list[Command]:
        return [
            command for command in self._by_pid.values() if not internal.has_ended(command.process)
        ]

    def start(self, command: Command, timeout: float | None) -> None:
        """Run the command in its own task, since it outlives the request."""
        task = asyncio.create_task(self._run(command, timeout))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, command: Command, timeout: float | None) -> None:
        instance = self._instance
        last: dict[str, object] | HttpError = not_found(instance.id)
        allowed = instance.box.policy.timeout
        if timeout and allowed is not None and allowed < timeout:
            timeout = None
        try:
            with rpc.translated(instance), instance.attached(Quotas).processes.hold():
                command.process = await self._spawn(command, timeout or allowed)
                # The guest of `wasm` has no pids to tell.
                pid = instance.box.backend != "wasm" and await internal.attach(command.process)
                if not pid or pid >= _BEYOND_PIDS or pid in self._by_pid:
                    pid = next(self._spare_pids)
                command.pid, self._by_pid[pid] = pid, command
                command.tell({"start": {"pid": pid}})
                await command.relay()
                result = await command.process.wait()
            if not instance.ended.is_set():
                late = timeout and result.reason == "timeout"
                last = rpc.out_of_time() if late else {"end": _ending(result)}
        except HttpError as error:
            last = error
        finally:
            self._by_pid.pop(command.pid, None)
            command.tell(last)

    async def _spawn(self, command: Command, timeout: float | None) -> AsyncProcess:
        box, config = self._instance.box, command.config
        cwd = await FileJobs(self._instance).folder(config.cwd) if config.cwd else None
        line = _login_line(config)
        logs_in = line is not None and box.policy.allow_commands is None
        return await internal.spawn_attached(
            box,
            [config.cmd, *config.args] if line is None else line,
            run_limits(box.policy, {"timeout": timeout}),
            env=self._instance.env | config.envs,
            cwd=cwd,
            terminal=command.size,
            takes_input=command.takes_input,
            preamble=_LOG_IN if logs_in else "",
        )


def _login_line(config: Config) -> str | None:
    """The shell line to run after `_LOG_IN`, if the SDK asked for a bash login shell."""
    match config.cmd, config.args:
        case "/bin/bash", ["-l", "-c", line]:
            return line
        case "/bin/bash", ["-i", "-l"]:
            return "exec /bin/bash -i"
    return None


def _ending(result: Result) -> dict[str, object]:
    exited = result.exit_code is not None
    status = f"exit status {result.exit_code}"
    if not exited:
        names = {int(each): each.name for each in signal.Signals}
        status = f"signal: {names.get(result.signal or 0, result.signal)}"
    # A command that a limit cut short has failed, whatever it exited with.
    code = result.exit_code or (0 if result.ok else -1)
    ending: dict[str, object] = {"exitCode": code, "exited": exited, "status": status}
    if code:
        notes = [f"Denied {each.kind} {each.target}; {each.fix}." for each in result.denials[:3]]
        ending["error"] = " ".join([result.message, *notes]).encode(errors="replace").decode()
    return ending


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


def _find(instance: Instance, wanted: Selector) -> Command:
    if (wanted.pid is None) == (wanted.tag is None):
        raise HttpError(400, "name the process by its pid or by its tag")
    for command in instance.attached(Commands).running():
        if command.pid == wanted.pid or (wanted.tag and command.tag == wanted.tag):
            return command
    name = wanted.pid if wanted.tag is None else repr(wanted.tag[:256])
    raise HttpError(404, f"the process {name} is not running")


async def start(instance: Instance, asked: Start, timeout: float | None) -> rpc.Messages:
    """Start a command or a terminal, and stream its output."""
    config = asked.process
    texts = [config.cmd, *config.args, *config.envs, *config.envs.values()]
    if sum(map(len, texts)) + 32 * len(texts) > MAX_COMMAND:
        raise HttpError(400, "the command and its variables are over 1MiB; put them in a file")
    size = (asked.pty.size.rows, asked.pty.size.cols) if asked.pty else None
    command = Command(config, asked.tag, size, takes_input=asked.stdin or size is not None)
    instance.attached(Commands).start(command, timeout)
    async with contextlib.aclosing(command.events()) as events:
        async for event in events:
            yield event


async def connect(instance: Instance, asked: Select, timeout: float | None) -> rpc.Messages:
    """Stream a running command's output from now on."""
    async with contextlib.aclosing(_find(instance, asked.process).events()) as events:
        async for event in events:
            yield event


async def list_running(instance: Instance, asked: Message) -> ProcessList:
    """List the commands and terminals that are running."""
    running = instance.attached(Commands).running()
    return ProcessList([ProcessInfo(each.pid, each.config, each.tag) for each in running])


async def update(instance: Instance, asked: Resize) -> Message:
    """Resize a terminal."""
    command = _find(instance, asked.process)
    if asked.pty:
        if not command.size:
            raise HttpError(400, "the process has no terminal; start one with pty.create")
        await command.process.resize(asked.pty.size.rows, asked.pty.size.cols)
    return Message()


async def send_signal(instance: Instance, asked: SendSignal) -> Message:
    """Ask a command to end, or kill it with all that it started."""
    process = _find(instance, asked.process).process
    if asked.signal in ("SIGNAL_SIGKILL", 9):
        await process.kill()
    else:
        await process.signal(signal.SIGTERM)
    return Message()


async def send_input(instance: Instance, asked: SendInput) -> Message:
    """Write to a command's input or terminal."""
    await _write(instance, _find(instance, asked.process), asked.input)
    return Message()


async def stream_input(instance: Instance, messages: AsyncIterator[StreamInput]) -> None:
    """Write a stream to a command's input or terminal."""
    command = None
    async for message in messages:
        if message.start:
            command = _find(instance, message.start.process)
        elif message.data:
            if command is None:
                raise HttpError(400, "the stream's first message must name the process")
            await _write(instance, command, message.data.input)


async def _write(instance: Instance, command: Command, given: Input) -> None:
    if (data := given.pty if command.size else given.stdin) is None:
        kind, way = ("a terminal", "pty") if command.size else ("no terminal", "commands")
        raise HttpError(400, f"the process has {kind}; use {way}.send_stdin")
    if not command.takes_input:
        raise HttpError(400, "the command takes no input; start it with stdin=True")
    await command.write(data, instance.attached(Quotas).unread_input)


async def close_stdin(instance: Instance, asked: Select) -> Message:
    """End a command's input."""
    command = _find(instance, asked.process)
    if command.size:
        raise HttpError(400, r"a terminal's input can't be closed; send it Ctrl+D, which is \x04")
    await command.process.close_stdin()
    return Message()


ROUTES = [
    rpc.server_stream("/process.Process/Start", start, Start, _KEEP_ALIVE_EVENT),
    rpc.server_stream("/process.Process/Connect", connect, Select, _KEEP_ALIVE_EVENT),
    rpc.unary("/process.Process/List", list_running, Message, ProcessList),
    rpc.unary("/process.Process/Update", update, Resize),
    rpc.unary("/process.Process/SendSignal", send_signal, SendSignal),
    rpc.unary("/process.Process/SendInput", send_input, SendInput),
    rpc.client_stream("/process.Process/StreamInput", stream_input, StreamInput),
    rpc.unary("/process.Process/CloseStdin", close_stdin, Select),
]
