"""What this process and its helpers hold while no run is under way, seen from outside."""

import contextlib
import os
import time
from collections import Counter
from pathlib import Path

from ringfence import state
from ringfence.sandbox import pool

SETTLING_TIME = 30  # seconds; the kernel and the proxy finish with a sandbox after its caller has


def holdings() -> Counter[str]:
    pool.drain()
    pids = family(os.getpid())
    found = Counter(processes=len(pids))
    found["scratch"] = len(list(Path(state.state_root()).glob("scratch/*/*")))
    for pid in pids:
        with contextlib.suppress(OSError):  # Only root may look into a guest.
            found["mounts"] += len(Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines())
            found["descriptors"] += len(os.listdir(f"/proc/{pid}/fd"))
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (target := os.readlink(fd)).startswith("/sys/fs/cgroup"):
                found["cgroups"] += sum(path.is_dir() for path in Path(target).iterdir())
    return found


def leaks(before: Counter[str]) -> Counter[str]:
    deadline = time.monotonic() + SETTLING_TIME
    while (extra := holdings() - before) and time.monotonic() < deadline:
        time.sleep(0.05)
    return extra


def memory() -> dict[str, float]:
    """MiB of anonymous memory, by whose it is. A fork server's includes its live sandboxes'."""
    sizes = {"caller": _anonymous(os.getpid()), "fork_server": 0.0, "proxy": 0.0}
    for pid in family(os.getpid())[1:]:
        with contextlib.suppress(OSError):
            is_proxy = b"ringfence.network" in Path(f"/proc/{pid}/cmdline").read_bytes()
            sizes["proxy" if is_proxy else "fork_server"] += _anonymous(pid)
    return sizes


def family(pid: int) -> list[int]:
    found = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [each for child in children.read_text().split() for each in family(int(child))]
    return found


def _anonymous(pid: int) -> float:
    after = Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2]
    return int(after.split()[0]) / 1024 if after else 0.0
