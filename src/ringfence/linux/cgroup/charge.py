"""Tells the memory of a cgroup's programs from that of their files."""

from __future__ import annotations

import os

from ringfence.linux.cgroup.group import Cgroup

# Below this, telling file cache from the program's own memory isn't worth a read.
_SMALL = 4 << 20


class Charge:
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
