"""Mounts the sandbox's file systems and starts its guest. Runs in a virtual machine, as root."""

from __future__ import annotations

import _socket
import os
import sys
import time
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from ringfence.backends.vm import reports
from ringfence.guest import HOSTNAME, confine, startup, wire
from ringfence.guest.agent import Agent
from ringfence.guest.descriptors import close_all_but
from ringfence.guest.files import outbound
from ringfence.guest.python import script
from ringfence.guest.streams import write_all
from ringfence.guest.tunnel import GuestTunnel
from ringfence.linux import calls, landlock

if TYPE_CHECKING:
    from ringfence.plan.spec import MachineSpec

ROOT, CACHED, LIVE, SCRATCH = (f"/.boot/{name}" for name in ("root", "cached", "live", "scratch"))
"""Where the plan's `filesystems` go."""
OVER_VSOCK = "vsock:"
"""Starts a source that is a port of the host's."""

_BIND = 0x1000
_SETTINGS = {
    "kernel/dmesg_restrict": b"1",
    "kernel/printk": b"1",  # Each line on a serial console stalls the machine.
    # The host sees a file that is still open within a second, and not within thirty.
    "vm/dirty_expire_centisecs": b"25",
    "vm/dirty_writeback_centisecs": b"25",
}


def prepare() -> None:
    """Set up what is the same for every sandbox, before the machine is saved as a snapshot."""
    if landlock.abi() < landlock.OLDEST_USABLE:
        sys.exit("this kernel has no Landlock; use Linux 5.19 or later")
    os.umask(0o022)
    _socket.sethostname(HOSTNAME)
    for name, value in _SETTINGS.items():
        calls.write_file(f"/proc/sys/{name}", value)


def stage(plan: MachineSpec) -> int:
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


def serve(plan: MachineSpec, channel: int, cgroups: list[int], line: int) -> NoReturn:
    """Be the guest, as pid 1 of a new namespace. `line` leads to `reports.serve`."""
    close_all_but([channel, line, *cgroups])
    confined = confine.vm(plan, ROOT)
    tunnel = GuestTunnel(confined.handles)
    time.tzset()
    outbound.kernel_tells_holes = False
    sys.path_importer_cache.clear()
    if plan["python"]:
        sys.meta_path.clear()  # The root is an image's, and no module may come from it.
    if plan["preload"]:
        startup.import_preloads(plan["preload"])
    script.freeze()
    setup = startup.setup(plan, confined, cgroups, os.fork)
    setup = setup._replace(tunnel=tunnel, reporter=partial(reports.ask, line))
    agent = Agent(setup, channel, plan["expected"])
    write_all(channel, wire.frame(wire.READY))
    agent.serve()
