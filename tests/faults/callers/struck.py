"""Works while VICTIM is killed, or Ctrl-C comes, at random moments. Prints each call's outcome."""

import contextlib
import glob
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import leftovers
from faults.callers import work

from ringfence import Sandbox, SandboxError

ENTER = Sandbox.__enter__.__code__
FORK_SERVER = "guest.fork_server"  # in its command line, and so in that of its forks


def children(pid, word):
    found = []
    for listing in map(Path, glob.glob(f"/proc/{pid}/task/*/children")):
        with contextlib.suppress(OSError):
            pids = listing.read_text().split()
            found += [int(p) for p in pids if word in Path(f"/proc/{p}/cmdline").read_text()]
    return found


def fork_servers():
    """On `native` the caller's child only waits for the real one."""
    outer = children(os.getpid(), FORK_SERVER)
    return [*outer, *(children(outer[0], FORK_SERVER) if outer and backend == "native" else [])]


VICTIMS = {
    "fork_server": lambda: work.chance.sample(found := fork_servers(), min(1, len(found))),
    "guest": lambda: [
        pid for parent in fork_servers()[-1:] for pid in children(parent, FORK_SERVER)
    ],
    "proxy": lambda: children(os.getpid(), "ringfence.network"),
}


def strike(*_):
    if not armed:
        return
    armed.clear()
    if victim.startswith("ctrl-c"):
        signal.raise_signal(signal.SIGINT)
        return
    if (backend, victim) == ("native", "fork_server"):
        killed.extend(fork_servers())  # The real one follows the other, and takes its guests along.
    for pid in VICTIMS[victim]():
        with contextlib.suppress(ProcessLookupError):
            if victim == "guest":
                # A job that was just forked still holds the guest's channel, so it is waited for
                # too. Once the guest is stopped, it can fork no other.
                os.kill(pid, signal.SIGSTOP)
                killed.extend(leftovers.descendants(pid))
            os.kill(pid, signal.SIGKILL)
            killed.append(pid)


class ByTheClock:
    """The first block that it is used on is measured, and the second is struck at random."""

    length = None

    def __enter__(self):
        self.began = time.monotonic()
        if self.length:
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, work.chance.uniform(1e-4, self.length))

    def __exit__(self, *_):
        self.missed, armed[:] = bool(armed), []
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.length = time.monotonic() - self.began


class ByTheStep:
    """The same, in steps. A call mostly sleeps, so the clock seldom finds it between two."""

    length = None

    def __enter__(self):
        self.steps, self.moment = 0, work.chance.randint(1, self.length) if self.length else 0
        armed.append(True)
        sys.setprofile(self.step)

    def step(self, frame, event, _):
        # Python looks for signals as a function starts, and as one written in C returns.
        is_ours = frame.f_globals.get("__name__", "").startswith("ringfence.")
        # No class can guard the step from its constructor to `with`.
        if is_ours and event in ("call", "c_return") and frame.f_code is not ENTER:
            self.steps += 1
            if self.steps == self.moment:
                strike()

    def __exit__(self, *_):
        sys.setprofile(None)
        self.missed, armed[:], self.length = bool(armed), [], self.steps


def attempt(call, fault):
    try:
        call(fault, backend=backend)
        while fault.missed:
            call(fault, backend=backend)
    except expected as error:
        return f"{type(error).__name__}: {error}".strip()
    assert expected is not KeyboardInterrupt, f"{call.__name__} swallowed Ctrl-C"
    return "ok"


backend, victim, usual = sys.argv[1:]
armed, killed = [], []
calls = [work.network] if victim == "proxy" else work.ALL
expected = {"proxy": work.Cut, "fork_server": SandboxError, "guest": SandboxError}.get(
    victim, KeyboardInterrupt
)
# That is all that an interrupt leaves if it comes just before a call has begun.
warnings.filterwarnings("ignore", "coroutine .* was never awaited")
signal.signal(signal.SIGALRM, strike)
for call in calls:
    call(backend=backend)
before = work.holdings()
for number in work.rounds(int(usual)):
    call = calls[number % len(calls)]
    fault = ByTheStep() if victim == "ctrl-c-step" else ByTheClock()
    call(fault, backend=backend)
    print(attempt(call, fault), flush=True)
    assert not leftovers.eventually(lambda: any(map(leftovers.is_running, killed)), False)
    killed.clear()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    call(backend=backend)
    if number % 5 == 4:
        work.require_nothing_left(before)
