"""Running Python code, against the same interpreter with no sandbox."""

from collections.abc import Iterator

import ringfence
from benchmarks.peers import bare_python
from benchmarks.timing import Row, paced, sustained


def rows() -> Iterator[Row]:
    contenders = {
        "ringfence": lambda: ringfence.run_code("print(1)").check(),
        "unsandboxed": lambda: bare_python("print(1)"),
    }
    contenders["ringfence"]()  # Starts the fork server, which a process does once.
    yield Row('run_code("print(1)"), sustained', sustained(contenders), target=0.33)
    yield Row('run_code("print(1)"), paced', paced(contenders), target=0.1)
