"""Linear memories that we map ourselves, so that all of a job's count against one cap."""

import ctypes
import itertools
import threading
from typing import Any

import wasmtime
from wasmtime import _ffi as ffi

from ringfence.platform import virtual_memory

_PAGE = 1 << 16
_current = threading.local()  # A job's memories are made on its own thread.
_live: dict[int, "Memory"] = {}
_numbers = itertools.count(1)


class Budget:
    def __init__(self, cap: int | None) -> None:
        self.cap, self.used = cap, 0
        self.refused = False
        self.memories: list[Memory] = []

    def charge_this_thread(self) -> None:
        _current.budget = self

    def take(self, size: int) -> bool:
        if self.cap is not None and self.used + size > self.cap:
            self.refused = True
            return False
        self.used += size
        return True


class Memory:
    """Compiled code checks few bounds: it relies on all beyond `size` being reserved and shut."""

    def __init__(self, budget: Budget, capacity: int, guard: int) -> None:
        self.budget, self.capacity, self.size = budget, capacity, 0
        self._span = guard + capacity + guard
        self._start = virtual_memory.reserve(self._span)
        if not self._start:
            raise MemoryError
        self.base = self._start + guard

    def grow(self, size: int) -> bool:
        more = size - self.size
        if more < 0 or size % _PAGE or not self.budget.take(more):
            return False
        if size > self.capacity or (
            more and not virtual_memory.commit(self.base + self.size, more)
        ):
            self.budget.used -= more
            return False
        self.size = size
        return True

    def view(self) -> memoryview:
        return memoryview((ctypes.c_char * self.size).from_address(self.base)).cast("B")

    def release(self) -> None:
        self.size = 0
        virtual_memory.release(self._start, self._span)


def supply(config: wasmtime.Config) -> None:
    creator = ffi.wasmtime_memory_creator_t(None, _create)
    ffi.wasmtime_config_host_memory_creator_set(config.ptr(), ctypes.byref(creator))


def _refusal() -> int:
    error = ffi.wasmtime_error_new(b"there is no room for that much memory")
    return ctypes.cast(error, ctypes.c_void_p).value or 0


# ctypes turns an exception in a callback into an arbitrary result, so these let none out.


def _on_create(_: int, request: Any, made: Any) -> int:
    try:
        asked, budget = request[0], _current.budget
        if not asked.reserved_size_in_bytes:
            return _refusal()
        memory = Memory(budget, asked.reserved_size_in_bytes, asked.guard_size_in_bytes)
        if not memory.grow(asked.minimum):
            memory.release()
            return _refusal()
        _live[number := next(_numbers)] = memory
        budget.memories.append(memory)
        made[0] = ffi.wasmtime_linear_memory_t(number, _describe, _grow, _finalize)
    except BaseException:
        return _refusal()
    return 0


def _on_describe(number: int, size: Any, capacity: Any) -> int:
    memory = _live[number]
    size[0], capacity[0] = memory.size, memory.capacity
    return memory.base


def _on_grow(number: int, size: int) -> int:
    try:
        return 0 if _live[number].grow(size) else _refusal()
    except BaseException:
        return _refusal()


_create = ffi.wasmtime_new_memory_callback_t(_on_create)
_describe = ffi.wasmtime_memory_get_callback_t(_on_describe)
_grow = ffi.wasmtime_memory_grow_callback_t(_on_grow)
_finalize = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda number: _live.pop(number).release())
