"""`--ask`: puts a sandbox's requests to the user, while the program is kept off the terminal."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ringfence.approval.terminal import ask_on_terminal
from ringfence.cli.terminal import Terminal, size
from ringfence.errors import RingfenceError

if TYPE_CHECKING:
    from ringfence.events import Request
    from ringfence.sandbox.sync import Process


class Asker:
    """An `approve` that asks only until the program has ended."""

    def __init__(self, console: Terminal) -> None:
        self._console = console
        self._turn = threading.Lock()
        self._running: tuple[Process, int] | None = None
        self._started = threading.Event()

    def __call__(self, request: Request) -> bool:
        if request.kind == "command" and not self._started.is_set():
            # The program waits for this answer to start, so it has yet to touch the terminal.
            with self._turn:
                return ask_on_terminal(request)
        self._started.wait()  # A quick program asks before we have been handed its process.
        with self._turn:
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
            with self._turn:
                self._running = None
                os.close(ended)


def _redraw(process: Process) -> None:
    """Nothing but a change of size makes every full-screen program draw itself again."""
    rows, columns = size()
    with suppress(OSError, RingfenceError):
        process.resize(rows + 1, columns)
        time.sleep(0.1)  # Time to notice; some compare the size with the one they last saw.
        process.resize(rows, columns)
