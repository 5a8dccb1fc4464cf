"""Connects a sandboxed process to the command line's own streams and signals, on POSIX.

The main thread copies output, and background threads forward input and signals. `Asker` pauses both
directions while it puts a question to the user.
"""

from __future__ import annotations

import errno
import os
import re
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from ringfence.cli.terminal import Terminal, in_foreground, size
from ringfence.errors import RingfenceError, SandboxError

if TYPE_CHECKING:
    from ringfence.events import Request
    from ringfence.result import Result
    from ringfence.sandbox.sync import Process


_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# SIGTSTP is caught only so that we don't stop with the terminal raw.
_ON_A_TERMINAL = ("SIGWINCH", "SIGCONT", "SIGTSTP")
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_CHUNK = 2**16
_TRIPLE_PRESS_TIME = 2.0  # Seconds within which a third Ctrl-C, or Ctrl-] on a terminal, kills.
_WRITE_GRACE = 1.0  # Seconds for which a program may go on writing to a reader that left.
_GRACE = 3.0  # Seconds that a program on a terminal gets to obey SIGHUP or SIGTERM.
# Ctrl-], also as it is sent once a program has asked for kitty's or xterm's extended keys.
_ESCAPE_KEY = re.compile(rb"\x1d|\x1b\[93;5u|\x1b\[27;5;93~")


@contextmanager
def connected(start: Callable[[], Process], terminal: Terminal) -> Iterator[Process]:
    """Start a process, and forward stdin and signals to it while the block lasts."""
    names = _FORWARDED + _ON_A_TERMINAL if terminal.raw else _FORWARDED
    # Signals are caught first, so that none can end this process while the terminal is raw.
    with _caught(names) as (arrivals, caught), terminal:
        process = start()
        # Each thread gets its own descriptor, as it may outlive the block by a moment.
        _in_background(_forward_signals, process, terminal, os.dup(arrivals), caught)
        ended, end = os.pipe()
        forward = _forward_keys if terminal.raw else _forward_stdin
        reader = _in_background(forward, process, _read_stdin(ended, terminal))
        try:
            yield process
        finally:
            os.close(end)
            if os.isatty(0):
                reader.join(0.5)  # Later keys are for the user's shell, and not the program.


@contextmanager
def _caught(names: tuple[str, ...]) -> Iterator[tuple[int, set[int]]]:
    """Catch the signals. Gives a pipe that their numbers arrive on, and the set that is caught."""
    # A handler can interrupt code that holds the process's locks, so it only wakes a thread.
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    old_wakeup = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    old_handlers = {
        int(number): signal.signal(number, lambda *_: None)
        for number in (signal.Signals[name] for name in names)
        if signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
    }
    try:
        yield arrivals, set(old_handlers)
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(old_wakeup)
        os.close(wakeup)
        os.close(arrivals)


def _in_background(forward: Callable[..., None], *arguments: object) -> threading.Thread:
    def run() -> None:
        # In a background job, this makes reading the terminal fail and not stop the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        # These errors mean that the process has ended, which the main thread reports.
        with suppress(OSError, RingfenceError):
            forward(*arguments)

    # A daemon, since it may be stuck on a stream that others share.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


class _Presses:
    """Tells when a key is pressed for the third time in quick succession."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def is_third(self, count: int = 1) -> bool:
        now = time.monotonic()
        self.times = [then for then in self.times if now - then < _TRIPLE_PRESS_TIME] + [
            now
        ] * count
        return len(self.times) >= 3


def _forward_signals(process: Process, terminal: Terminal, arrivals: int, caught: set[int]) -> None:
    interrupts = _Presses()
    with open(arrivals, "rb", buffering=0) as pipe:
        while arrived := pipe.read(1):
            number = arrived[0]
            if number not in caught or number == signal.SIGTSTP:
                continue
            if number == signal.SIGINT and interrupts.is_third():
                process.kill()
            elif number in (signal.SIGWINCH, signal.SIGCONT):
                terminal.resume()
                process.resize(*size())
            elif terminal.raw and number in (signal.SIGHUP, signal.SIGTERM):
                _in_background(_end, process, number)
            else:
                process.signal(number)


def _end(process: Process, number: int) -> None:
    """Signal, then kill: only the foreground job gets the signal, and a shell ignores SIGTERM."""
    process.signal(number)
    time.sleep(_GRACE)
    process.kill()


def _forward_stdin(process: Process, stdin: Iterator[bytes]) -> None:
    for data in stdin:
        if not data:
            return process.close_stdin()
        process.write(data)


def _forward_keys(process: Process, keys: Iterator[bytes]) -> None:
    escapes = _Presses()
    for data in keys:
        if not data:  # The terminal is gone.
            return _end(process, signal.SIGHUP)
        others, count = _ESCAPE_KEY.subn(b"", data)
        if others:
            escapes.times.clear()
        elif escapes.is_third(count):
            return process.kill()
        with suppress(BrokenPipeError):  # Ctrl-] must work even if the program takes no keys.
            process.write(data)


def _read_stdin(ended: int, terminal: Terminal) -> Iterator[bytes]:
    """What comes on stdin, empty at its end, until the other end of `ended` is closed."""
    with open(ended, "rb", buffering=0):
        if os.isatty(0) and not in_foreground(0):
            yield b""
            return
        reading = terminal.keys if os.isatty(0) else nullcontext()
        while ended not in select.select([0, ended], [], [])[0]:
            try:
                with reading:
                    if not select.select([0], [], [], 0)[0]:
                        continue  # A question to the user consumed the input.
                    data = os.read(0, _CHUNK)
            except BlockingIOError:  # Whoever shares the stream made it non-blocking.
                continue
            except OSError:
                data = b""
            yield data


def stream_output(process: Process, terminal: Terminal) -> Result:
    """Copy the process's output to ours until it ends. A terminal gets no clipboard sequence.

    Raises `BrokenPipeError` if it had to be killed for writing to a reader that left.
    """
    left: dict[str, float] = {}
    for stream, data in _without_clipboard(process.chunks()):
        if stream in left:
            # The program's own pipe never breaks, so one that ignores SIGPIPE would run on.
            if time.monotonic() - left[stream] > _WRITE_GRACE:
                process.kill()
                raise BrokenPipeError
            continue
        with terminal.showing(_DESCRIPTORS[stream], data):
            written = _write(stream, data, terminal)
        if not written:
            left[stream] = time.monotonic()
            process.signal(signal.SIGPIPE)
    return process.wait()


def _without_clipboard(chunks: Iterator[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
    shown = [stream for stream, descriptor in _DESCRIPTORS.items() if os.isatty(descriptor)]
    if not shown:
        yield from chunks
        return
    from ringfence.cli.clipboard import ClipboardFilter

    filters = {stream: ClipboardFilter() for stream in shown}
    for stream, data in chunks:
        yield stream, filters[stream].feed(data) if stream in filters else data
    for stream, each in filters.items():
        if rest := each.finish():
            yield stream, rest


def _write(stream: str, data: bytes, terminal: Terminal) -> bool:
    """Write all of `data`. Returns False if the reader has gone."""
    descriptor, rest = _DESCRIPTORS[stream], memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except (BrokenPipeError, ConnectionResetError):
            return False
        except OSError as error:
            if terminal.raw and error.errno == errno.EIO:
                break  # The terminal hung up, and the program gets SIGHUP.
            raise SandboxError(f"can't write the program's {stream}: {error.strerror}") from None
    return True


class Asker:
    """The `approve` callback of --ask. It refuses every request once the program has ended."""

    def __init__(self, console: Terminal) -> None:
        self._console = console
        self._lock = threading.Lock()
        self._running: tuple[Process, int] | None = None
        self._started = threading.Event()

    def __call__(self, request: Request) -> bool:
        from ringfence.approval.terminal import ask_on_terminal

        if request.kind == "command" and not self._started.is_set():
            # The program waits for this answer to start, so it has yet to touch the terminal.
            with self._lock:
                return ask_on_terminal(request)
        self._started.wait()  # A quick program may ask before `during` is entered.
        with self._lock:
            if not self._running:
                return False
            process, ended = self._running
            with self._console.borrowed() as covered:
                yes = ask_on_terminal(request, withdrawn=ended)
            if covered and self._console.raw:
                _redraw(process)
            return yes

    @contextmanager
    def during(self, process: Process) -> Iterator[None]:
        ended, end = os.pipe()
        self._running = process, ended
        self._started.set()

        def withdraw() -> None:
            # The main thread can't see the end while a question holds up the last output.
            with open(end, "wb"), suppress(RingfenceError):
                process.wait()

        threading.Thread(target=withdraw, daemon=True).start()
        try:
            yield
        except BaseException:
            process.kill()
            raise
        finally:
            with self._lock:
                self._running = None
                os.close(ended)


def _redraw(process: Process) -> None:
    """Change the size and change it back, which makes any full-screen program redraw."""
    rows, columns = size()
    with suppress(OSError, RingfenceError):
        process.resize(rows + 1, columns)
        time.sleep(0.1)  # Time to notice; some compare the size with the one they last saw.
        process.resize(rows, columns)
