"""The data behind a table or a chart, in the shape that E2B's clients read.

The host sends this file's text to the interpreter, so it imports nothing.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TABLE, CHART = "application/vnd.e2b.data+json", "application/vnd.e2b.chart+json"
MAX_VALUES = 100_000  # With more, only the picture or the HTML is shown.


def extract(thing: Any) -> dict[str, Any]:
    if is_a(thing, "DataFrame") and hasattr(thing, "isna") and thing.size <= MAX_VALUES:
        return {TABLE: {str(name): column(values) for name, values in thing.items()}}
    if is_a(thing, "Figure") and hasattr(thing, "savefig"):
        charts = [chart(axes) for axes in thing.axes if axes.get_label() != "<colorbar>"]
        if len(charts) > 1:
            return {CHART: {"type": "superchart", "title": heading(thing), "elements": charts}}
        return {CHART: charts[0]} if charts else {}
    return {}


def is_a(thing: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def column(values: Any) -> list[object]:
    return [None if absent else plain(each) for each, absent in zip(values, values.isna())]  # noqa: B905


def plain(value: Any) -> object:
    """As JSON can hold it."""
    if is_a(value, "datetime64"):
        return str(value)
    if is_a(value, "generic"):
        value = value.item()
    if isinstance(value, float):
        return value if value - value == 0 else None
    if value is None or isinstance(value, (int, str)):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def heading(figure: Any) -> str | None:
    return figure._suptitle.get_text() if figure._suptitle else None


def chart(axes: Any) -> dict[str, Any]:
    kind, elements = series(axes)
    found = {"type": kind, "title": axes.get_title() or heading(axes.figure), "elements": elements}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        label = axis.get_label_text()
        has_unit = label.endswith(")") and "(" in label
        found[f"{name}_label"] = label or None
        found[f"{name}_unit"] = label[:-1].rpartition("(")[2] if has_unit else None
        found[f"{name}_scale"] = scale(axis)
        found[f"{name}_ticks"] = positions(axis, axis.get_majorticklocs())
        found[f"{name}_tick_labels"] = [text.get_text() for text in axis.get_majorticklabels()]
    return found


def scale(axis: Any) -> str:
    if is_a(axis.get_major_formatter(), "StrCategoryFormatter"):
        return "categorical"
    return "datetime" if is_a(axis.get_major_locator(), "DateLocator") else str(axis.get_scale())


def positions(axis: Any, numbers: Any) -> list[object]:
    if scale(axis) == "datetime":
        numbers = __import__("matplotlib.dates").dates.num2date(numbers)
    return [plain(number) for number in numbers]


def series(axes: Any) -> tuple[str, list[dict[str, Any]]]:
    groups = [each for each in axes.containers if is_a(each, "BarContainer")]
    if groups:
        return "bar", [bar for n, group in enumerate(groups) for bar in bars(axes, group, n)]
    wedges = [each for each in axes.patches if is_a(each, "Wedge")]
    if wedges:
        return "pie", [
            {"label": w.get_label(), "angle": plain(abs(w.theta2 - w.theta1)), "radius": plain(w.r)}
            for w in wedges
        ]
    dots = [(each, each.get_offsets()) for each in axes.collections if is_a(each, "PathCollection")]
    # A box plot is lines too, but none is a series or has a name like `_child0`.
    lines = [
        (line, line.get_xydata())
        for line in axes.lines
        if line.get_label() != "_nolegend_" and line.get_transform() == axes.transData
    ]
    kind, stem, drawn = ("scatter", "Group", dots) if dots else ("line", "Line", lines)
    if not drawn or sum(len(xy) for _, xy in drawn) > MAX_VALUES:
        return "unknown", []
    return kind, [
        {"label": name_of(artist, f"{stem} {n}"), "points": points(axes, xy)}
        for n, (artist, xy) in enumerate(drawn)
    ]


def points(axes: Any, xy: Any) -> list[tuple[object, object]]:
    return list(zip(positions(axes.xaxis, xy[:, 0]), positions(axes.yaxis, xy[:, 1])))  # noqa: B905


def bars(axes: Any, group: Any, number: int) -> list[dict[str, Any]]:
    side = int(group.orientation == "horizontal")
    axis = axes.yaxis if side else axes.xaxis
    ticks = dict(zip(axis.get_majorticklocs(), axis.get_majorticklabels()))  # noqa: B905
    found = []
    for bar, value in zip(group, group.datavalues):  # noqa: B905
        middle = bar.get_center()[side]
        # Bars that stand side by side share a tick, but a histogram has few ticks for many bars.
        if len(ticks) == len(group):
            label = ticks[min(ticks, key=lambda tick: abs(tick - middle))].get_text()
        else:
            label = f"{middle:g}"
        found.append(
            {"label": label, "group": name_of(group, f"Group {number}"), "value": plain(value)}
        )
    return found


def name_of(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label
