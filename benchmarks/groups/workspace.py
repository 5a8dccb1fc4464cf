"""A large overlay workspace against a small one: opening it, and listing its changes.

A process reads every folder's names the first time that it opens a workspace, and after that only
checks each folder's ctime. So the first open has rows of its own.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import Contenders, Row, paced
from benchmarks.trees import LARGE, project
from ringfence import Sandbox
from ringfence.safefs import listing

NAME = f"{LARGE:,} files"
_PROGRAM = """
import sys
from ringfence import Sandbox
with Sandbox(workspace=sys.argv[1]) as box:
    box.run(["true"]).check()
"""


def rows() -> Iterator[Row]:
    with project(LARGE) as large, project(1) as tiny, project(0) as empty:

        def both(call: Callable[[Path], None]) -> Contenders:
            return {NAME: partial(call, large), "an empty workspace": partial(call, empty)}

        # The untimed first call of each is the one that opens it for the first time.
        yield Row("open, run true and close, paced", paced(both(_open), rounds=40), target=3.0)
        title = "the same, the first time"
        yield Row(f"{title} in a new process", paced(both(_open_in_child), rounds=8), target=3.0)
        yield Row(f"{title} in a warm process", paced(both(_open_unlisted), rounds=8), target=3.0)
        with Sandbox(workspace=large) as big, Sandbox(workspace=tiny) as small:
            for box in (big, small):
                box.run("echo more >> 0/0/0.txt").check()
            review = {NAME: partial(_review, big), "one file": partial(_review, small)}
            yield Row("changes() after one edit, paced", paced(review, rounds=40), target=1.5)


def _open(workspace: Path) -> None:
    with Sandbox(workspace=workspace) as box:
        box.run(["true"]).check()  # Nothing that is put off until the first run goes uncounted.


def _open_in_child(workspace: Path) -> None:
    subprocess.run([sys.executable, "-c", _PROGRAM, workspace], check=True)


def _open_unlisted(workspace: Path) -> None:
    listing._cache.pop(str(workspace.resolve()), None)
    _open(workspace)


def _review(box: Sandbox) -> None:
    if len(changes := box.changes()) != 1:
        raise RuntimeError(f"one edit gave {changes}")
