"""Reads a container's cgroup, which only the engine may write and which also holds the guest.

The caller does so for a container on its own machine, and the guest for one elsewhere.
"""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, NamedTuple, cast

from ringfence.backends.reports import Report
from ringfence.linux.cgroup import Cgroup, CgroupV1, CgroupV2

if TYPE_CHECKING:
    from ringfence.linux.lease import Lease

_TOP = "/sys/fs/cgroup"
_PAGE = 1 << 16  # the largest that a limit is rounded to


class _Home(NamedTuple):
    fd: int


def open_folders(controllers: list[str]) -> dict[str, int]:
    """In the container: the folder of each controller."""
    is_v2 = os.path.exists(f"{_TOP}/cgroup.procs")
    return {name: os.open(_TOP if is_v2 else f"{_TOP}/{name}", os.O_RDONLY) for name in controllers}


def read(folders: dict[str, int]) -> Cgroup:
    """Call this while only the guest is in the cgroup, so that its share can be left out."""
    homes = cast("dict[str, Lease]", {name: _Home(fd) for name, fd in folders.items()})
    is_v2 = any(os.access("cgroup.controllers", os.F_OK, dir_fd=fd) for fd in folders.values())
    return (_V2 if is_v2 else _V1)(homes)


def report(group: Cgroup, tmpfs: list[str], request: bytes) -> bytes:
    """In a container on another machine: the answer to a request for usage."""
    spaces = [os.statvfs(path) for path in tmpfs]
    used = sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in spaces)
    cache, shared = group.memory_detail()
    return Report(
        cpu_time=group.cpu_time(),
        memory=max(0, group.memory() - cache - min(shared, used)),
        memory_kills=group.oom_kills(),
        tasks=group.tasks(),
        refused_tasks=group.refusals(),
        disk=used,
        disk_full=any(space.f_bfree <= space.f_blocks // 100 for space in spaces),
    ).pack()


def check(folders: dict[str, int], limits: dict[str, tuple[str, int]]) -> None:
    """An engine may drop a limit with a warning. `limits` is by controller: field, figure."""
    files = {
        "memory": ("memory.max", "memory.limit_in_bytes"),
        "pids": ("pids.max",),
        "cpu": ("cpu.max", "cpu.cfs_quota_us"),
    }
    for controller, (field, most) in limits.items():
        texts = (read(folders)._read(controller, name).split() for name in files[controller])
        found = next((words[0] for words in texts if words), b"")
        if not (found.isdigit() and int(found) <= most + _PAGE * (controller == "memory")):
            raise OSError(errno.EPERM, f"{field}: the engine did not apply the limit")


class _Borrowed(Cgroup):
    def __init__(self, homes: dict[str, Lease]) -> None:
        super().__init__(".", homes)
        self._own_cpu, self._own_memory = 0.0, 0
        self._own_cpu, self._own_memory = self.cpu_time(), self.memory() - self.memory_detail()[0]

    def memory(self) -> int:
        return max(0, super().memory() - self._own_memory)

    def tasks(self) -> int:
        return max(0, super().tasks() - 1)

    def peak(self) -> int | None:
        return None  # It can't be reset, and starts with the engine's own.

    def reset_peak(self) -> bool:
        return False

    def set_memory(self, limit: int) -> None:
        pass


class _V1(_Borrowed, CgroupV1):
    def cpu_time(self) -> float:
        return max(0.0, CgroupV1.cpu_time(self) - self._own_cpu)


class _V2(_Borrowed, CgroupV2):
    def cpu_time(self) -> float:
        return max(0.0, CgroupV2.cpu_time(self) - self._own_cpu)
