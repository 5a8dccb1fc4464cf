"""Draws rows as pairs of bars, in an SVG with no background."""

from html import escape

from benchmarks.timing import MS, TIMES, Row, Timing

# Each has a contrast of 4:1 on white and on near-black, as an image can't ask which it is on.
_OURS, _INK = "#2f7de1", "#747d88"
_WIDTH, _BARS_AT, _LONGEST = 780, 290, 280
_TOP, _PITCH, _BAR = 34, 46, 14


def suits(row: Row) -> bool:
    """Only a race: a time that is meant to beat its rival's."""
    return row.unit == MS and row.rival is not None and row.target is not None and row.target <= 1


def draw(rows: list[Row]) -> str:
    height = _TOP + _PITCH * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" fill="{_INK}" font-size="13" '
        'font-family="system-ui, Segoe UI, Helvetica, Arial, sans-serif">',
        "<title>ringfence's time beside the fastest alternative's</title>",
        f'<text x="{_BARS_AT}" y="16">Time: shorter is better. Each pair has its own scale.</text>',
    ]
    for index, row in enumerate(rows):
        top, ours, rival = _TOP + _PITCH * index, row.timings[0], row.rival
        longest = max(ours.score, rival.score)
        parts += [
            f'<text x="{_BARS_AT - 12}" y="{top + _BAR + 5}" text-anchor="end">'
            f"{escape(row.title)}</text>",
            _bar(ours, longest, top, ratio=row.figure),
            _bar(rival, longest, top + _BAR + 3),
        ]
    return "\n".join([*parts, "</svg>\n"])


def _bar(timing: Timing, longest: float, top: int, ratio: float | None = None) -> str:
    """Ours is the one with a `ratio`."""
    style = f' fill="{_OURS}" font-weight="600"' if ratio else ""
    note = f", {ratio:.2f}{TIMES}" if ratio else ""
    length, seconds = _LONGEST * timing.score / longest, timing.score
    time = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.{int(seconds < 0.1)}f} ms"
    return (
        f'<g{style}><rect x="{_BARS_AT}" y="{top}" width="{length:.1f}" height="{_BAR}" rx="2" '
        f'opacity="{1 if ratio else 0.45}"/><text x="{_BARS_AT + length + 7:.1f}" '
        f'y="{top + _BAR - 2}">{escape(timing.name)} {time}{note}</text></g>'
    )
