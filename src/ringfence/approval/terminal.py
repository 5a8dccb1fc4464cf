"""Asks the person at the controlling terminal."""

import atexit
import os
import re
import selectors
import signal
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ringfence.events import Request
from ringfence.platform import portable

_PATIENCE = 280.0  # Seconds; under a sandbox's own wait, so that no dead question stays open.
_PAUSE = 0.4  # Seconds without a key before the question appears.
_LONGEST = 4096  # Bytes of input for one answer.
_INTERRUPT = b"\x03"
_END = re.compile(rb"[\r\n\x04]")
# Arrow keys, and the terminal's reports on its mouse, focus and modes. One kind ends in "y".
_REPORT = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")

_terminal_lock = threading.Lock()


def ask_on_terminal(request: Request, *, withdrawn: int | None = None) -> bool:
    """Show the request, and return whether the user then typed "y" or "yes", and Enter.

    With no terminal, in a background job, after a few minutes, or once the descriptor `withdrawn`
    is readable, the answer is no. Ctrl-C is a no that also interrupts this process.
    """
    deadline = time.monotonic() + _PATIENCE
    try:
        with _terminal_lock, _key_by_key() as terminal:
            return _Question(terminal, deadline, withdrawn).ask(request)
    except (OSError, EOFError, termios.error):
        return False
    except KeyboardInterrupt:
        os.kill(os.getpid(), signal.SIGINT)
        return False


@contextmanager
def _key_by_key() -> Iterator[int]:
    with open("/dev/tty", "r+b", buffering=0) as file:
        terminal = file.fileno()
        if os.tcgetpgrp(terminal) != os.getpgrp():
            raise EOFError
        found, modes = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
        modes[3] &= ~(termios.ICANON | termios.ECHO | termios.ISIG)
        modes[6][termios.VMIN], modes[6][termios.VTIME] = 1, 0

        def restore() -> None:
            with suppress(termios.error):
                termios.tcflush(terminal, termios.TCIFLUSH)
                termios.tcsetattr(terminal, termios.TCSANOW, found)

        atexit.register(restore)  # This may be a daemon thread, which is never unwound.
        try:
            termios.tcsetattr(terminal, termios.TCSANOW, modes)
            yield terminal
        finally:
            restore()
            atexit.unregister(restore)


class _Question:
    def __init__(self, terminal: int, deadline: float, withdrawn: int | None) -> None:
        self._terminal, self._deadline, self._withdrawn = terminal, deadline, withdrawn

    def ask(self, request: Request) -> bool:
        while self._keys(_PAUSE):
            pass  # Typed ahead, or still being typed, for something else.
        self._show(f"\nringfence: the sandbox asks for {request}\nAllow it? [y/N] ")
        yes = False
        try:
            yes = self._line().strip().lower() in ("y", "yes")
        finally:
            self._show(" (allowed)\n" if yes else " (refused)\n")
        return yes

    def _line(self) -> str:
        typed, shown = b"", ""
        while len(typed) < _LONGEST:
            typed += self._keys(_PATIENCE)
            keys, *after = _END.split(_REPORT.sub(b"", typed), maxsplit=1)
            line = _edited(keys)
            while not line.startswith(shown):
                self._show("\b \b")
                shown = shown[:-1]
            self._show(line[len(shown) :])
            shown = line
            if after:
                # Any other escape sequence may be a reply that a program had the terminal send.
                return "" if b"\x1b" in keys else line
        return ""

    def _keys(self, seconds: float) -> bytes:
        """What is typed within that time. Raises `EOFError` once no answer can come."""
        left = self._deadline - time.monotonic()
        with portable.terminal_selector() as selector:
            selector.register(self._terminal, selectors.EVENT_READ)
            if self._withdrawn is not None:
                selector.register(self._withdrawn, selectors.EVENT_READ)
            ready = [key.fd for key, _ in selector.select(min(seconds, left))]
        if left <= 0 or self._withdrawn in ready:
            raise EOFError
        if not ready:
            return b""
        if not (keys := os.read(self._terminal, _LONGEST)):
            raise EOFError
        if _INTERRUPT in keys:
            raise KeyboardInterrupt
        return keys

    def _show(self, text: str) -> None:
        data = text.replace("\n", "\r\n").encode(errors="backslashreplace")
        while data:
            data = data[os.write(self._terminal, data) :]


def _edited(keys: bytes) -> str:
    """The line that these keys leave, with "?" for each that can't be shown."""
    line = ""
    for key in keys:
        if key in b"\b\x7f":
            line = line[:-1]
        else:
            line += chr(key) if 0x20 <= key < 0x7F else "?"
    return line
