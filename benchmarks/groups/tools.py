"""A tool call from inside against an empty cell, and the gate's memory as calls add up."""

import tracemalloc
from collections.abc import Iterator

from benchmarks.timing import KIB, Row, Timing, paced, sustained
from ringfence import Gate, Sandbox


def rows() -> Iterator[Row]:
    gate = Gate()

    @gate.tool
    def add(a: int, b: int) -> int:
        return a + b

    with Sandbox(grant=gate.grant(["add"])) as box:
        box.run_cell("from ringfence_tools import add").check()
        contenders = {
            "a cell that calls a tool": lambda: box.run_cell("add(1, 2);").check(),
            "an empty cell": lambda: box.run_cell("pass").check(),
        }
        yield Row("tool call from inside, sustained", sustained(contenders), target=2)
        yield Row("tool call from inside, paced", paced(contenders), target=2)

    peaks = [_peak_memory(calls) for calls in (20_000, 2_000)]
    yield Row("limits' and grants' peak memory", peaks, target=1.5, unit=KIB)


def _peak_memory(calls: int) -> Timing:
    """Each call is under three rates, with a grant of its own that it uses up."""
    gate = Gate()
    gate.tool(name="ping", rate="1000000/minute", timeout=None)(lambda: None)
    parent = gate.grant(rate="1000000/second")
    tracemalloc.start()
    try:
        for _ in range(calls):
            gate.call(parent.narrow(uses=1, rate="1/hour").token, "ping")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return Timing(f"{calls} calls", peak, [peak])
