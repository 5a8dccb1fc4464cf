"""Looks from outside for what sandboxes have left: processes, mounts, cgroups, descriptors, files."""

import contextlib
import ctypes
import glob
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_SERVERS = ("guest.fork_server", "wasm.worker.roles", "ringfence.network")  # in their command lines
# Firejail makes these on its first run after a boot, whoever starts it, and keeps them.
_FIREJAILS_OWN = {
    f"/run/firejail/{name}" for name in ("dbus", "firejail.ro.dir", "firejail.ro.file")
}


def require(*needs):
    """Skip without these programs or modules, except in CI, which must have them."""
    if problem := missing(*needs):
        if os.environ.get("CI"):
            pytest.fail(problem)
        pytest.skip(problem, allow_module_level=True)


def missing(*needs):
    """Which of these programs or modules is not installed, in words; empty if all are."""
    for name in needs:
        if not shutil.which(name, path=SYSTEM_PATH) and not _is_importable(name):
            return f"{name} is not installed"
    return ""


def _is_importable(name):
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:  # It took `vim.tiny` for a module in a package.
        return False
    return bool(spec and spec.origin)  # Any folder on the path, such as tests/git, has a spec.


def descendants(pid):
    if sys.platform != "linux":
        pytest.skip("looking at processes needs /proc")
    found = []
    for child in children(pid):
        found += [child, *descendants(child)]
    return found


def children(pid):
    found = []
    for task in glob.glob(
        f"/proc/{pid}/task/*"
    ):  # `Path.glob` raises if the process ends meanwhile.
        with contextlib.suppress(OSError):
            found += map(int, Path(task, "children").read_text().split())
    return found


def descriptors(pid="self"):
    """Each with its target. Look only for new ones, since the garbage collector may close any."""
    found = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            found.add((fd, os.readlink(f"/proc/{pid}/fd/{fd}")))
    return found


def is_running(pid):
    """A process shows as a zombie once its first thread has ended, while others hold its files."""
    with contextlib.suppress(OSError):
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return state != "Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    return False


def adopt_orphans():
    """With no pid namespace, a process that outlives its sandbox then stays our descendant."""
    if sys.platform == "linux":
        PR_SET_CHILD_SUBREAPER = 36
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def sandboxed(pid):
    """The descendants of `pid` that are in a sandbox, parents first."""
    return [child for child in descendants(pid) if _is_sandboxed(child) and is_running(child)]


def sleepers(box):
    """How many `sleep`s there are by the time that `box` has run something else."""
    if box.backend in ("docker", "podman", "gvisor", "qemu"):  # They are no descendants of ours.
        states = box.run("cat /proc/[0-9]*/stat").stdout
        return states.count("(sleep) ") - states.count("(sleep) Z")
    box.run("true").check()
    return count("sleep")


def name_of(pid):
    """Empty for a process that has ended."""
    return " ".join(_status(pid).get("Name", []))


def count(name, beneath=None):
    pids = descendants(beneath or os.getpid())
    return sum(name_of(pid) == name and is_running(pid) for pid in pids)


def _is_sandboxed(pid):
    own, its = _status("self"), _status(pid)
    with contextlib.suppress(OSError, KeyError):
        return (
            len(its["NSpid"]) >= len(own["NSpid"]) + 2  # One level down is native's fork server.
            or its["NoNewPrivs"] > own["NoNewPrivs"]
            or int(its["Seccomp_filters"][0]) > int(own["Seccomp_filters"][0])
            or "/ringfence/scratch/" in command_line(pid) + os.readlink(f"/proc/{pid}/cwd")
        )
    return False


def _serves_all_sandboxes(pid, caller):
    """Whether it is the proxy or a fork server, which stay for as long as the caller does."""
    own, its, line = _status("self"), _status(pid), command_line(pid)
    if not its or _is_sandboxed(pid) or not any(word in line for word in _SERVERS):
        return False
    return its["PPid"] == [str(caller)] or len(its["NSpid"]) == len(own["NSpid"]) + 1


def _status(pid):
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
        return {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}
    return {}


def command_line(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
    return ""


def snapshot(pid, state_home):
    if sys.platform != "linux":
        return set()
    found = {
        f"process {child} {command_line(child)[:100]}"
        for child in descendants(pid)
        if not _serves_all_sandboxes(child, pid) and is_running(child)
    }
    mounts = {line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()}
    found |= {f"mount {path}" for path in mounts - _FIREJAILS_OWN}
    found |= {
        f"scratch {path}"
        for path in glob.glob("ringfence/scratch/*/*", root_dir=state_home, include_hidden=True)
    }
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            target = os.readlink(fd)
            if target.startswith(("mnt:", "/memfd:plan", "anon_inode:[pidfd]", "pidfd:")):
                found.add(f"descriptor {fd.name} {target}")
            elif target.startswith("/sys/fs/cgroup") or Path(target).match("ringfence-" + "?" * 12):
                found |= {f"folder {path}" for path in Path(target).iterdir() if path.is_dir()}
    return found


def sweep(backend):
    """Have a new caller remove what a killed one left, as each does when it starts."""
    code = f"import ringfence; ringfence.run('true', backend={backend!r})"
    subprocess.run([sys.executable, "-c", code], check=True)


def settled(pid, state_home, before):
    """What is new since `before`, after the kernel has had a moment to finish."""
    return eventually(lambda: snapshot(pid, state_home) - before, is_=set())


def eventually(look, is_=True, seconds=10):
    deadline = time.monotonic() + seconds
    while (seen := look()) != is_ and time.monotonic() < deadline:
        time.sleep(0.02)
    return seen
