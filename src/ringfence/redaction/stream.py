"""Turns matches into markers, releasing each byte as soon as it is known to be safe."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

CONTEXT = 256
"""Bytes already released that a finder can still look back on."""


class Match(NamedTuple):
    start: int
    end: int
    name: str
    rest: re.Pattern[bytes] | None = None
    """A run of characters that belongs to the match too, however long it goes on."""


Finder: TypeAlias = Callable[[bytes, int, bool], tuple[list[Match], int]]
"""Given data, an offset and whether the data is complete: every match from that offset on,
overlapping ones too, and the first place where more data could still make or change one."""


class Stream:
    """Masks one stream. Overlapping matches share the marker of the first."""

    def __init__(self, finders: Sequence[Finder]) -> None:
        self._finders = finders
        self._data = b""
        self._settled = 0  # Each match that starts before here has been dealt with.
        self._masked = 0  # The last marker stands for all up to here.
        self._open: set[re.Pattern[bytes]] = set()  # Runs that reached the end of the data.

    def feed(self, data: bytes) -> bytes:
        """Take the next piece, and return what can be shown now."""
        return self._advance(data, final=False) if self._finders else data

    def flush(self, data: bytes = b"") -> bytes:
        """End the stream, and return all that is left to show."""
        if not self._finders:
            return data
        shown = self._advance(data, final=True)
        self._data, self._settled, self._masked, self._open = b"", 0, 0, set()
        return shown

    def _advance(self, piece: bytes, *, final: bool) -> bytes:
        data = self._data + piece
        # Remembering where each run ends keeps tokens nested in tokens from costing a scan each.
        runs = {rest: _run_end(rest, data, len(self._data)) for rest in self._open}
        masked = max([self._masked, *runs.values()])
        matches, safe = [], len(data)
        for find in self._finders:
            found, undecided = find(data, self._settled, final)
            matches += found
            safe = min(safe, undecided)

        shown = []
        for start, end, name, rest in sorted(matches, key=lambda m: (m.start, -m.end, m.name)):
            if start >= safe:
                break
            if rest:
                if runs.get(rest, -1) < end:
                    runs[rest] = _run_end(rest, data, end)
                end = runs[rest]
            if start >= masked:
                shown += [data[max(masked, self._settled) : start], _marker(name)]
            masked = max(masked, end)
        shown.append(data[max(masked, self._settled) : safe])

        dropped = max(0, safe - CONTEXT)
        self._data, self._settled, self._masked = data[dropped:], safe - dropped, masked - dropped
        self._open = {rest for rest, end in runs.items() if end == len(data)}
        return b"".join(shown)


def _run_end(run: re.Pattern[bytes], data: bytes, start: int) -> int:
    found = run.match(data, start)
    return found.end() if found else start


def _marker(name: str) -> bytes:
    return f"[REDACTED:{name}]".encode(errors="replace")
