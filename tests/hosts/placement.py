"""Run in the guest: print as JSON what `cgroup_host.find()` gets here, and where it leaves us."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from ringfence.linux import cgroup_host


def group_of(pid):
    return Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::")


def joins(found):
    """Whether a process can really enter a new group."""
    group = found.create(memory=2**26, processes=9, cpus=1)
    entries = group.open_entries()
    subprocess.run(["true"], preexec_fn=lambda: [os.write(fd, b"0") for fd in entries], check=True)
    return group.cpu_time() > 0


with contextlib.ExitStack() as stack:
    # Many, since systemd moves them one by one, and `find` must wait for the last.
    children = [
        stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)) for _ in range(20)
    ]
    before = group_of("self")
    found = cgroup_host.find()
    report = {
        "before": before,
        "after": group_of("self"),
        "children": sorted({group_of(child.pid) for child in children}),
        "controllers": sorted(found.controllers),
        "joins": joins(found),
        "problem": found.problem,
        "fix": found.fix,
    }
json.dump(report, sys.stdout)
