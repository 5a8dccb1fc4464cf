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
    contenders["ringfence"]()  # Starts the fork server, which a process does once.
    for title, timings, target in (
        ('run(["true"]), sustained', sustained(contenders), 0.67),
        ('run(["true"]), paced', paced(contenders), 0.33),
    ):
        yield Row(title, [timing for timing in timings if timing.name != peers.UNTIMED], target)
        for untimed in (timing for timing in timings if timing.name == peers.UNTIMED):
            yield Row(title, [timings[0], untimed], target=None)
