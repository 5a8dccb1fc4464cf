"""The usage report: how counters reach the caller from a process that is closer to the programs.

A virtual machine's init, gVisor's guest, a remote guest and a wasm worker each fill in the fields
that they can measure. A report is hostile. Its size is fixed and its numbers are unsigned integers,
and each meter reads only the fields that it has no better source for.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

_LAYOUT = struct.Struct("<c9QI???")
SIZE = _LAYOUT.size


class Report(NamedTuple):
    request: bytes = b"."  # the first byte of the request that this answers
    cpu_time: float = 0.0  # seconds, which travel as whole microseconds
    kernel_time: float = 0.0  # part of `cpu_time`
    memory: int = 0
    peak_memory: int = 0
    peak_charge: int = 0  # `peak_memory` with file cache and tmpfs counted in
    memory_kills: int = 0
    refused_tasks: int = 0
    disk: int = 0
    written: int = 0
    tasks: int = 0
    disk_full: bool = False
    is_reusable: bool = False  # a wasm worker can take another job
    is_replicating: bool = False  # a fork has forked

    def pack(self) -> bytes:
        times = int(self.cpu_time * 1e6), int(self.kernel_time * 1e6)
        return _LAYOUT.pack(self.request, *times, *self[3:])


def parse(data: bytes) -> Report:
    """Runs in the caller. Raises `SandboxError` unless `data` is exactly one report."""
    if len(data) != SIZE:
        from ringfence.errors import SandboxError  # The guests import this module too.

        raise SandboxError("its report of usage is damaged")
    request, cpu_time, kernel_time, *counts = _LAYOUT.unpack(data)
    return Report(request, cpu_time / 1e6, kernel_time / 1e6, *counts)
