"""Soak: mixed runs from several threads, beside a well-behaved sandbox that must keep answering."""

import argparse
import faulthandler
import gc
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.soak import resources, runs
from ringfence import Sandbox

THREADS = 3
ROUND = 1000  # runs between two looks for leaks
HANG = 600  # seconds for one round, which takes about 10 on an idle machine
# After the first round. The allocator's slack alone adds 25 MiB, so live objects are counted too.
MAX_GROWTH = 64  # MiB
MAX_NEW_OBJECTS = 50_000
MAX_PROBLEMS = 100


class Soak:
    def __init__(self, seed: int, port: int, folder: str, bystander: Sandbox) -> None:
        self.problems = 0
        self.answer_times = array("f")
        self._seed, self._port, self._folder, self._bystander = seed, port, folder, bystander
        bystander.run_cell("asked = 0").check()

    def complain(self, problem: str) -> None:
        self.problems += 1
        print(f"PROBLEM: {problem}", flush=True)

    def run(self, number: int, kind: Callable[[runs.Case], None] | None = None) -> None:
        seed = f"{self._seed}:{number}"
        kind = kind or random.Random(seed).choices([*runs.KINDS], [*runs.KINDS.values()])[0]
        try:
            kind(runs.Case(f"case {seed}", self._port, self._folder))
        except Exception as error:
            self.complain(f"run {number} ({kind.__name__}): {type(error).__name__}: {error}")

    def round(self, numbers: range) -> None:
        # On a hang it prints every thread's stack and exits, whoever holds the interpreter's lock.
        faulthandler.dump_traceback_later(HANG, exit=True)
        over = threading.Event()
        with ThreadPoolExecutor(THREADS + 1) as threads:
            asking = threads.submit(self._keep_asking, over)
            try:
                for _ in threads.map(self.run, numbers):
                    pass
            finally:
                over.set()
            asking.result()

    def _keep_asking(self, over: threading.Event) -> None:
        while True:
            began = time.perf_counter()
            answer = self._bystander.run_cell("asked += 1; asked")
            self.answer_times.append(time.perf_counter() - began)
            if answer.value != str(len(self.answer_times)):
                self.complain(f"the bystander answered {answer.value}: {answer.message}")
            if over.wait(0.1):
                return


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("runs", nargs="?", type=int, default=100_000, metavar="RUNS")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("RUNS must be at least 1")
    faulthandler.dump_traceback_later(HANG, exit=True)
    with tempfile.TemporaryDirectory(prefix="soak-") as folder, runs.listener() as port:
        os.environ["XDG_STATE_HOME"] = folder
        with Sandbox() as bystander:
            soak = Soak(options.seed, port, folder, bystander)
            done = _rounds(soak, options.runs)
    times = sorted(1000 * seconds for seconds in soak.answer_times)
    print(
        f"{done} runs on {bystander.backend}, {soak.problems} problems. The bystander answered "
        f"{len(times)} times: median {statistics.median(times):.1f} ms, "
        f"p99 {times[len(times) * 99 // 100]:.1f} ms, slowest {times[-1]:.1f} ms."
    )
    return 1 if soak.problems else 0


def _rounds(soak: Soak, total: int) -> int:
    for kind in runs.KINDS:  # Each once, to start the helpers that stay.
        soak.run(-1, kind)
    held, sizes, began, done = resources.holdings(), {}, time.monotonic(), 0
    objects = 0
    while done < total and soak.problems < MAX_PROBLEMS:
        soak.round(range(done, done := min(total, done + ROUND)))
        if leaked := resources.leaks(held):
            soak.complain(f"leaked by run {done}: {dict(leaked)}")
            held += leaked
        now = resources.memory()
        for name, size in now.items():
            if size > sizes.setdefault(name, size) + MAX_GROWTH:
                soak.complain(f"the {name} grew from {sizes[name]:.1f} to {size:.1f} MiB")
                sizes[name] = size
        gc.collect()
        alive = sys.getallocatedblocks()
        objects = objects or alive
        if alive > objects + MAX_NEW_OBJECTS:
            soak.complain(f"the caller's objects grew from {objects} to {alive}")
            objects = alive
        figures = [f"{alive} objects"]
        figures += [f"{name} {size:.1f} MiB" for name, size in now.items()]
        figures += [f"{count} {name}" for name, count in resources.holdings().items()]
        print(f"{done:7} runs, {time.monotonic() - began:5.0f} s: {', '.join(figures)}", flush=True)
    return done


if __name__ == "__main__":
    sys.exit(main())
