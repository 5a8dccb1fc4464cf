"""Folders of many files, for the groups that need a large project."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LARGE = 50_000
_PER_FOLDER = 50


@contextmanager
def project(files: int) -> Iterator[Path]:
    """A temporary folder with this many small files, two folders deep. The first is `0/0/0.txt`."""
    with tempfile.TemporaryDirectory(prefix="ringfence-bench-") as top:
        for number in range(files):
            leaf, place = divmod(number, _PER_FOLDER)
            folder = Path(top, *map(str, divmod(leaf, _PER_FOLDER)))
            if place == 0:
                folder.mkdir(parents=True)
            (folder / f"{place}.txt").write_text(f"file {number}\n")
        yield Path(top)
