"""Measure the named groups, or all of them, and print each figure beside its target."""

import argparse
import importlib
import os
import pkgutil
import platform
import sys
from pathlib import Path

from benchmarks import chart, groups
from benchmarks.timing import TIMES, Row, Skipped

# `crowd` is last, as the kernel goes on taking its sandboxes apart for a while.
HEADLINE = ["command", "code", "humaneval", "cold", "growth", "crowd"]
CHARTED = ("command", "code", "humaneval", "cold")


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(groups.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument(
        "--chart",
        type=Path,
        metavar="FILE",
        help=f"draw an SVG chart; with no NAME, measure only {', '.join(HEADLINE)}",
    )
    given = parser.parse_args()
    names = given.names or (HEADLINE if given.chart else known)
    for name in names:
        if name not in known:
            parser.error(f"no group is called {name!r}; choose from {', '.join(known)}")
    if given.chart and not given.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {given.chart.parent}")

    cores = len(os.sched_getaffinity(0))
    print(f"{platform.platform()}, {cores} cores, Python {platform.python_version()}")
    print("The score is the mean when sustained, and otherwise the median.")
    measured = [(name, row) for name in names for row in measure(name)]
    print("\n" + table([row for _, row in measured if row.target is not None]))
    if given.chart:
        rows = [row for name, row in measured if name in CHARTED and chart.suits(row)]
        if not rows:
            sys.exit(f"nothing to draw; measure one of {', '.join(CHARTED)}")
        given.chart.write_text(chart.draw(rows), encoding="utf-8")
    return 0 if all(row.met for _, row in measured) else 1


def measure(name: str) -> list[Row]:
    rows = []
    try:
        for row in importlib.import_module(f"{groups.__name__}.{name}").rows():
            show(row)
            rows.append(row)
    except Skipped as why:
        print(f"\n{name}: skipped; {why}")
    return rows


def show(row: Row) -> None:
    heading = f"{row.title} ({row.unit.name})"
    print(f"\n{heading:<62}{'score':>9}{'median':>9}{'p99':>9}{'count':>7}")
    for timing in row.timings:
        figures = (timing.score, timing.median, timing.p99)
        columns = "".join(f"{figure * row.unit.scale:9.2f}" for figure in figures)
        print(f"  {timing.name:<60}{columns}{len(timing.samples):7}")
    verdict = "met" if row.met else "MISSED"
    target = "no target" if row.target is None else f"target {_said(row, row.target)}: {verdict}"
    against = f" {row.rival.name}" if row.rival else ""
    print(f"  {_said(row, row.figure)}{against}; {target}", flush=True)


def table(rows: list[Row]) -> str:
    """In Markdown, with a miss in bold."""
    lines = ["| | Median | p99 | Against | Result | Target |", "|---" * 6 + "|"]
    for row in rows:
        ours, bold = row.timings[0], "" if row.met else "**"
        cells = [
            row.title,
            _amount(row, ours.median),
            _amount(row, ours.p99) if len(ours.samples) > 1 else "",
            f"{row.rival.name}, {_amount(row, row.rival.median)}" if row.rival else "",
            f"{bold}{_said(row, row.figure)}{bold}",
            _said(row, row.target),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _amount(row: Row, measured: float) -> str:
    return f"{_rounded(measured * row.unit.scale)} {row.unit.name}"


def _said(row: Row, figure: float) -> str:
    return f"{_rounded(figure)}{TIMES}" if row.rival else f"{_rounded(figure)} {row.unit.name}"


def _rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"


if __name__ == "__main__":
    sys.exit(main())
