"""1,000 live sandboxes: their memory, their CPU when idle, and how long the last take to start.

Their caller has the usual soft limit of 1,024 descriptors. Root also measures an ordinary user's,
on /usr/bin/python3; only root may read a guest's memory. BENCH_CROWD changes the number.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from shutil import copy, copytree

import ringfence
from benchmarks import crowd_caller
from benchmarks.timing import CORE_SHARE, MIB, Row, Skipped, Timing

COUNT = int(os.environ.get("BENCH_CROWD", "1000"))
NOBODY, SYSTEM_PYTHON = 65534, "/usr/bin/python3"
CALMING_TIME, IDLE_SECONDS = 4, 3


def rows() -> Iterator[Row]:
    if not find_spec("psutil"):
        raise Skipped('run: pip install ".[bench]"')
    yield from _measure([sys.executable, "-m", crowd_caller.__name__])
    if os.geteuid() == 0 and os.path.exists(SYSTEM_PYTHON):
        with tempfile.TemporaryDirectory(prefix="ringfence-bench-") as home:
            copytree(ringfence.__path__[0], f"{home}/ringfence")
            os.chown(home, NOBODY, NOBODY)
            yield from _measure(
                [SYSTEM_PYTHON, copy(crowd_caller.__file__, home)],
                env={"HOME": home, "PATH": os.defpath},
                cwd=home,
                user=NOBODY,
                group=NOBODY,
                extra_groups=[],
            )


def _measure(argv: list[str], **options: object) -> Iterator[Row]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*argv, str(COUNT)], **pipes, **options) as caller:

        def step(begin: bytes = b"\n") -> object:
            caller.stdin.write(begin)
            if not (line := caller.stdout.readline()):
                raise RuntimeError(f"the caller ended with status {caller.wait()}")
            return json.loads(line)

        title = f"{COUNT:,} live, {step(b'')}"
        times, tenth = step(), max(1, COUNT // 10)
        ends = {"the last tenth": times[-tenth:], "the first tenth": times[:tenth]}
        timings = [Timing(name, statistics.median(part), part) for name, part in ends.items()]
        yield Row(f"{title}: open and run true", timings, 1.5)
        yield from _at_rest(caller.pid, title, most_cpu=0.1)
        step()
        yield from _at_rest(caller.pid, f"{title}, shell and job", most_cpu=None)
        caller.stdin.write(b"\n")


def _at_rest(caller: int, title: str, most_cpu: float | None) -> Iterator[Row]:
    """Of the caller, its fork server and every process inside."""
    import psutil

    time.sleep(CALMING_TIME)
    family = [psutil.Process(caller), *psutil.Process(caller).children(recursive=True)]
    pids, shares = [process.pid for process in family], []
    used, now = _cpu_time(pids), time.monotonic()
    for _ in range(IDLE_SECONDS):
        time.sleep(1)
        before, then, used, now = used, now, _cpu_time(pids), time.monotonic()
        shares.append((used - before) / (now - then))
    idle = Timing("all of them together", statistics.median(shares), shares)
    yield Row(f"{title}: idle CPU", [idle], most_cpu, CORE_SHARE)
    with contextlib.suppress(PermissionError):
        each = sum(map(_pss, pids)) / COUNT
        yield Row(f"{title}: PSS each", [Timing("ringfence", each, [each])], 5, MIB)


def _cpu_time(pids: list[int]) -> float:
    # These are the clocks of `clock_getcpuclockid`. /proc counts only in ticks.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _pss(pid: int) -> int:
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(text.partition("\nPss:")[2].split()[0]) * 1024
