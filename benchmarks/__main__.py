"""Measure the named groups, or all of them, and print each ratio beside its target."""

import argparse
import importlib
import os
import pkgutil
import platform
import sys

from benchmarks import groups
from benchmarks.timing import Row, Skipped


def main() -> int:
    known = [module.name for module in pkgutil.iter_modules(groups.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    names = parser.parse_args().names or known
    for name in names:
        if name not in known:
            parser.error(f"no group is called {name!r}; choose from {', '.join(known)}")

    cores = len(os.sched_getaffinity(0))
    print(f"{platform.platform()}, {cores} cores, Python {platform.python_version()}")
    print("Times are in ms. The score is the mean when sustained and the median when paced.")
    missed = 0
    for name in names:
        try:
            for row in importlib.import_module(f"{groups.__name__}.{name}").rows():
                show(row)
                missed += not row.met
        except Skipped as why:
            print(f"\n{name}: skipped; {why}")
    return 1 if missed else 0


def show(row: Row) -> None:
    print(f"\n{row.title:<42}{'score':>9}{'median':>9}{'p99':>9}{'calls':>7}")
    for timing in row.timings:
        figures = "".join(f"{s * 1000:9.2f}" for s in (timing.score, timing.median, timing.p99))
        print(f"  {timing.name:<40}{figures}{len(timing.samples):7}")
    verdict = "met" if row.met else "MISSED"
    target = "no target" if row.target is None else f"target {row.target:g}x: {verdict}"
    print(f"  {row.ratio:.3f}x {row.rival.name}; {target}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
