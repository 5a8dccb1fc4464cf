"""Turns any value into plain JSON data of bounded size, with no secrets in it."""

import math
import os
from collections.abc import Mapping
from itertools import islice
from json.encoder import encode_basestring_ascii as quoted

from ringfence.audit import commands, passwords
from ringfence.redaction import Redactor

CUT = "[CUT]"
_WORDS = (str, bytes, os.PathLike)
_DEEPEST = 16
_ITEM = 8  # Bytes that an item takes besides its text: quotes, separators, a short word.
_LOOKAHEAD = 4096  # Characters past a cut that are read, to know a secret that spans it.


class Scrubber:
    """Makes the fields of one record, and notes which of them had to be changed."""

    __slots__ = ("_code", "_field", "_left", "capped", "found", "redacted", "redactor")

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self.redacted: dict[str, None] = {}
        self.capped: dict[str, None] = {}
        self.found: dict[str, str] = {}
        """Values that were masked for their names, and may turn up again under others."""

    def field(self, name: str, value: object, size: int, *, code: bool = False) -> object:
        """The value, in about `size` bytes of JSON at the most."""
        self._field, self._left, self._code = name, size, code
        try:
            return self._value(value, 0)
        except Exception:  # The value's own methods can raise anything.
            return self._cut()

    def variables(self, name: str, variables: Mapping[str, str], size: int) -> object:
        kept = {}
        for key, value in variables.items():
            secret = passwords.is_secret_variable(str(key), str(value))
            kept[key] = self.mask(name, str(key), value) if secret else value
        return self.field(name, kept, size)

    def _value(self, value: object, depth: int) -> object:
        self._left -= _ITEM
        if isinstance(value, str):
            return self._text(value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, (int, float)):
            return self._number(value)
        if isinstance(value, (bytes, bytearray)):
            return self._text(value[: self._left + 2 * _LOOKAHEAD].decode(errors="surrogateescape"))
        if isinstance(value, os.PathLike):
            return self._text(os.fsdecode(value))
        if depth >= _DEEPEST:
            return self._cut()
        if isinstance(value, Mapping):
            return self._table(value, depth + 1)
        if isinstance(value, (list, tuple, set, frozenset)):
            return self._list([*islice(value, max(self._left, 0) // _ITEM + 2)], depth + 1)
        # Its repr could hold anything, in any spelling.
        return self._text(f"<{type(value).__name__}>")

    def _list(self, items: list[object], depth: int) -> list[object]:
        """Any list may be a command's arguments."""
        words = [
            os.fsdecode(item)[: self._left + 2 * _LOOKAHEAD] if isinstance(item, _WORDS) else ""
            for item in items
        ]
        masked = commands.mask_arguments(words)
        kept: list[object] = []
        for index, item in enumerate(items):
            if self._left <= 0:
                kept.append(self._cut())
                break
            if index and passwords.is_secret_flag(words[index - 1]):
                item = self.mask(self._field, "flag", item)
            elif index in masked:
                item, self.redacted[self._field] = masked[index], None
            kept.append(self._value(item, depth))
        return kept

    def _table(self, table: Mapping[object, object], depth: int) -> dict[str, object]:
        kept: dict[str, object] = {}
        for key, item in table.items():
            if self._left <= 0:
                kept[CUT] = self._cut()
                break
            name = str(self._value(key, _DEEPEST))
            # A policy's tables hold hosts, but for `env`, which `variables` has masked.
            if not self._field.startswith("policy.") and passwords.is_secret_name(name):
                item = self.mask(self._field, name, item)
            kept[name] = self._value(item, depth)
        return kept

    def mask(self, field: str, name: str, value: object) -> object:
        """The replacement for a value whose name marks it as secret."""
        if value is None or isinstance(value, bool) or value is passwords.MARKER:
            return value
        if isinstance(value, str):
            self.found[name[:40]] = value
        self.redacted[field] = None
        return passwords.MARKER

    def _number(self, number: float) -> object:
        if isinstance(number, int) and number.bit_length() > 64:
            return self._text(str(number) if number.bit_length() < 4096 else "<int>")
        self._left -= 20
        return number if math.isfinite(number) else str(float(number))

    def _text(self, text: str) -> str:
        room = max(self._left, 0)
        whole = len(text) <= room + _LOOKAHEAD
        if whole:
            masked = self.redactor.text(text)
        else:
            # The stream is left unflushed, so it holds back whatever could be the start of a
            # secret.
            text = text[: room + _LOOKAHEAD]
            safe = self.redactor.stream().feed(text.encode(errors="replace"))
            masked = safe.decode(errors="replace")
        masked = commands.mask_text(masked, code=self._code)
        masked = passwords.mask_assignments(masked, code=self._code)
        if not masked.isascii():  # Strict readers of JSON refuse a lone surrogate.
            masked = masked.encode(errors="backslashreplace").decode()
        if whole and masked != text:
            self.redacted[self._field] = None
        while (size := len(quoted(masked)) - 2) > room:
            masked, whole = masked[: len(masked) * room // size], False
        self._left -= size
        return masked if whole else masked + self._cut()

    def _cut(self) -> str:
        self.capped[self._field] = None
        return CUT
