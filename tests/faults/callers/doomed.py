"""Works in forks that kill themselves at random moments. Prints the folders that each held."""

import contextlib
import faulthandler
import os
import signal
import sys
import time
from pathlib import Path

import leftovers
from faults.callers import work

import ringfence

fields = {"backend": sys.argv[1], "disk": None, "audit": "audit.jsonl"}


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


def live():
    ringfence.run("setsid sleep 25 & sleep 25 &", **fields)
    with ringfence.Sandbox(**fields) as box:
        box.run("setsid sleep 25 &")
        work.commit(**fields)
        work.network(**fields)


def running():
    return set(filter(leftovers.is_running, leftovers.descendants(os.getpid())))


leftovers.adopt_orphans()
began = time.monotonic()
live()
length = time.monotonic() - began
work.holdings()
ours = running()
for _ in work.rounds(3):
    moment = work.chance.uniform(1e-4, length)
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, die)
        signal.setitimer(signal.ITIMER_REAL, moment)
        while True:
            live()
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    assert not (left := leftovers.eventually(lambda: running() - ours, set())), left
faulthandler.cancel_dump_traceback_later()  # A fork can't exit while it is set.
if not (pid := os.fork()):  # The next caller sweeps.
    work.code(**fields)
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
