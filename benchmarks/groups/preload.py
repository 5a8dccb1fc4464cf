"""Importing pandas with `preload`, against importing it with no sandbox."""

from collections.abc import Iterator
from importlib.util import find_spec

import ringfence
from benchmarks.peers import bare_python
from benchmarks.timing import Row, Skipped, sustained


def rows() -> Iterator[Row]:
    if not find_spec("pandas"):
        raise Skipped("install the bench extra")
    contenders = {
        "ringfence": lambda: ringfence.run_code("import pandas", preload=["pandas"]).check(),
        "unsandboxed": lambda: bare_python("import pandas"),
    }
    contenders["ringfence"]()  # The one import, which would take up all of the first lead-in.
    timings = sustained(contenders, seconds=0.6, lead_in=0.25)
    yield Row("import pandas, sustained", timings, target=0.07)
