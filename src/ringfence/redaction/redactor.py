"""What to mask, applied to streams, text and structured data."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ringfence.redaction.stream import Finder, Stream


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
            from ringfence.redaction.declared import Declared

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
