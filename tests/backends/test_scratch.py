"""Scratch folders belong to the process that made them."""

import subprocess
import sys

PROGRAM = """
import atexit, os, sys
from ringfence.backends import scratch
from ringfence.linux.lease import Lease
lease = Lease(sys.argv[1])
atexit.register(scratch.remove_at_exit, lease)
open(f"{lease.path}/work", "x").close()
if os.fork():
    os.wait()
    print(os.listdir(lease.path))
"""


def test_a_fork_that_exits_leaves_its_parents_folder(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    done = subprocess.run([sys.executable, "-c", PROGRAM, folder], capture_output=True, text=True)
    assert done.stdout == "['work']\n", done.stderr
    assert list(folder.iterdir()) == []
