"""The `gvisor` back end, cold, warm and live, against `runsc do`, which sets no limits."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator

import ringfence
from benchmarks.timing import Row, Skipped, Timing, paced
from ringfence import Policy, Sandbox
from ringfence.backends.gvisor import runsc

ROUNDS = 8
REFILL = 2.0  # seconds for the pool to replace the box that a run took


def rows() -> Iterator[Row]:
    if not (program := shutil.which("runsc")):
        raise Skipped("install runsc")
    policy = Policy(backend="gvisor")
    with tempfile.TemporaryDirectory() as state:
        flags = ["--rootless", "--network=none", "--ignore-cgroups", f"--root={state}"]
        argv = [program, *flags, f"--platform={runsc.platform(program)}", "do", "true"]
        theirs = _timing("runsc do", lambda: subprocess.run(argv, check=True), 0)

    def cold() -> None:
        with tempfile.TemporaryDirectory() as folder:  # A new blueprint has no spare.
            ringfence.run(["true"], policy, read=[folder]).check()

    yield Row('gvisor: run(["true"]), cold', [_timing("ringfence", cold, 0), theirs], None)
    warm = _timing("ringfence", lambda: ringfence.run(["true"], policy).check(), REFILL)
    yield Row('gvisor: run(["true"]), warm', [warm, theirs], None)
    with Sandbox(policy) as box:
        time.sleep(REFILL)
        [live] = paced({"ringfence": lambda: box.run(["true"]).check()}, rounds=40)
    yield Row('gvisor: box.run(["true"]), live', [live, theirs], None)


def _timing(name: str, call: Callable[[], object], pause: float) -> Timing:
    call()
    times = []
    for _ in range(ROUNDS):
        time.sleep(pause)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return Timing(name, sorted(times)[ROUNDS // 2], times)
