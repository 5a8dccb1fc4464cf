"""A large overlay workspace against a small one: opening it, and listing its changes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import Row, paced
from benchmarks.trees import LARGE, project
from ringfence import Sandbox

NAME = f"{LARGE:,} files"


def rows() -> Iterator[Row]:
    with project(LARGE) as large, project(1) as tiny, project(0) as empty:
        # The untimed first call of each is the one that opens it for the first time.
        opening = {NAME: partial(_open, large), "an empty workspace": partial(_open, empty)}
        yield Row("open, run true and close, paced", paced(opening, rounds=40), target=3.0)
        with Sandbox(workspace=large) as big, Sandbox(workspace=tiny) as small:
            for box in (big, small):
                box.run("echo more >> 0/0/0.txt").check()
            review = {NAME: partial(_review, big), "one file": partial(_review, small)}
            yield Row("changes() after one edit, paced", paced(review, rounds=40), target=1.5)


def _open(workspace: Path) -> None:
    with Sandbox(workspace=workspace) as box:
        box.run(["true"]).check()  # Nothing that is put off until the first run goes uncounted.


def _review(box: Sandbox) -> None:
    if len(changes := box.changes()) != 1:
        raise RuntimeError(f"one edit gave {changes}")
