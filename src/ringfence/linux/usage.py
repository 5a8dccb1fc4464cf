"""Measures a sandbox's processes from outside, through a descriptor of the /proc that it sees.

Where there is no cgroup, `ProcessUsage` counts and enforces what one would.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
from collections.abc import Iterator
from time import clock_gettime_ns
from typing import NamedTuple

from ringfence.linux import calls, proc

_PAGE = os.sysconf("SC_PAGE_SIZE")

_SCHEDULER_CLOCK = 2  # the kind that `clock_getcpuclockid` gives

_SLOW_SCAN_EVERY = 0.1


class Process(NamedTuple):
    pid: str  # its folder in /proc: "12", or "12/task/13" if its first thread has ended
    threads: int
    resident: int  # bytes, with all that it shares
    copy_of: int  # its parent, if it has executed nothing since the fork; else 0

    @property
    def number(self) -> int:
        return int(self.pid.partition("/")[0])


class ProcessTable:
    """Every process but the guest: all in `procfs` if the guest is pid 1, else its descendants."""

    def __init__(self, procfs: int, guest_pid: int = 1) -> None:
        self._proc = procfs
        self._guest = guest_pid

    def scan(self) -> tuple[list[Process], float, float]:
        """The processes; their CPU seconds, with those of the reaped; and the kernel's part."""
        found, user, kernel = [], 0, 0
        for pid in self._pids():
            if not (stat := proc.stat(pid, self._proc)):
                continue
            ticks = stat.reaped_ticks
            user, kernel = user + ticks[0], kernel + ticks[1]
            if pid != self._guest:
                ticks = stat.own_ticks
                user, kernel = user + ticks[0], kernel + ticks[1]
                folder, resident = str(pid), stat.resident_pages * _PAGE
                if stat.is_zombie and stat.is_running:
                    folder = self._living_thread(pid)
                    resident = _kilobytes(self._read(f"{folder}/status"), b"VmRSS")
                copy_of = stat.parent if stat.is_copy else 0
                found.append(Process(folder, stat.threads, resident, copy_of))
        return found, proc.seconds(user + kernel), proc.seconds(kernel)

    def memory(self, process: Process) -> int:
        """A process's share of the memory that no file backs, so that shared pages count once."""
        if text := self._read(f"{process.pid}/smaps_rollup"):
            return _kilobytes(text, b"Pss_Anon", b"Pss_Shmem", b"SwapPss")
        # A process can make that file unreadable, and is then charged for all that it maps.
        return _kilobytes(self._read(f"{process.pid}/status"), b"RssAnon", b"RssShmem", b"VmSwap")

    def nameless_files(self) -> Iterator[os.stat_result]:
        """Files that are held but in no folder: deleted ones, memfds and shared memory.

        Only root may look at those that are mapped and no longer open.
        """
        seen = set()
        for pid in self._pids():
            for name in self._held_files(pid) if pid != self._guest else ():
                try:
                    found = os.stat(name, dir_fd=self._proc)
                except OSError:
                    continue
                if not found.st_nlink and (found.st_dev, found.st_ino) not in seen:
                    seen.add((found.st_dev, found.st_ino))
                    yield found

    def _held_files(self, pid: int) -> list[str]:
        folders = (f"{pid}/fd", f"{pid}/map_files") if os.geteuid() == 0 else (f"{pid}/fd",)
        return [
            f"{folder}/{name}" for folder in folders for name in proc.listdir(folder, self._proc)
        ]

    def written(self) -> int:
        """Bytes sent to disk by the processes that exist, and the children they waited for."""
        total = 0
        for pid in self._pids():
            text = self._read(f"{pid}/io") if pid != self._guest else b""
            total += int(proc.field(text, b"write_bytes") or 0)
        return total

    def kill(self, process: Process) -> None:
        with contextlib.suppress(OSError):
            fd = os.open(str(process.number), os.O_RDONLY, dir_fd=self._proc)
            try:
                calls.pidfd_send_signal(fd, signal.SIGKILL)
            finally:
                os.close(fd)

    def _living_thread(self, pid: int) -> str:
        others = [thread for thread in proc.threads(pid, self._proc) if thread != pid]
        return f"{pid}/task/{others[0]}" if others else str(pid)

    def _pids(self) -> list[int]:
        if self._guest == 1:
            return proc.pids(self._proc)
        found = [self._guest]
        for pid in found:
            found += proc.children(pid, self._proc)
        return list(dict.fromkeys(found))  # An orphan may move to another parent during the scan.

    def _read(self, name: str) -> bytes:
        return proc.read(name, self._proc)


def _is_replicating(processes: list[Process]) -> bool:
    """Whether a copy of one of these has made a copy in turn. A pool's workers don't do that."""
    originals = {process.number: process.copy_of for process in processes}
    return any(originals.get(parent) in originals for parent in originals.values())


def _kilobytes(text: bytes, *keys: bytes) -> int:
    return sum(int(proc.field(text, key) or 0) for key in keys) * 1024


class ActivityCheck:
    """Tells whether any of some processes has run, for a hundredth of the cost of a scan.

    Processes that haven't run can't have forked, so their own CPU clocks are all there is to
    read.
    """

    def __init__(self, pids: list[int]) -> None:
        self._clocks = [~pid << 3 | _SCHEDULER_CLOCK for pid in pids]
        self._times = [*map(clock_gettime_ns, self._clocks)]

    def has_moved(self) -> bool:
        try:
            return [*map(clock_gettime_ns, self._clocks)] != self._times
        except OSError:  # One has ended.
            return True


def take(guest: int, tasks: int) -> ActivityCheck | None:
    """A check on the process behind the pidfd `guest` and its descendants, with `tasks` threads.

    None if they are changing, or if this /proc doesn't show them all.
    """
    try:
        procfs = os.open("/proc", os.O_RDONLY)
        try:
            return _take(procfs, guest, tasks)
        finally:
            os.close(procfs)
    except (OSError, ValueError):
        return None


def _take(procfs: int, guest: int, tasks: int) -> ActivityCheck | None:
    if os.readlink("self", dir_fd=procfs) != str(os.getpid()):
        return None  # This /proc belongs to another pid namespace.
    if (pid := int(proc.field(proc.read(f"self/fdinfo/{guest}", procfs), b"Pid"))) <= 1:
        return None
    table = ProcessTable(procfs, pid)
    found = table.scan()[0]
    activity_check = ActivityCheck([pid, *(process.number for process in found)])
    # A fork before a clock was read is in the second scan, and one after it moves that clock.
    is_whole = table.scan()[0] == found and sum(process.threads for process in found) >= tasks
    return activity_check if is_whole else None


class ProcessUsage:
    """The CPU time and memory of a sandbox that has no cgroup, over repeated scans."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self.cpu_time = self.kernel_time = 0.0
        self.is_replicating = False
        self.kills = self._nameless = 0
        self._lost = self._last_scanned_cpu = self._next_slow_scan = 0.0
        self._victims: set[str] = set()

    def scan(self) -> list[Process]:
        processes, cpu, self.kernel_time = self._table.scan()
        # The sum falls when a process ends that nobody waits for, but what it used stays used.
        # A fall that lasts for one scan is only a child that was reaped in the middle of it.
        self._lost += max(0.0, self.cpu_time - self._lost - max(cpu, self._last_scanned_cpu))
        self.cpu_time = max(self.cpu_time, cpu + self._lost)
        self._last_scanned_cpu = cpu
        self.is_replicating = _is_replicating(processes)
        return processes

    def police_memory(self, processes: list[Process], limit: int | None) -> int:
        """As a cgroup does, kill the largest process while over `limit`. Returns the total."""
        if (now := time.monotonic()) >= self._next_slow_scan and processes:
            files = self._table.nameless_files()
            self._nameless = sum(f.st_blocks * 512 for f in files if f.st_dev == _memfd_device())
            self._next_slow_scan = now + max(_SLOW_SCAN_EVERY, 10 * (time.monotonic() - now))
        self._victims &= {process.pid for process in processes}
        living = [process for process in processes if process.pid not in self._victims]
        shares = sorted((self._table.memory(process), process) for process in living)
        # A mapped memfd is in both figures, so only the larger of the two can be relied on.
        total = used = max(sum(size for size, _ in shares), self._nameless if living else 0)
        while limit is not None and used > limit and shares:
            size, process = shares.pop()
            self._table.kill(process)
            self._victims.add(process.pid)
            self.kills += 1
            used -= size
            self._nameless = 0
        return total


@functools.cache
def _memfd_device() -> int:
    probe = calls.memfd_create("probe")
    try:
        return os.fstat(probe).st_dev
    finally:
        os.close(probe)
