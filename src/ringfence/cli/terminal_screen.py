"""What a program's output has done to the screen, and the bytes that undo it. No I/O."""

import re

# Whatever can start a command to a terminal: ESC, ENQ, shift-out, and the C1 set in UTF-8.
_COMMAND = re.compile(rb"[\x1b\x05\x0e]|\xc2[\x80-\x9f]")
# Those that are known to get no reply: colours, movement, erasing, and the everyday modes.
_SILENT = re.compile(
    rb"\x1b(?:\[[0-9;:]*[@A-HJ-MPSTXdfmr]|\[\?(?:1|7|12|25|47|1047|1049|2004)[hl]|\(B|[78=>M])"
)
_MODES = re.compile(rb"(?:\x1b\[|\xc2\x9b)\?([0-9;]+)([hl])")
_PALETTE = re.compile(rb"\x1b\](?:4;\d+|1[0-2]);[^?]")
_UNFINISHED = re.compile(rb"(?:\x1b(?:\(|\][0-9;]*|\[[0-?]*)?|\xc2(?:\x9b[0-?]*)?)\Z")
_LONGEST = 256  # of a command that is followed from one chunk into the next
_ALTERNATE_SCREENS = (b"47", b"1047", b"1049")

_END_COMMAND = b"\x18\x1b\\"  # One that was cut short would swallow all that follows.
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
    """Follows the bytes that go to a terminal."""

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

    def interlude(self) -> tuple[bytes, bytes]:
        """What goes before and after a question of ours, so that the program can't disguise it."""
        if not (self._touched or self.may_reply):
            return b"", b""
        before = _LEGIBLE + (_OWN_PALETTE if self._recoloured else b"")
        if not self.may_reply:
            return before, b""
        return _END_COMMAND + before + b"\x1b[>0u", b"\x1b[<u"  # Plain keys, then its own again.

    def _note_text(self, data: bytes) -> None:
        if text := _SILENT.sub(b"", data[-_LONGEST:]).rstrip(b"\r"):
            self.mid_line = not text.endswith(b"\n")

    def _switch(self, mode: bytes, *, on: bool) -> None:
        if on and not self._alternate:
            self._alternate, self._mid_line_below = mode, self.mid_line
        elif not on and self._alternate:
            self._alternate, self.mid_line = b"", self._mid_line_below
