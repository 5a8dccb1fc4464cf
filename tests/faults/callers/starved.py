"""Works with ever more descriptors to spare, until there are enough. Prints each error."""

import contextlib
import itertools
import os
import resource
import sys

from faults.callers import work

import ringfence


@contextlib.contextmanager
def starved(spare):
    """The gaps in the table are filled, so that exactly `spare` are free."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    top = max(map(int, os.listdir("/proc/self/fd")))
    fillers = [os.dup(0)]
    while fillers[-1] < top:
        fillers.append(os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (fillers[-1] + 1 + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in fillers:
            os.close(fd)


def sweep(call):
    for spare in itertools.count():
        assert spare < 100
        work.holdings()  # What the last try holds would be free for this one.
        try:
            return call(starved(spare), backend=backend)
        except (ringfence.RingfenceError, work.Cut) as error:
            print(f"{call.__name__} {spare}: {type(error).__name__}: {error}".strip(), flush=True)


backend = sys.argv[1]
for _ in work.rounds(1):
    sweep(work.command)  # The first time, with no fork server and little imported.
    for call in work.ALL:
        call(backend=backend)
    before = work.holdings()
    for call in work.ALL:
        sweep(call)
        call(backend=backend)
        work.require_nothing_left(before)
