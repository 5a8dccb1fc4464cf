"""The hunks of a unified diff, in time that hostile text can't make quadratic."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher

_CONTEXT = 3
_SMALL = 10_000  # pairs of lines that difflib may compare at once
_ROUNDS = 6

_Gap = tuple[int, int, int, int]  # old[a:b] becomes new[c:d]


def hunks(before: str, after: str) -> Iterator[str]:
    old, new = _lines(before), _lines(after)
    groups: list[list[_Gap]] = []
    for gap in _gaps(old, new, (0, len(old), 0, len(new)), _ROUNDS):
        if groups and gap[0] - groups[-1][-1][1] <= 2 * _CONTEXT:
            groups[-1].append(gap)
        else:
            groups.append([gap])
    for group in groups:
        first, last = group[0], group[-1]
        lead, trail = min(_CONTEXT, first[0]), min(_CONTEXT, len(old) - last[1])
        at = first[0] - lead
        yield f"@@ -{_span(at, last[1] + trail)} +{_span(first[2] - lead, last[3] + trail)} @@\n"
        for a, b, c, d in group:
            yield _marked(" ", old[at:a]) + _marked("-", old[a:b]) + _marked("+", new[c:d])
            at = b
        yield _marked(" ", old[at : at + trail])


def _gaps(old: list[str], new: list[str], gap: _Gap, rounds: int) -> Iterator[_Gap]:
    a, b, c, d = gap
    while a < b and c < d and old[a] == new[c]:
        a, c = a + 1, c + 1
    while a < b and c < d and old[b - 1] == new[d - 1]:
        b, d = b - 1, d - 1
    if a == b and c == d:
        return
    if 0 < (b - a) * (d - c) <= _SMALL:
        for tag, i, j, k, m in SequenceMatcher(None, old[a:b], new[c:d]).get_opcodes():
            if tag != "equal":
                yield a + i, a + j, c + k, c + m
    elif rounds and a < b and c < d and (anchors := _anchors(old[a:b], new[c:d])):
        i, k = a, c
        for j, m in [*anchors, (b - a, d - c)]:
            yield from _gaps(old, new, (i, a + j, k, c + m), rounds - 1)
            i, k = a + j + 1, c + m + 1
    else:
        yield a, b, c, d


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest run of lines that each side has once, and in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: at for at, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    pairs = [(at, places[line]) for at, line in enumerate(old) if line in places]
    ends: list[int] = []
    lengths = []
    for _, place in pairs:
        length = bisect_left(ends, place)
        ends[length : length + 1] = [place]
        lengths.append(length)
    run: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(run) - 1:
            run.append(pair)
    return run[::-1]


def _lines(text: str) -> list[str]:
    *whole, rest = text.split("\n")  # Not splitlines, which knows more line ends than git does.
    lines = [f"{line}\n" for line in whole]
    return [*lines, f"{rest}\n\\ No newline at end of file\n"] if rest else lines


def _span(start: int, end: int) -> str:
    return f"{end}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> str:
    return mark + mark.join(lines) if lines else ""
