"""Pid 1 of a virtual machine. It makes the cgroup, starts the guest, and answers usage requests.

Until the plan arrives it knows nothing of any sandbox, so that is when a snapshot is taken.
"""

from __future__ import annotations

import _socket
import fcntl
import gc
import marshal
import os
import struct
import sys
import time
from typing import TYPE_CHECKING, Callable, NoReturn  # noqa: UP035

from ringfence.backends.vm import guest, reports
from ringfence.guest import startup, wire
from ringfence.guest.python import preload, script
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all
from ringfence.guest.worker import Become
from ringfence.linux import calls, cgroup_host, passing

if TYPE_CHECKING:
    from ringfence.plan.spec import MachineSpec

PORT = "ringfence"
"""The name of the virtio-serial port that is the channel."""
VSOCK = "ringfence.vsock="
"""On the kernel's command line, with a port of the host's: the channel is a connection to that."""

_PORTS = "/sys/class/virtio-ports"
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_RESTART = 0x01234567
_PAUSE = 0.005
_LAST_FRAME_TIME = 0.2


def warm_up() -> None:
    preload.import_modules([])
    script.rehearse()


def main() -> Callable[[], NoReturn]:
    """Returns only in a worker, with the job that it is to run."""
    warm_up()
    groups = cgroup_host.find()
    if missing := {"memory", "pids", "cpu"} - groups.controllers:
        sys.exit(f"this kernel's cgroups have no {', '.join(missing)}")
    guest.prepare()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.collect()
    gc.freeze()
    channel = _open_channel()
    write_all(channel, wire.frame(wire.NOTE))
    plan = _receive(channel)
    try:
        _reseed_and_set_clock(plan["entropy"], plan["time"])
        preload.silence()
        memory, processes, cpus = plan["limits"]
        group = groups.create(memory=memory, processes=processes, cpus=cpus)
        entries, tmpfs = group.open_entries(), guest.stage(plan)
        ours, theirs = (end.detach() for end in passing.pair())
        calls.unshare(calls.CLONE_NEWPID)
        if not os.fork():
            guest.serve(plan, channel, entries, theirs)
        os.close(theirs)
        reports.serve(ours, group, memory, tmpfs)
    except Become as worker:
        return worker.job
    except BaseException as error:
        startup.refuse(channel, error)
    time.sleep(_LAST_FRAME_TIME)
    calls.libc.reboot(_RESTART)  # The monitor exits in place of restarting.
    os._exit(0)


def _open_channel() -> int:
    with open("/proc/cmdline") as file:
        port = file.read().partition(VSOCK)[2].split()[:1]
    if port:
        connection = _socket.socket(_socket.AF_VSOCK)
        connection.connect((_socket.VMADDR_CID_HOST, int(port[0])))
        return connection.detach()
    while True:
        for device in os.listdir(_PORTS):
            try:
                with open(f"{_PORTS}/{device}/name") as file:
                    if file.read().strip() == PORT:
                        return os.open(f"/dev/{device}", os.O_RDWR)
            except FileNotFoundError:
                pass  # The monitor has yet to name it.
        time.sleep(_PAUSE)


def _receive(channel: int) -> MachineSpec:
    decoder = wire.Decoder(wire.MAX_SPEC)
    while data := os.read(channel, decoder.read_size):
        for _, _, payload in decoder.feed(data):
            plan: MachineSpec = marshal.loads(payload)
            return plan
    sys.exit("the host has left")


def _reseed_and_set_clock(entropy: bytes, now: int) -> None:
    """Every clone of a snapshot starts with the same random state and the same old time."""
    with open("/dev/urandom", "wb") as pool:
        request = struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy
        fcntl.ioctl(pool, _ADD_ENTROPY, request)
        fcntl.ioctl(pool, _RESEED)
    time.clock_settime_ns(time.CLOCK_REALTIME, now)
