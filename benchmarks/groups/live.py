"""A call in a sandbox that is already open, against starting Python with no sandbox."""

from collections.abc import Iterator

from benchmarks.peers import bare_python
from benchmarks.timing import Row, paced, sustained
from ringfence import Sandbox


def rows() -> Iterator[Row]:
    with Sandbox() as box:
        for title, call in (
            ('shell("echo 1")', lambda: box.shell("echo 1").check()),
            ('run_cell("1 + 1")', lambda: box.run_cell("1 + 1").check()),
        ):
            call()  # Starts the shell or the interpreter, which a sandbox does once.
            contenders = {"ringfence": call, "python -c pass": lambda: bare_python("pass")}
            yield Row(f"{title}, sustained", sustained(contenders), target=0.1)
            yield Row(f"{title}, paced", paced(contenders, rounds=50), target=0.1)
