"""The guest's parent process in an E2B sandbox.

It measures the jobs, holds them to `memory`, and encodes the guest's frames as lines of text.
"""

from __future__ import annotations

import binascii
import os
import select
import threading
from typing import NoReturn

from ringfence.backends.reports import SIZE, Report
from ringfence.guest.streams import write_all
from ringfence.linux.usage import ProcessTable, ProcessUsage

TASKS = 2  # the shim's own threads
# A login shell may print first. After this line, each is a piece of the frames in base64.
OPENING = "ringfence frames follow"
PIECE = 48 << 10
_INTERVAL = 0.02
_DISKS = ("/tmp", "/var/tmp", "/dev/shm", "~")


def ask(line: int, request: bytes) -> bytes:
    """Called in the guest. Its first call marks the moment from which the disk's growth counts."""
    os.write(line, b"?")
    return os.read(line, SIZE)


def keep(guest: int, frames: int, line: int, memory: int | None) -> NoReturn:
    relay = threading.Thread(target=_encode, args=(frames,), daemon=True)
    relay.start()
    try:
        if os.read(line, 1):
            _count(guest, line, memory)
        relay.join(1)  # so that the guest's last frames get out
    finally:
        os._exit(0)


def _encode(frames: int) -> None:
    write_all(1, f"\n{OPENING}\n".encode())
    while data := os.read(frames, PIECE):
        write_all(1, binascii.b2a_base64(data))


def _count(guest: int, line: int, limit: int | None) -> None:
    """Returns when the guest has ended."""
    usage = ProcessUsage(ProcessTable(os.open("/proc", os.O_RDONLY), guest))
    folders = filter(os.path.isdir, map(os.path.expanduser, _DISKS))
    disks = list({os.stat(path).st_dev: os.open(path, os.O_PATH) for path in folders}.values())
    level, is_asked = _level(disks), True
    while True:
        processes = usage.scan()
        memory = usage.police_memory(processes, limit)
        if is_asked:
            report = Report(
                cpu_time=usage.cpu_time,
                kernel_time=usage.kernel_time,
                is_replicating=usage.is_replicating,
                memory=memory,
                memory_kills=usage.kills,
                tasks=sum(each.threads for each in processes),
                disk=max(0, _level(disks) - level),
            )
            os.write(line, report.pack())
        is_asked = bool(select.select([line], [], [], _INTERVAL)[0])
        if is_asked and not os.read(line, 1):
            return


def _level(disks: list[int]) -> int:
    """The machine is one sandbox's alone, so all that its disks gain is that sandbox's."""
    return sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in map(os.fstatvfs, disks))
