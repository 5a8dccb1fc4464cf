"""The user's terminal: lent to a program through us, and given back as it was found."""

from __future__ import annotations

import os
import re
import select
import signal
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from ringfence.cli import messages
from ringfence.cli.terminal_screen import Screen

_SYSTEM_TERMINFO = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo")
_STATUS, _POSITION = b"\x1b[5n", b"\x1b[6n"
_REPLY = re.compile(rb"\x1b\[(?:0(n)|\d+;\d+(R))")
_QUESTIONS = 32
_SILENCE = 2.0  # Seconds after which a terminal is taken not to answer.
_PATIENCE = 15.0  # Seconds for which replies are discarded at the most.


def in_foreground(descriptor: int) -> bool:
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # Not our controlling terminal, so no job control keeps us from it.
        return os.isatty(descriptor)


def is_interactive() -> bool:
    """Whether a program should get a terminal. It would merge stderr, so that must be one too."""
    return all(map(os.isatty, (0, 1, 2))) and in_foreground(0)


def size() -> tuple[int, int]:
    rows, columns = 0, 0
    with suppress(termios.error):
        rows, columns = termios.tcgetwinsize(1)
    return rows or 24, columns or 80


def variables() -> dict[str, str]:
    """What tells a program which terminal it is drawing on."""
    found = {name: os.environ[name] for name in ("TERM", "COLORTERM") if os.environ.get(name)}
    if name := found.get("TERM"):
        private = (os.environ.get("TERMINFO", ""), os.path.expanduser("~/.terminfo"))
        if _described(name, private) and not _described(name, _SYSTEM_TERMINFO):
            found["TERM"] = "xterm-256color"  # Its own description can't be seen inside.
    return found


def _described(name: str, folders: tuple[str, ...]) -> bool:
    return any(os.path.exists(f"{folder}/{name[0]}/{name}") for folder in folders)


class Terminal:
    """Looks after whichever of stdout and stderr is a terminal, while a program writes there.

    With `raw`, each key goes to the program as it is pressed.
    """

    def __init__(self, *, raw: bool) -> None:
        self.raw = raw
        self.keys = threading.Lock()
        """Held to read what the user types."""
        self._display = threading.Lock()
        self._outputs = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
        self._screen = Screen()
        self._lock = threading.Lock()
        self._found: list[Any] | None = None  # the modes to go back to
        self._postponed: list[str] = []

    def __enter__(self) -> Self:
        if self.raw:
            self._found = termios.tcgetattr(0)
            self.resume()
        return self

    def __exit__(self, *_: object) -> None:
        # An error here means that the terminal is gone.
        with self._lock, _never_stopped():
            with suppress(OSError, termios.error):
                self._clean_up()
            found, self._found = self._found, None
            with suppress(termios.error):
                if found and in_foreground(0):
                    termios.tcsetattr(0, termios.TCSANOW, found)
        for text in self._postponed:
            messages.say(text)

    def resume(self) -> None:
        """Take the keys again, as the user's shell puts its own modes back when we are stopped."""
        with self._lock, suppress(termios.error):
            if self._found:
                termios.tcsetattr(0, termios.TCSANOW, _raw(self._found))

    @contextmanager
    def showing(self, descriptor: int, data: bytes) -> Iterator[None]:
        """Write a program's output in this block, which starts once no question is open."""
        with self._display:
            if descriptor in self._outputs:
                with self._lock:
                    self._screen.feed(data)
                    messages.cursor.mid_line = self._screen.mid_line and 2 in self._outputs
                yield
                return
        yield  # A pipe may stay full for good, and that must not keep us from asking.

    @contextmanager
    def borrowed(self) -> Iterator[bool]:
        """Keep the program from the screen and the keys. Gives whether it fills the screen."""
        with self._display, self.keys, _never_stopped():
            before, after = self._screen.interlude()
            if not (before and in_foreground(output := self._outputs[0])):
                yield False
                return
            with suppress(OSError, termios.error):
                _send(output, before)
                if self._screen.may_reply:
                    with _keyboard(output) as keyboard:
                        _discard_replies(keyboard, output)
            try:
                yield self._screen.taken_over
            finally:
                with suppress(OSError):
                    _send(output, after)

    def say(self, text: str) -> None:
        """Print a line of ours now, or afterwards if a full-screen program would wipe it."""
        with self._display, self._lock:
            if self._screen.taken_over:
                self._postponed.append(text)
            else:
                messages.say(text, newline="\r\n" if self._found else "\n")

    def _clean_up(self) -> None:
        if not (undo := self._screen.undo()):
            return
        output = self._outputs[0]
        messages.cursor.mid_line = self._screen.mid_line and 2 in self._outputs
        _send(output, undo)
        if self._screen.may_reply and in_foreground(output):
            with _keyboard(output) as keyboard:
                _discard_replies(keyboard, output)


def _raw(modes: list[Any]) -> list[Any]:
    inputs, outputs, control, local, *speeds, characters = modes
    inputs &= ~(termios.BRKINT | termios.ICRNL | termios.IGNCR | termios.INLCR)
    inputs &= ~(termios.ISTRIP | termios.IXON | termios.PARMRK)
    local &= ~(termios.ECHO | termios.ECHONL | termios.ICANON | termios.IEXTEN | termios.ISIG)
    characters = list(characters)
    characters[termios.VMIN], characters[termios.VTIME] = 1, 0
    return [inputs, outputs & ~termios.OPOST, control, local, *speeds, characters]


@contextmanager
def _never_stopped() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU, signal.SIGTTIN])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _keyboard(output: int) -> Iterator[int]:
    """The input of the terminal behind `output`, raw. It need not be our stdin."""
    if os.path.sameopenfile(0, output):
        keyboard = os.dup(0)
    else:
        try:
            keyboard = os.open(os.ttyname(output), os.O_RDONLY | os.O_NOCTTY)
        except PermissionError:  # As after su.
            keyboard = os.open("/dev/tty", os.O_RDONLY)
    try:
        found = termios.tcgetattr(keyboard)
        termios.tcsetattr(keyboard, termios.TCSANOW, _raw(found))
        try:
            yield keyboard
        finally:
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, found)
    finally:
        os.close(keyboard)


def _discard_replies(keyboard: int, output: int) -> None:
    """Read all that the program made the terminal send, or the user's shell would take it as keys.

    A terminal answers in order, so its answer to us comes last. We ask a random series of two
    questions, since a program could ask a known one itself to make us stop early.
    """
    series = [_STATUS if byte & 1 else _POSITION for byte in os.urandom(_QUESTIONS)]
    expected = b"".join(b"n" if question == _STATUS else b"R" for question in series)
    _send(output, b"".join(series))
    heard, deadline = b"", time.monotonic() + _PATIENCE
    while time.monotonic() < deadline and select.select([keyboard], [], [], _SILENCE)[0]:
        if not (data := os.read(keyboard, 4096)):
            return
        heard = heard[-4096:] + data
        if expected in b"".join(map(b"".join, _REPLY.findall(heard))):
            return


def _send(output: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(output, data) :]
        except BlockingIOError:
            select.select([], [output], [])
