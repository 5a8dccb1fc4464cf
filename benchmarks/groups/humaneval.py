"""All of HumanEval, against one unsandboxed process per program, as many at a time."""

import gzip
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ringfence
from benchmarks.peers import bare_python
from benchmarks.timing import Row, Skipped, sustained

BESIDE_CHECKOUT = Path(__file__).resolve().parents[3] / "shared/data/HumanEval.jsonl.gz"


def rows() -> Iterator[Row]:
    data = Path(os.environ.get("HUMANEVAL", BESIDE_CHECKOUT))
    if not data.exists():
        raise Skipped("set HUMANEVAL to the path of HumanEval.jsonl.gz")
    with gzip.open(data) as lines:
        programs = [
            "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})\n".format(**problem)
            for problem in map(json.loads, lines)
        ]
    ringfence.run_code("pass").check()  # Starts the fork server, which a process does once.
    for workers in (1, len(os.sched_getaffinity(0))):
        contenders = {
            "ringfence": partial(_sandboxed, programs, workers),
            "unsandboxed": partial(_unsandboxed, programs, workers),
        }
        # One call is a whole pass, far longer than any pool lasts, so it needs no lead-in.
        timings = sustained(contenders, rounds=2, seconds=0.001, lead_in=0)
        yield Row(f"HumanEval, {len(programs)} programs, {workers} at a time", timings, target=0.4)


def _sandboxed(programs: list[str], workers: int) -> None:
    for result in ringfence.run_many(({"code": code} for code in programs), workers=workers):
        result.check()


def _unsandboxed(programs: list[str], workers: int) -> None:
    with ThreadPoolExecutor(workers) as threads:
        list(threads.map(bare_python, programs))
