"""Ten times the usual jobs, files, output and rules, against the usual.

Memory is the peak of what the caller allocates. Each case does its work and checks the outcome.
"""

import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import ringfence
from benchmarks.timing import KIB, Row, Timing, paced
from benchmarks.trees import project

TARGET = 12.0  # Work that is all linear takes ten times as long, give or take the noise.

_serial = itertools.count()


def rows() -> Iterator[Row]:
    with project(1000) as folder:
        for what, usual, case in (
            ("jobs", 60, _jobs),  # Enough that the few spares made beforehand count for little.
            ("files in and out", 100, _files),
            ("files changed", 100, _changes),
            ("MiB of output", 2, _output),
            ("allow_hosts", 100, _hosts),
            ("paths in hide", 100, partial(_hidden, folder)),
            ("deny_patterns", 100, _patterns),
            ("allow_commands", 100, _commands),
        ):
            sizes = {f"{size:,}": partial(case, size) for size in (10 * usual, usual)}
            title = f"{10 * usual:,} {what}"
            yield Row(f"{title}: time", paced(sizes, rounds=3), TARGET)
            yield Row(f"{title}: memory", [_peak(*each) for each in sizes.items()], TARGET, KIB)


def _peak(name: str, call: Callable[[], None]) -> Timing:
    tracemalloc.start()
    try:
        call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return Timing(name, peak, [peak])


def _names(count: int) -> list[str]:
    """New ones each time, so that no cache hides what a policy costs."""
    batch = next(_serial)
    return [f"n{batch}x{number}" for number in range(count)]


def _jobs(count: int) -> None:
    for result in ringfence.run_many({"code": f"print({number})"} for number in range(count)):
        result.check()


def _files(count: int) -> None:
    files = {f"{number % 10}/{number}.txt": b"text\n" for number in range(count)}
    _expect(ringfence.run(["true"], files=files, collect=["**/*.txt"]).files == files)


def _changes(count: int) -> None:
    with project(0) as folder, ringfence.Sandbox(workspace=folder) as box:
        box.run(f"for n in $(seq {count}); do echo $n > $n.txt; done").check()
        _expect(box.diff().count("new file") == len(box.commit()) == count)


def _output(mebibytes: int) -> None:
    line = f"yes 'a line of output' | head -c {mebibytes << 20}"
    _expect(len(ringfence.run(line, output=None, redact=True).stdout) == mebibytes << 20)


def _hosts(count: int) -> None:
    hosts = [f"{name}.example.com" for name in _names(count)]
    # An allowed name resolves inside, with no look-up on the host.
    ringfence.run(["getent", "ahostsv4", hosts[-1]], allow_hosts=hosts).check()


def _hidden(folder: Path, count: int) -> None:
    paths = sorted(folder.rglob("*.txt"))[:count]
    paths[0].touch()  # That makes it a new blueprint.
    result = ringfence.run(["cat", paths[-1]], workspace=folder, hide=paths)
    _expect(paths[-1].read_text() not in result.stdout)


def _patterns(count: int) -> None:
    names = _names(count)
    _judge(f"echo {names[-1]}", deny_patterns=[rf"\b{name}\b" for name in names])


def _commands(count: int) -> None:
    _judge("id", allow_commands=[*_names(count), "ls"])


def _judge(refused: str, **rules: object) -> None:
    with ringfence.Sandbox(**rules) as box:
        for _ in range(5):
            box.run("ls; ls -l").check()
        try:
            box.run(refused)
        except ringfence.Denied:
            return
    _expect(False)


def _expect(is_right: bool) -> None:
    if not is_right:
        raise RuntimeError("the outcome was wrong")
