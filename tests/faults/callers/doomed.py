"""Works in forks that kill themselves at random moments. Prints the folders that each held."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import leftovers
from faults.callers import work

import ringfence

ringfence.backends.load(backend := sys.argv[1])
fields = {"backend": backend, "disk": None, "audit": "audit.jsonl"}


def die(*_):
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            # One that is still sticky is being made, and is swept only after a minute.
            if (
                Path(held := os.readlink(fd)).match("ringfence-*")
                and not fd.stat().st_mode & 0o1000
            ):
                print(held, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def live(moment):
    signal.signal(signal.SIGALRM, die)
    signal.setitimer(signal.ITIMER_REAL, moment)
    ringfence.run("setsid sleep 25 & sleep 25 &", **fields)
    with ringfence.Sandbox(**fields) as box:
        box.run("setsid sleep 25 &")
        for call in work.ALL:
            call(**fields)


def in_a_fork(moment):
    if not (pid := os.fork()):
        live(moment)
        sys.exit()
    assert os.waitpid(pid, 0)[1] in (0, signal.SIGKILL)
    assert leftovers.eventually(running, []) == []
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def running():
    return list(filter(leftovers.is_running, leftovers.descendants(os.getpid())))


leftovers.adopt_orphans()
began = time.monotonic()
in_a_fork(0)
length = time.monotonic() - began
for _ in work.rounds(4):
    in_a_fork(work.chance.uniform(1e-4, length * 0.9))
in_a_fork(0)
