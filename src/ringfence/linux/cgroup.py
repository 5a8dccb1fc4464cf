"""One sandbox's cgroup, on v1 or v2: its limits and its counters.

Samples are frequent, so the files are read and written with as few system calls as it takes.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ringfence.linux.lease import Lease

_CHUNK = 16384
_SIGKILL = 9  # Importing `signal` costs more than making a cgroup.

_PERIOD = 100_000  # Microseconds; the kernel's default, so it is never written.
_LEAST_QUOTA = 1000
_MOST_PIDS = 4 * 1024 * 1024
_MOST_BYTES = 2**62  # The kernel would wrap a longer number round.
_PATIENCE = 2.0

# Below this, telling file cache from the program's own memory isn't worth a read.
_SMALL = 4 << 20


def read(path: str, dir_fd: int | None = None) -> str:
    """The whole of a file that may hold many records."""
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(fd, _CHUNK), b"")))
    finally:
        os.close(fd)


def read_record(path: str, dir_fd: int) -> bytes:
    """A counter's file, which the kernel hands over in one read."""
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        return os.read(fd, _CHUNK)
    finally:
        os.close(fd)


def write(path: str, value: object, dir_fd: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=dir_fd)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def attempts(patience: float) -> Iterator[None]:
    """Yield at once, then ever more slowly for `patience` seconds: v1 has nothing to wait on."""
    deadline = time.monotonic() + patience
    pause = 0.0002
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 0.02)
        yield


def remove(path: str, patience: float) -> None:
    """Remove a sandbox's group, ending what is left in it. One that stays is for a later sweep."""
    for _ in attempts(patience):
        try:
            os.rmdir(path)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:
                return
        _kill_members(path)


def _kill_members(path: str) -> None:
    with contextlib.suppress(OSError):
        write(f"{path}/cgroup.kill", 1)
        return
    with contextlib.suppress(OSError):
        for pid in map(int, read(f"{path}/cgroup.procs").split()):
            if pid:  # Zero stands for a process in a pid namespace that we can't see.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, _SIGKILL)


def clear(folder: str, patience: float) -> None:
    """Remove a leased folder with all the sandboxes' groups in it."""
    with contextlib.suppress(OSError):
        with os.scandir(folder) as entries:
            groups = [entry.path for entry in entries if entry.is_dir()]
        for group in groups:
            remove(group, patience)
        os.rmdir(folder)


class Cgroup(ABC):
    """A group named `name` in the leased folder of each controller in `homes`.

    A counter reads 0 when its controller is missing, and once the group is removed.
    """

    _ENTRY: str
    _USAGE: str
    _PEAK: str
    _OOM_EVENTS: str

    def __init__(self, name: str, homes: dict[str, Lease]) -> None:
        self._name = name
        self._homes = homes
        self._made: list[Lease] = []
        self._limit = _MOST_BYTES

    def make(self, memory: int | None, processes: int | None, cpus: float | None) -> None:
        """Make the folders and set the limits. `Cgroups.create` calls this."""
        for home in dict.fromkeys(self._homes.values()):
            os.mkdir(self._name, dir_fd=home.fd)
            self._made.append(home)
        if memory is not None:
            self.set_memory(memory)
        if processes is not None and "pids" in self._homes:
            self._write("pids", "pids.max", min(processes, _MOST_PIDS))
        if cpus is not None:
            self.set_cpus(cpus)

    def set_cpus(self, cpus: float) -> None:
        if "cpu" in self._homes:
            self._set_quota(max(round(cpus * _PERIOD), _LEAST_QUOTA))

    def open_entries(self) -> list[int]:
        """Descriptors, for the caller to close. A single-threaded process joins by writing b"0".

        The kernel checks the rights of who opened them, not of who writes.
        """
        entries: list[int] = []
        try:
            for home in self._made:
                entries.append(os.open(f"{self._name}/{self._ENTRY}", os.O_WRONLY, dir_fd=home.fd))
        except BaseException:
            for fd in entries:
                os.close(fd)
            raise
        return entries

    @abstractmethod
    def cpu_time(self) -> float:
        """Seconds of CPU used by all that was ever in the group."""

    def memory(self) -> int:
        """Bytes charged now, file cache and tmpfs included."""
        return int(self._read("memory", self._USAGE) or 0)

    def memory_detail(self) -> tuple[int, int]:
        """The parts of `memory` that are reclaimable file cache, and shared memory or tmpfs."""
        stat = self._read("memory", "memory.stat")
        return _field(stat, b"active_file") + _field(stat, b"inactive_file"), _field(stat, b"shmem")

    def peak(self) -> int | None:
        """The highest `memory` since the start or `reset_peak`; None if the kernel doesn't say."""
        text = self._read("memory", self._PEAK)
        return int(text) if text else None

    @abstractmethod
    def reset_peak(self) -> bool:
        """Start `peak` again from the current charge; false if this kernel can't."""

    def oom_kills(self) -> int:
        """How many members the kernel has killed for lack of memory."""
        return _field(self._read("memory", self._OOM_EVENTS), b"oom_kill")

    def set_memory(self, limit: int) -> None:
        """Move the limit. A lowering that what is in use doesn't allow is ignored."""
        limit = min(limit, _MOST_BYTES)
        if limit == self._limit or "memory" not in self._homes:
            return
        if self._move_limit(limit):
            self._limit = limit

    def tasks(self) -> int:
        """Processes and threads in the group now."""
        return int(self._read("pids", "pids.current") or 0)

    def refusals(self) -> int:
        """How many forks the process limit has refused."""
        return _field(self._read("pids", "pids.events"), b"max")

    def remove(self) -> None:
        """Remove the group, killing any member that is left."""
        made, self._made, self._homes = self._made, [], {}
        for home in made:
            if home.fd >= 0:  # In a forked child, the group is still the parent's.
                remove(f"{home.path}/{self._name}", _PATIENCE)

    @abstractmethod
    def _move_limit(self, limit: int) -> bool: ...

    @abstractmethod
    def _set_quota(self, quota: int) -> None: ...

    def _read(self, controller: str, file: str) -> bytes:
        home = self._homes.get(controller)
        if home is None:
            return b""
        try:
            return read_record(f"{self._name}/{file}", home.fd)
        except OSError as error:
            # An older kernel lacks the file, or another thread has just removed the group.
            if error.errno in (errno.ENOENT, errno.ENODEV) or home.fd < 0:
                return b""
            raise

    def _write(self, controller: str, file: str, value: object) -> None:
        write(f"{self._name}/{file}", value, self._homes[controller].fd)


class CgroupV1(Cgroup):
    _ENTRY = "tasks"  # Moving only oneself, as a thread, skips a lock that stalls every fork.
    _USAGE = "memory.usage_in_bytes"
    _PEAK = "memory.max_usage_in_bytes"
    _OOM_EVENTS = "memory.oom_control"

    def cpu_time(self) -> float:
        return int(self._read("cpuacct", "cpuacct.usage") or 0) / 1e9

    def reset_peak(self) -> bool:
        if "memory" not in self._homes:
            return False
        self._write("memory", self._PEAK, 0)
        return True

    def _move_limit(self, limit: int) -> bool:
        # The limit on memory plus swap may never be the lower of the two.
        if limit > self._limit:
            self._limit_with_swap(limit)
            self._write("memory", "memory.limit_in_bytes", limit)
            return True
        try:
            self._write("memory", "memory.limit_in_bytes", limit)
        except OSError as error:
            if error.errno == errno.EBUSY:
                return False
            raise
        self._limit_with_swap(limit)
        return True

    def _limit_with_swap(self, limit: int) -> None:
        try:
            self._write("memory", "memory.memsw.limit_in_bytes", limit)
        except OSError as error:
            # Swap isn't accounted, or some is in use. The inherited swappiness of 0 still holds.
            if error.errno not in (errno.ENOENT, errno.EBUSY):
                raise

    def _set_quota(self, quota: int) -> None:
        try:
            self._write("cpu", "cpu.cfs_quota_us", quota)
        except OSError as error:
            if error.errno != errno.EINVAL:  # A parent's quota is tighter, and binds us too.
                raise


class CgroupV2(Cgroup):
    _ENTRY = "cgroup.procs"
    _USAGE = "memory.current"
    _PEAK = "memory.peak"
    _OOM_EVENTS = "memory.events"

    # A reset counts only for reads through the descriptor that made it.
    _peak_fd: int | None = None

    def cpu_time(self) -> float:
        return _field(self._read("cpuacct", "cpu.stat"), b"usage_usec") / 1e6

    def peak(self) -> int | None:
        return super().peak() if self._peak_fd is None else int(os.pread(self._peak_fd, 32, 0))

    def reset_peak(self) -> bool:
        if "memory" not in self._homes:
            return False
        try:
            if self._peak_fd is None:
                path = f"{self._name}/{self._PEAK}"
                self._peak_fd = os.open(path, os.O_RDWR, dir_fd=self._homes["memory"].fd)
            os.write(self._peak_fd, b"0")
        except OSError:  # Before Linux 6.12.
            self._close_peak()
        return self._peak_fd is not None

    def remove(self) -> None:
        self._close_peak()
        super().remove()

    def _close_peak(self) -> None:
        fd, self._peak_fd = self._peak_fd, None
        if fd is not None:
            os.close(fd)

    def _move_limit(self, limit: int) -> bool:
        if self._limit == _MOST_BYTES:
            with contextlib.suppress(FileNotFoundError):  # A kernel without swap.
                self._write("memory", "memory.swap.max", 0)
        # Lowering memory.max kills until the group fits; memory.high only reclaims.
        if limit < self._limit and self.memory() > limit:
            self._write("memory", "memory.high", limit)
            self._write("memory", "memory.high", "max")
            if self.memory() > limit:
                return False
        self._write("memory", "memory.max", limit)
        return True

    def _set_quota(self, quota: int) -> None:
        self._write("cpu", "cpu.max", quota)


def _field(text: bytes, key: bytes) -> int:
    """The number on the line "key number", or 0."""
    rest = (b"\n" + text).partition(b"\n" + key + b" ")[2]
    return int(rest.partition(b"\n")[0] or 0)


class Charge:
    """Tells the memory of a cgroup's programs from that of their files, which is charged too.

    `tmpfs` is a descriptor of the sandbox's scratch space, if that is in memory.
    """

    def __init__(self, group: Cgroup, limit: int | None, tmpfs: int | None) -> None:
        self._group, self._limit, self._tmpfs = group, limit, tmpfs
        self.in_tmpfs = self.peak_with_files = 0
        self._cache = self._refund = 0
        self._has_peak = True

    def reset_peak(self) -> None:
        self._has_peak, self._cache = self._group.reset_peak(), 0

    def read_tmpfs(self) -> bool:
        """Update `in_tmpfs`, and return whether it is full."""
        if self._tmpfs is None:
            return False
        space = os.fstatvfs(self._tmpfs)
        self.in_tmpfs = (space.f_blocks - space.f_bfree) * space.f_frsize
        return space.f_bfree <= space.f_blocks // 100 or not space.f_ffree

    def read_memory(self) -> tuple[int, int]:
        """The program's memory now and at its peak: the cgroup's charge, less its files."""
        group = self._group
        memory, peak = group.memory(), (self._has_peak and group.peak()) or 0
        self.peak_with_files = peak
        if max(memory, peak) > _SMALL or self._refund:
            cache, shared = group.memory_detail()
            refund = min(shared, self.in_tmpfs)
            if self._limit is not None and refund != self._refund:
                # Files on tmpfs are charged as memory, but they have their own limit.
                group.set_memory(self._limit + refund)
            self._refund = refund
            self._cache = max(self._cache, cache + refund)
            memory, peak = memory - cache - refund, peak - self._cache
        return max(0, memory), max(0, peak)
