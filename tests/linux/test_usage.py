"""What a scan of /proc says about a real tree of processes."""

import os
import subprocess
import sys

import pytest

from ringfence.linux.usage import ProcessTable, ProcessUsage

# The first process stands for the guest. Each of the others is made as its argument says.
CHAIN = """
import os, sys
for at, how in enumerate(sys.argv[2:], 3):
    if os.fork():
        os.wait()
        os._exit(0)
    if how == "exec":
        os.execv(sys.executable, [sys.executable, "-c", sys.argv[1], sys.argv[1], *sys.argv[at:]])
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ("fork fork", False),
        ("exec exec exec", False),
        ("fork exec fork", False),
        ("fork fork exec", False),
        ("fork fork fork", True),
        ("exec fork fork", True),
    ],
)
def test_a_tree_replicates_when_a_programs_copy_has_a_copy(chain, expected):
    argv = [sys.executable, "-c", CHAIN, CHAIN, *chain.split()]
    procfs = os.open("/proc", os.O_RDONLY)
    try:
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as guest:
            assert guest.stdout.readline() == b"ready\n"
            usage = ProcessUsage(ProcessTable(procfs, guest.pid))
            assert len(usage.scan()) == len(chain.split())
            assert usage.is_replicating == expected
    finally:
        os.close(procfs)
