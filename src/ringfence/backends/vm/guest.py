"""The wall inside a machine. It gives true limits and reasons; the host doesn't rely on it."""

from __future__ import annotations

import _socket
import os
import sys
import time
from functools import partial
from typing import Any, NoReturn

from ringfence.backends.vm import reports
from ringfence.guest import HOSTNAME, confine, wire
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import open_own_io
from ringfence.guest.python import preload, script
from ringfence.guest.streams import write_all
from ringfence.guest.tunnel import Tunnel
from ringfence.linux import calls, landlock, listeners, privilege
from ringfence.linux.mounts import Builder, Mount

ROOT, CACHED, LIVE, SCRATCH = (f"/.boot/{name}" for name in ("root", "cached", "live", "scratch"))
"""Where the plan's `filesystems` go."""
OVER_VSOCK = "vsock:"
"""Starts a source that is a port of the host's."""

_NAMESPACES = calls.CLONE_NEWNS | calls.CLONE_NEWIPC | calls.CLONE_NEWCGROUP
_BIND, _MOVE = 0x1000, 0x2000
_SETTINGS = {
    "kernel/dmesg_restrict": b"1",
    "kernel/printk": b"1",  # Each line on a serial console stalls the machine.
    # The host sees a file that is still open within a second, and not within thirty.
    "vm/dirty_expire_centisecs": b"25",
    "vm/dirty_writeback_centisecs": b"25",
}


def prepare() -> None:
    """What is the same for every sandbox."""
    if landlock.abi() < landlock.OLDEST_USABLE:
        sys.exit("this kernel has no Landlock; use Linux 5.19 or later")
    os.umask(0o022)
    _socket.sethostname(HOSTNAME)
    for name, value in _SETTINGS.items():
        calls.write_file(f"/proc/sys/{name}", value)


def stage(plan: dict[str, Any]) -> int:
    """Mount what the sandbox's root is made from, and return its tmpfs."""
    for filesystem in plan["filesystems"]:
        _mount(*filesystem)
        if filesystem[1] == SCRATCH:
            os.mkdir(f"{SCRATCH}/work")
            os.mkdir(f"{SCRATCH}/up")
            os.chown(f"{SCRATCH}/up", *plan["user"])
    os.mkdir(f"{ROOT}/dev/pts")
    return os.open(SCRATCH, os.O_RDONLY)


def _mount(source: str, place: str, kind: str, options: str) -> None:
    os.makedirs(place, exist_ok=True)
    line = None
    if source.startswith(OVER_VSOCK):
        line = _socket.socket(_socket.AF_VSOCK)
        line.connect((_socket.VMADDR_CID_HOST, int(source[len(OVER_VSOCK) :])))
        options += f",trans=fd,rfdno={line.fileno()},wfdno={line.fileno()}"
    words = map(os.fsencode, (source, place, kind))
    flags = calls.MS_NOSUID | calls.MS_NODEV * (place != f"{ROOT}/dev") if kind else _BIND
    calls.check(calls.libc.mount(*words, flags, os.fsencode(options)), f"mounting {source}")
    if line:
        line.close()  # The kernel has its own reference.


def serve(plan: dict[str, Any], channel: int, cgroups: list[int], line: int) -> NoReturn:
    """Be the guest, as pid 1 of a new namespace. `line` leads to `reports.serve`."""
    confine.close_all_but([channel, line, *cgroups])
    workspace, io, tunnel = _confine(plan)
    time.tzset()
    sys.path_importer_cache.clear()
    if plan["python"]:
        sys.meta_path.clear()  # The root is an image's, and no module may come from it.
    if problem := plan["preload"] and preload.import_modules(plan["preload"]):
        raise ImportError(f"preload: can't import {problem}")
    script.freeze()
    setup = confine.setup(plan, workspace, io, cgroups, os.fork)
    setup = setup._replace(tunnel=tunnel, reporter=partial(reports.ask, line))
    agent = Agent(setup, channel, plan["expected"])
    write_all(channel, wire.frame(wire.READY))
    agent.serve()


def _confine(plan: dict[str, Any]) -> tuple[int, int, Tunnel]:
    """The wall, in order. Returns the guest's `workspace`, `io` and `tunnel`."""
    calls.unshare(_NAMESPACES)
    os.chdir(ROOT)
    calls.check(calls.libc.mount(b".", b"/", None, _MOVE, None), "moving the root")
    os.chroot(".")
    seed = calls.clone_tree(calls.locate(calls.AT_FDCWD, plan["seed"])) if plan["seed"] else -1
    Builder(plan["user"]).add_fresh([Mount(*step) for step in plan["inner"]], "scratch", "")
    for path in plan["sealed"]:
        calls.restrict_tree(os.open(path, os.O_PATH), calls.ATTR_RDONLY, deep=False)
    os.chdir("/")
    workspace = seed if plan["seed"] else os.open(plan["cwd"], os.O_PATH)
    sockets = listeners.open_all(plan["network"], *plan["ports"])
    io = open_own_io()
    privilege.empty_bounding_set()
    privilege.become(*plan["user"])
    privilege.drop_capabilities()
    tools = listeners.open_local(plan["tools"]) if plan["tools"] else None
    calls.prctl(calls.PR_SET_DUMPABLE, 0)
    calls.prctl(calls.PR_SET_NO_NEW_PRIVS, 1)
    landlock.restrict(landlock.abi(), plan["rules"])
    return workspace, io, Tunnel(sockets, tools)
