"""The guest's parent. It counts what jobs use, holds them to `memory`, and encodes frames."""

from __future__ import annotations

import binascii
import os
import select
import struct
import threading
from typing import NoReturn

from ringfence.guest.streams import write_all
from ringfence.linux.proc import ProcessTable, ProcessUsage

TASKS = 2  # of its own
# A login shell may print first. After this line, each is a piece of the frames in base64.
OPENING = "ringfence frames follow"
PIECE = 48 << 10
# CPU microseconds, the kernel's part of them, memory, memory kills, tasks, disk.
REPORT = struct.Struct("<6Q")
_INTERVAL = 0.02
_DISKS = ("/tmp", "/var/tmp", "/dev/shm", "~")


def ask(line: int, request: bytes) -> bytes:
    """Called in the guest. Its first call marks the moment from which the disk's growth counts."""
    os.write(line, b"?")
    return os.read(line, REPORT.size)


def keep(guest: int, frames: int, line: int, memory: int | None) -> NoReturn:
    relay = threading.Thread(target=_encode, args=(frames,), daemon=True)
    relay.start()
    try:
        if os.read(line, 1):
            _count(guest, line, memory)
        relay.join(1)  # for its last words
    finally:
        os._exit(0)


def _encode(frames: int) -> None:
    write_all(1, f"\n{OPENING}\n".encode())
    while data := os.read(frames, PIECE):
        write_all(1, binascii.b2a_base64(data))


def _count(guest: int, line: int, limit: int | None) -> None:
    """Returns when the guest has ended."""
    tally = ProcessUsage(ProcessTable(os.open("/proc", os.O_RDONLY), guest))
    folders = filter(os.path.isdir, map(os.path.expanduser, _DISKS))
    disks = list({os.stat(path).st_dev: os.open(path, os.O_PATH) for path in folders}.values())
    level, is_asked = _level(disks), True
    while True:
        processes = tally.scan()
        memory = tally.police_memory(processes, limit)
        if is_asked:
            times = int(tally.cpu_time * 1e6), int(tally.kernel_time * 1e6)
            tasks, grown = sum(each.threads for each in processes), max(0, _level(disks) - level)
            os.write(line, REPORT.pack(*times, memory, tally.kills, tasks, grown))
        is_asked = bool(select.select([line], [], [], _INTERVAL)[0])
        if is_asked and not os.read(line, 1):
            return


def _level(disks: list[int]) -> int:
    """The machine is one sandbox's alone, so all that its disks gain is that sandbox's."""
    return sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in map(os.fstatvfs, disks))
