"""The caller that `groups/crowd.py` measures. It does each step when a line on stdin says so."""

import json
import resource
import sys
import time

from ringfence import Sandbox

USUAL_FILES = 1024


def main(count: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(USUAL_FILES, hard), hard))
    with Sandbox() as first:  # Starts the fork server, which a process does once.
        _answer(first.enforced["memory"])
    boxes, times = [], []
    for _ in range(count):
        start = time.perf_counter()
        boxes.append(Sandbox())
        boxes[-1].run(["true"]).check()
        times.append(time.perf_counter() - start)
    _answer(times)
    for box in boxes:
        box.shell("sleep 3600 &").check()
    _answer(None)
    for box in boxes:
        box.close()


def _answer(value: object) -> None:
    print(json.dumps(value), flush=True)
    if not sys.stdin.readline():
        sys.exit()


if __name__ == "__main__":
    main(int(sys.argv[1]))
