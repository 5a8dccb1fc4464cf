"""Looks from outside for what sandboxes have left: processes, mounts, cgroups, descriptors, files."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path

import pytest


def require(*needs):
    """Skip without these programs or modules, except in CI, which must have them."""
    from importlib.util import find_spec

    for name in needs:
        if not shutil.which(name, path="/usr/local/bin:/usr/bin:/bin") and not find_spec(name):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def descendants(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            for child in (task / "children").read_text().split():
                found += [int(child), *descendants(child)]
    return found


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def sandboxed(pid):
    """The descendants of `pid` that are in a sandbox: two pid namespaces down, or more."""
    own = _depth("self")
    return [child for child in descendants(pid) if _depth(child) >= own + 2 and is_running(child)]


def _depth(pid):
    with contextlib.suppress(OSError):
        return len(
            Path(f"/proc/{pid}/status").read_text().split("NSpid:")[1].split("\n")[0].split()
        )
    return 0


def snapshot(pid, state_home):
    if sys.platform != "linux":
        return set()
    found = {f"process {child}" for child in sandboxed(pid)}
    found |= {
        f"mount {line.split()[4]}" for line in Path("/proc/self/mountinfo").read_text().splitlines()
    }
    found |= {f"scratch {path}" for path in Path(state_home).glob("ringfence/scratch/*/*")}
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            target = os.readlink(fd)
            if target.startswith(("mnt:", "/memfd:plan", "anon_inode:[pidfd]", "pidfd:")):
                found.add(f"descriptor {fd.name} {target}")
            elif target.startswith("/sys/fs/cgroup"):
                found |= {f"cgroup {path}" for path in Path(target).iterdir() if path.is_dir()}
    return found


def settled(pid, state_home, before):
    """What is new since `before`, after the kernel has had a moment to finish."""
    return eventually(lambda: snapshot(pid, state_home) - before, is_=set())


def eventually(look, is_=True, seconds=10):
    deadline = time.monotonic() + seconds
    while (seen := look()) != is_ and time.monotonic() < deadline:
        time.sleep(0.02)
    return seen
