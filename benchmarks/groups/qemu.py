"""The `qemu` back end: a boot, a restore from its snapshot, a spare from the pool, and a call."""

import os
import time
from collections.abc import Iterator
from unittest import mock

import ringfence
from benchmarks.timing import Row, Skipped, Timing, paced
from ringfence import Policy, Sandbox, Unavailable
from ringfence.sandbox import pool

POLICY = Policy(backend="qemu")
REFILL = 4.0  # seconds for the pool to replace the machine that a run took


def rows() -> Iterator[Row]:
    try:
        restored = _starts("restored", 5, RINGFENCE_POOL_SIZE="0")
    except Unavailable as error:
        raise Skipped(str(error)) from None
    booted = _starts("cold boot", 3, RINGFENCE_POOL_SIZE="0", RINGFENCE_VM_SNAPSHOTS="off")
    yield Row('qemu: run(["true"]), restored', [restored, booted], 1 / 3)
    warm = _starts("from the pool", 5, REFILL, RINGFENCE_POOL_SIZE="1")
    yield Row('qemu: run(["true"]), warm', [warm, booted], None)
    with Sandbox(POLICY) as box:
        time.sleep(REFILL)
        [live] = paced({"live": lambda: box.run(["true"]).check()}, rounds=40)
    yield Row('qemu: box.run(["true"]), live', [live, booted], None)


def _starts(name: str, rounds: int, pause: float = 0.0, **settings: str) -> Timing:
    """The first run is left out, as it may make the snapshot."""
    times = []
    with mock.patch.dict(os.environ, settings):
        for _ in range(rounds + 1):
            start = time.perf_counter()
            ringfence.run(["true"], POLICY).check()
            times.append(time.perf_counter() - start)
            time.sleep(pause)
        pool.drain()
    return Timing(name, sorted(times[1:])[rounds // 2], times[1:])
