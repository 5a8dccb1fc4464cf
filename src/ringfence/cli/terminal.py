"""Shares the user's terminal with a sandboxed program, and restores it afterwards, on POSIX.

The program's output can change the terminal's modes, or make the terminal send replies that the
user's shell would read as keys. `Screen` tracks those effects without any I/O, and `Terminal`
undoes them.
"""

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

from ringfence.cli.messages import Stderr

_SYSTEM_TERMINFO = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo")
_STATUS, _POSITION = b"\x1b[5n", b"\x1b[6n"
_REPLY = re.compile(rb"\x1b\[(?:0(n)|\d+;\d+(R))")
_QUESTIONS = 32
_SILENCE = 2.0  # Seconds after which a terminal is taken not to answer.
_DISCARD_TIME = 15.0  # Seconds for which replies are discarded at the most.

# Whatever can start a command to a terminal: ESC, ENQ, shift-out, and the C1 set in UTF-8.
_COMMAND = re.compile(rb"[\x1b\x05\x0e]|\xc2[\x80-\x9f]")
# Commands known to get no reply: colours, movement, erasing, and the everyday modes.
_SILENT = re.compile(
    rb"\x1b(?:\[[0-9;:]*[@A-HJ-MPSTXdfmr]|\[\?(?:1|7|12|25|47|1047|1049|2004)[hl]|\(B|[78=>M])"
)
_MODES = re.compile(rb"(?:\x1b\[|\xc2\x9b)\?([0-9;]+)([hl])")
_PALETTE = re.compile(rb"\x1b\](?:4;\d+|1[0-2]);[^?]")
_UNFINISHED = re.compile(rb"(?:\x1b(?:\(|\][0-9;]*|\[[0-?]*)?|\xc2(?:\x9b[0-?]*)?)\Z")
_LONGEST = 256  # of a command that is followed from one chunk into the next
_ALTERNATE_SCREENS = (b"47", b"1047", b"1049")

_END_COMMAND = b"\x18\x1b\\"  # An unfinished command would swallow all that follows.
_PLAIN_KEYS = b"\x1b[<99u\x1b[=0u\x1b[>4;0m"
_OWN_PALETTE = b"\x1b]104\x07\x1b]110\x07\x1b]111\x07\x1b]112\x07"
# Cursor keys, reverse video, the kinds of mouse and focus report, paste, held-back drawing, and
# reports of the theme and the size.
_MODES_OFF = (1, 5, 9, 1000, 1001, 1002, 1003, 1004, 1005, 1006, 1015, 1016, 2004, 2026, 2031, 2048)
_DEFAULTS = b"".join(
    (
        b"\x1b7" + _PLAIN_KEYS + b"\x1b[r\x1b8",  # Dropping the scroll region moves the cursor.
        *(b"\x1b[?%dl" % mode for mode in _MODES_OFF),
        b"\x1b[?7h\x1b[?25h\x1b[4l\x1b>",  # Wrapping, a visible cursor, overwriting, digit keys.
        b"\x1b(B\x0f\x1b[0m",  # Letters in place of line drawing, in the usual colours.
    )
)
# The whole screen, with wrapping, drawn at once, in plain letters, and nothing below the cursor.
_LEGIBLE = b"\x1b7\x1b[r\x1b8\x1b[?69l\x1b[?7h\x1b[?2026l\x1b(B\x0f\x1b[0m\x1b[J"


class Screen:
    """Tracks the state that a program's output leaves a terminal in."""

    def __init__(self) -> None:
        self.mid_line = False
        self._alternate = b""  # the mode by which the alternate screen was entered
        self._mid_line_below = False
        self._touched = self._asked = self._recoloured = False
        self._unfinished = b""

    @property
    def taken_over(self) -> bool:
        """Whether a full-screen program is showing."""
        return bool(self._alternate)

    @property
    def may_reply(self) -> bool:
        """Whether the terminal may have been made to send something."""
        return self._asked or self._unfinished.startswith(b"\x1b")

    def feed(self, data: bytes) -> None:
        data, self._unfinished = self._unfinished + data, b""
        if cut := _UNFINISHED.search(data, max(0, len(data) - _LONGEST)):
            data, self._unfinished = data[: cut.start()], cut[0]
        if not _COMMAND.search(data):
            return self._note_text(data)
        self._touched = True
        self._asked = self._asked or bool(_COMMAND.search(_SILENT.sub(b" ", data)))
        self._recoloured = self._recoloured or bool(_PALETTE.search(data))
        position = 0
        for change in _MODES.finditer(data):
            for mode in change[1].split(b";"):
                if mode.lstrip(b"0") in _ALTERNATE_SCREENS:
                    self._note_text(data[position : change.start()])
                    position = change.end()
                    self._switch(mode.lstrip(b"0"), on=change[2] == b"h")
        self._note_text(data[position:])

    def undo(self) -> bytes:
        """What brings the screen back to its defaults; nothing after plain text."""
        if not (self._touched or self.may_reply):
            return b""
        parts = [_END_COMMAND] if self.may_reply else []
        if self._alternate:
            # Only if it is showing: leaving it also moves the cursor. It has its own key modes.
            parts += [_PLAIN_KEYS, b"\x1b[?%bl" % self._alternate]
            self._switch(self._alternate, on=False)
        if self._recoloured:
            parts.append(_OWN_PALETTE)
        return b"".join((*parts, _DEFAULTS))

    def around_question(self) -> tuple[bytes, bytes]:
        """The bytes to write before and after a question, so that the program can't disguise it."""
        if not (self._touched or self.may_reply):
            return b"", b""
        before = _LEGIBLE + (_OWN_PALETTE if self._recoloured else b"")
        if not self.may_reply:
            return before, b""
        # Plain keys, then the program's key mode again.
        return _END_COMMAND + before + b"\x1b[>0u", b"\x1b[<u"

    def _note_text(self, data: bytes) -> None:
        if text := _SILENT.sub(b"", data[-_LONGEST:]).rstrip(b"\r"):
            self.mid_line = not text.endswith(b"\n")

    def _switch(self, mode: bytes, *, on: bool) -> None:
        if on and not self._alternate:
            self._alternate, self._mid_line_below = mode, self.mid_line
        elif not on and self._alternate:
            self._alternate, self.mid_line = b"", self._mid_line_below


def in_foreground(descriptor: int) -> bool:
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # Not the controlling terminal, so job control doesn't apply.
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
    """The environment variables that name the terminal's type."""
    found = {name: os.environ[name] for name in ("TERM", "COLORTERM") if os.environ.get(name)}
    if name := found.get("TERM"):
        private = (os.environ.get("TERMINFO", ""), os.path.expanduser("~/.terminfo"))
        if _described(name, private) and not _described(name, _SYSTEM_TERMINFO):
            found["TERM"] = "xterm-256color"  # Its terminfo file is private, and invisible inside.
    return found


def _described(name: str, folders: tuple[str, ...]) -> bool:
    return any(os.path.exists(f"{folder}/{name[0]}/{name}") for folder in folders)


class Terminal:
    """Guards whichever of stdout and stderr is a terminal while a program writes there.

    With `raw`, each key goes to the program as it is pressed.
    """

    def __init__(self, stderr: Stderr, *, raw: bool) -> None:
        self._stderr = stderr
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
            self._stderr.say(text)

    def resume(self) -> None:
        """Set raw mode, as is needed again after a stop, when the user's shell resets the modes."""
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
                    self._stderr.mid_line = self._screen.mid_line and 2 in self._outputs
                yield
                return
        yield  # A pipe may stay full for good, and that must not keep us from asking.

    @contextmanager
    def borrowed(self) -> Iterator[bool]:
        """Pause the program's output and input for a question. Gives whether it is full-screen."""
        with self._display, self.keys, _never_stopped():
            before, after = self._screen.around_question()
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
        """Print a message, or postpone it if a full-screen program would wipe it."""
        with self._display, self._lock:
            if self._screen.taken_over:
                self._postponed.append(text)
            else:
                self._stderr.say(text, newline="\r\n" if self._found else "\n")

    def _clean_up(self) -> None:
        if not (undo := self._screen.undo()):
            return
        output = self._outputs[0]
        self._stderr.mid_line = self._screen.mid_line and 2 in self._outputs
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
    heard, deadline = b"", time.monotonic() + _DISCARD_TIME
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
