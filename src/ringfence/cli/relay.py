"""Joins a sandboxed process to our own streams and signals."""

from __future__ import annotations

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ringfence.errors import RingfenceError, SandboxError

if TYPE_CHECKING:
    from ringfence.result import Result
    from ringfence.sandbox.blocking import Process

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_CHUNK = 2**16
_IMPATIENCE = 2.0  # Seconds within which a third Ctrl-C kills.
_LAST_WORDS = 1.0  # Seconds for which a program may go on writing to a reader that left.


@contextmanager
def connected(start: Callable[[], Process]) -> Iterator[Process]:
    """Start a process, and forward stdin and signals to it while the block lasts."""
    # A handler can interrupt code that holds the process's locks, so it only wakes a thread.
    # Set up before the start, so that a signal that comes during it waits in the pipe.
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    old_wakeup = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    old_handlers = {
        int(number): signal.signal(number, lambda *_: None)
        for number in (signal.Signals[name] for name in _FORWARDED)
        if signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
    }
    try:
        process = start()
        # The thread gets its own descriptor, as it may outlive the block by a moment.
        _in_background(_forward_signals, process, os.dup(arrivals), set(old_handlers))
        _in_background(_forward_stdin, process)
        yield process
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(old_wakeup)
        os.close(wakeup)
        os.close(arrivals)


def _in_background(forward: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        # These mean that the process has ended, which the main thread reports.
        with suppress(OSError, RingfenceError):
            forward(*arguments)

    # A daemon, since a read of stdin can't be called off.
    threading.Thread(target=run, daemon=True).start()


def _forward_signals(process: Process, arrivals: int, wanted: set[int]) -> None:
    interrupts: list[float] = []
    with open(arrivals, "rb", buffering=0) as pipe:
        while arrived := pipe.read(1):
            if arrived[0] == signal.SIGINT:
                now = time.monotonic()
                interrupts = [then for then in interrupts if now - then < _IMPATIENCE] + [now]
                if len(interrupts) >= 3:
                    process.kill()
                    return
            if arrived[0] in wanted:
                process.signal(arrived[0])


def _forward_stdin(process: Process) -> None:
    # In a background job, reading the terminal now fails instead of stopping us.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    while data := _read_stdin():
        process.write(data)
    process.close_stdin()


def _read_stdin() -> bytes:
    while True:
        try:
            return os.read(0, _CHUNK)
        except BlockingIOError:  # Whoever shares the stream made it non-blocking.
            select.select([0], [], [])
        except OSError:
            return b""


def stream_output(process: Process) -> Result:
    """Copy the process's output to ours, byte for byte, until it ends.

    Raises `BrokenPipeError` if it had to be killed for writing to a reader that left.
    """
    left: dict[str, float] = {}
    for stream, data in process.chunks():
        if stream in left:
            # The program's own pipe never breaks, so one that ignores SIGPIPE would run on.
            if time.monotonic() - left[stream] > _LAST_WORDS:
                process.kill()
                raise BrokenPipeError
        elif not _write(stream, data):
            left[stream] = time.monotonic()
            process.signal(signal.SIGPIPE)
    return process.wait()


def _write(stream: str, data: bytes) -> bool:
    """Write all of it; false if the reader has left."""
    descriptor, rest = _DESCRIPTORS[stream], memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except (BrokenPipeError, ConnectionResetError):
            return False
        except OSError as error:
            raise SandboxError(f"can't write the program's {stream}: {error.strerror}") from None
    return True
