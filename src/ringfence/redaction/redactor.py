"""Masks declared secrets and known token formats in streams, text and structured data."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ringfence.redaction import spellings
from ringfence.redaction.stream import Finder, Match, Stream

# Encoders wrap at 60, 64 or 76 columns. Any other line, or a SHA-256 digest, ends for good, so
# it is never held back in case a value goes on below it.
_FULL_LINE = rb"(?<=[\w+/-]{60}%b)(?<![0-9a-f]{61}%b)"
_WRAP = re.compile(rb"\n(?:%b|%b)" % (_FULL_LINE % (b"\n", b"\n"), _FULL_LINE % (b"\r\n", b"\r\n")))
_HALF_WRAP = re.compile(_FULL_LINE % (b"\r", b"\r"))


class Declared:
    def __init__(self, secrets: Mapping[str, bytes]) -> None:
        self._inline: dict[bytes, str] = {}
        self._wrappable: dict[bytes, str] = {}
        for name, given in secrets.items():
            value = given.strip() or given  # A value read from a file tends to end in a newline.
            self._inline |= dict.fromkeys(spellings.inline(value), name)
            self._wrappable |= dict.fromkeys(spellings.wrappable(value), name)

    def find(self, data: bytes, start: int, final: bool) -> tuple[list[Match], int]:
        matches, undecided = _search(self._inline, data, start)
        lines = _Unwrapped(data, start)
        wrapped, unsure = _search(self._wrappable, lines.text, 0)
        matches += [Match(lines.at(m.start), lines.at(m.end - 1) + 1, m.name) for m in wrapped]
        if unsure < len(lines.text):
            undecided = min(undecided, lines.at(unsure))
        return matches, len(data) if final else undecided


class _Unwrapped:
    """Data from `start` on, without the line breaks that an encoder may have put in."""

    def __init__(self, data: bytes, start: int) -> None:
        pieces = []
        self._offsets, self._origins = [0], [start]
        for wrap in _WRAP.finditer(data, start):
            pieces.append(data[self._origins[-1] : wrap.start()].removesuffix(b"\r"))
            self._offsets.append(self._offsets[-1] + len(pieces[-1]))
            self._origins.append(wrap.end())
        end = len(data) - bool(_HALF_WRAP.match(data, len(data)))
        self.text = b"".join((*pieces, data[self._origins[-1] : end]))

    def at(self, offset: int) -> int:
        """Where a byte of `text` lies in the data."""
        piece = bisect_right(self._offsets, offset) - 1
        return self._origins[piece] + offset - self._offsets[piece]


def _search(names: Mapping[bytes, str], data: bytes, start: int) -> tuple[list[Match], int]:
    """Each spelling found in the data, and the start of the first match that the data's end cuts
    short.
    """
    matches, cut = [], len(data)
    for spelling, name in names.items():
        at = start - 1
        while (at := data.find(spelling, at + 1)) >= 0:
            matches.append(Match(at, at + len(spelling), name))
        at = max(start - 1, len(data) - len(spelling))
        while (at := data.find(spelling[0], at + 1, cut)) >= 0:
            if spelling.startswith(data[at:]):
                cut = at
    return matches, cut


class Redactor:
    """Masks `secrets` (name to value) and, with `patterns`, common keys and tokens."""

    def __init__(self, secrets: Mapping[str, str], *, patterns: bool) -> None:
        self._secrets = {name: _encode(value) for name, value in secrets.items() if value}
        self._patterns = patterns

    @cached_property
    def _finders(self) -> list[Finder]:
        # Imported late, so that a sandbox with nothing to mask compiles no expression.
        finders: list[Finder] = []
        if self._secrets:
            finders.append(Declared(self._secrets).find)
        if self._patterns:
            from ringfence.redaction import tokens

            finders.append(tokens.find)
        return finders

    def stream(self) -> Stream:
        """A filter for one stream of bytes."""
        return Stream(self._finders)

    def text(self, text: str) -> str:
        data = _encode(text)
        masked = self._bytes(data)
        return text if masked == data else masked.decode(errors="surrogateescape")

    def value(self, value: Any) -> Any:
        """A copy of JSON-like data with its strings, bytes and keys masked."""
        if not self._finders:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, (bytes, bytearray)):
            return self._bytes(bytes(value))
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.value, value))
        if isinstance(value, tuple):
            return tuple(map(self.value, value))
        return value

    def _bytes(self, data: bytes) -> bytes:
        return self.stream().flush(data)


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # JSON can hold any lone surrogate.
        return text.encode(errors="surrogatepass")
