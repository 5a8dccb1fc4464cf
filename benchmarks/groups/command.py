"""Starting a command, against the fastest peer."""

import shutil
from collections.abc import Iterator

import ringfence
from benchmarks import peers
from benchmarks.timing import Row, Skipped, paced, sustained


def rows() -> Iterator[Row]:
    # The peers get the full path, which spares them a search.
    others = peers.sandboxes([shutil.which("true") or "true"])
    if not others:
        raise Skipped("install bubblewrap, or the bench extra")
    contenders = {"ringfence": lambda: ringfence.run(["true"]).check(), **others}
    yield Row('run(["true"]), sustained', sustained(contenders), target=1.0)
    yield Row('run(["true"]), paced', paced(contenders), target=0.5)
