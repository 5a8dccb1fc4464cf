"""Removes the escape sequences that set or read the clipboard from a program's output. No I/O.

The start of an OSC or DCS string is held back until its kind is known. No write therefore ends in
half an introducer that later bytes, or those of the other stream, could complete. The passthrough
sequences of tmux and screen are removed too, since they can carry a clipboard sequence in pieces.
"""

import re
from typing import Literal

_LONGEST = 256  # bytes; a string whose kind is still unknown after these is dropped
_CLIPBOARD = (b"52", b"5522", b"7721")  # OSC numbers: xterm's, kitty's and mintty's
_ITERM = (b"50;copy", b"50;endcopy", b"1337;copy", b"1337;endcopy")
_PASSTHROUGH = (b"tmux;", b"@kitty-")  # The second is kitty's remote control.
_WRAPS_AT = 1 << 16  # In a terminal's integer, a larger number may overflow to 52.

# ESC that may lead to `]` or `P`, or the C1 form of either where it is no part of a character.
_CANDIDATE = re.compile(
    rb"[\x1b\x90\x9d](?:"
    rb"(?<=\x1b)(?<!\x1b\x1b)(?!\\)\x1b*+(?![\x20-\x4f\x51-\x5b\x5e-\x7e])"
    rb"|(?<!\x1b)(?<![\xc3-\xf4].)(?<![\xe0-\xf4][\x80-\xbf].)(?<![\xf0-\xf4][\x80-\xbf]{2}.))"
)
# Terminals skip most controls within a sequence, and some skip all that is not ASCII.
_SKIPPED = bytes([*range(0x20), *range(0x7F, 0x100)])
_INTRODUCER = re.compile(rb"\x1b+[^\x18\x1a\x1b\x20-\x7e\x90\x9d]*([]P]?)|\xc2?([\x90\x9d])")
_OSC_TEXT = re.compile(rb"[^\x07\x18\x1a\x1b\x90\x9c\x9d]*")
_DCS_TEXT = re.compile(rb"[^\x18\x1a\x1b\x90\x9d]*")
_TERMINATOR = re.compile(rb"[\x07\x18\x1a\x9c]|\x1b\\")
_OSC_REST = re.compile(rb"[^\x07\x18\x1a\x1b\x9c]*+([\x07\x18\x1a\x9c]|\x1b\\|(?=\x1b.))?", re.S)
_DCS_REST = re.compile(rb"(?:[^\x18\x1a\x1b\x9c]++|\x1b[^\\])*+([\x18\x1a\x9c]|\x1b\\)?")
_HALF_A_CHARACTER = re.compile(
    rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z"
)

_Verdict = Literal["keep", "drop", "wait"]


class ClipboardFilter:
    """Filters one stream, which may arrive split at any byte."""

    def __init__(self) -> None:
        self._held = b""
        self._dropping: re.Pattern[bytes] | None = None  # matches the rest of a dropped string

    def feed(self, data: bytes) -> bytes:
        """Take more output, and return the bytes that are safe to write."""
        data, self._held, at = self._held + data, b"", 0
        kept: list[bytes] = []
        while True:
            if self._dropping and (rest := self._dropping.match(data)):
                data = data[rest.end() :]
                if rest[1] is None:
                    self._held = data  # At most an ESC, which may start the terminator.
                    return b"".join(kept)
                self._dropping = None
            if not (found := _CANDIDATE.search(data, at)):
                half = _HALF_A_CHARACTER.search(data, max(0, len(data) - 3))
                start = half.start() if half else len(data)
                break
            start = found.start()
            start -= data[start] != 0x1B and data[start - 1 : start] == b"\xc2"
            verdict, length = self._judge(data[start : start + _LONGEST])
            if verdict == "wait":
                break
            if verdict == "keep":
                at = start + length
            else:
                kept.append(data[:start])
                data, at = data[start + length :], 0
        self._held = data[start:]
        return b"".join([*kept, data[:start]])

    def finish(self) -> bytes:
        """What was held back when the stream ended, if that is not the start of a string."""
        held, self._held = self._held, b""
        return b"" if self._dropping or _CANDIDATE.search(held) else held

    def _judge(self, head: bytes) -> tuple[_Verdict, int]:
        """The verdict on the sequence that starts `head`, and how many bytes it applies to."""
        introducer = _INTRODUCER.match(head)
        assert introducer
        kind, end = introducer[1] or introducer[2], introducer.end()
        is_full = len(head) == _LONGEST
        if not kind:
            if end == len(head):
                return ("drop", 1) if is_full else ("wait", 0)
            # An escape that another introducer cuts short would join with what follows a dropped
            # string.
            is_cut_short = head[end] in b"\x1b\x90\x9d" or head.startswith(b"\x1b\x1b")
            return ("drop", 1) if is_cut_short else ("keep", end)
        is_osc = kind in b"]\x9d"
        body = (_OSC_TEXT if is_osc else _DCS_TEXT).match(head, end)
        assert body
        text, after = body[0].translate(None, _SKIPPED).lower(), head[body.end() :]
        is_whole = bool(_TERMINATOR.match(after))
        verdict = _judge_osc(text, is_whole) if is_osc else _judge_dcs(text)
        if verdict == "keep" or (verdict == "wait" and after in (b"", b"\x1b") and not is_full):
            return verdict, end
        self._dropping = _OSC_REST if is_osc else _DCS_REST
        return "drop", end


def _judge_osc(text: bytes, is_whole: bool) -> _Verdict:
    text = text.replace(b" ", b"").lstrip(b"+-0")
    rest = text.lstrip(b"0123456789")
    number = text.removesuffix(rest)
    if not rest and not is_whole:
        return "wait"
    if number in _CLIPBOARD or int(number or 0) >= _WRAPS_AT or text.startswith(_ITERM):
        return "drop"
    return "wait" if any(each.startswith(text) for each in _CLIPBOARD + _ITERM) else "keep"


def _judge_dcs(text: bytes) -> _Verdict:
    """screen's passthrough holds only another sequence, so its text is empty and never kept."""
    text = text.lstrip(b"0123456789;")
    if text.startswith(_PASSTHROUGH):
        return "drop"
    return "wait" if any(each.startswith(text) for each in _PASSTHROUGH) else "keep"
