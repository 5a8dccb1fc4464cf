"""A job that runs Python, and the host's side of the functions that it imports."""

import dataclasses
import marshal
import os
import threading
from collections.abc import Callable
from typing import Any

import wasmtime
from wasmtime import component

from ringfence.backends.wasm.runtime import build, interrupts, wasi
from ringfence.backends.wasm.runtime.job import OUT_OF_MEMORY, STACK_OVERFLOW, Job
from ringfence.backends.wasm.runtime.terms import LIBRARY, Launch, Limits, Outcome, Preopen
from ringfence.guest import wire

_IMPORTS = ("sleep", "receive", "send", "call-tool", "locate", "leave")
_NO_MEMORY = 256  # in place of a status
_MOST_RECEIVED = 1 << 20
_NO_TOOLS = b'{"denied": "this sandbox was granted no tools"}\n'
_current = threading.local()


class Image:
    """Compiled Python, loaded into one engine."""

    def __init__(self, engine: wasmtime.Engine, entry: str) -> None:
        self.engine = engine
        self.library = Preopen(os.path.join(entry, build.LIBRARY), LIBRARY)
        self.code = build.load(component.Component, engine, entry)
        self.linker = component.Linker(engine)
        self.linker.add_wasip2()
        with self.linker.root() as root:
            for name in _IMPORTS:
                root.add_func(name, _forward("on_" + name.replace("-", "_")))


def _forward(method: str) -> Callable[..., Any]:
    def call(_: object, *arguments: object) -> Any:
        try:
            return getattr(_current.job, method)(*arguments)
        except Exception as error:  # The bindings would keep any other kind in a global.
            raise wasmtime.WasmtimeError(f"a call to the host failed: {error!r}") from None

    return call


class PythonJob(Job):
    def __init__(self, image: Callable[[], Image], limits: Limits, cells: bool) -> None:
        self._image, self._cells = image, cells
        self._woken = threading.Event()
        self._flags: interrupts.Flags | None = None
        self._located = False
        super().__init__(limits)

    def interrupt(self) -> bool:
        with self._alive:
            if not self._flags or not self._budget.memories[0].size:
                return False
            self._flags.trip(self._budget.memories[0].view())
        self._woken.set()
        return True

    def _prepare(self) -> wasmtime.Store:
        _current.job = self
        image = self._image()
        self._library = image.library
        store = self._new_store(image.engine, None if self._cells else self._budget.cap)
        store.set_wasi(wasmtime.WasiConfig())
        instance = image.linker.instantiate(store, image.code)
        rehearse, run = instance.get_func(store, "rehearse"), instance.get_func(store, "run")
        assert rehearse and run
        if self._launches.empty():
            rehearse(store)
        self._run = run
        return store

    def _execute(self, store: wasmtime.Store, launch: Launch) -> Outcome:
        self._launch = launch
        spec = {
            "argv": list(launch.argv),
            "env": dict(launch.env),
            "cwd": launch.cwd,
            "source": launch.source,
            "prelude": launch.prelude,
            "tools": launch.tools is not None,
            "cells": self._cells,
        }
        # The job spec carries the arguments.
        bare = dataclasses.replace(launch, argv=["python"], env={})
        with wasi.granted(store, bare, [*launch.preopens, self._library]):
            self._started = True
            status = self._run(store, marshal.dumps(spec, wire.MARSHAL_VERSION).decode("latin-1"))
        return OUT_OF_MEMORY if status == _NO_MEMORY else Outcome("exit", status & 0xFF)

    def _exited(self, status: int) -> Outcome:
        return Outcome("exit", status & 0xFF)  # A MemoryError may have been dealt with long ago.

    def _trapped(self, cause: str, backtrace: str) -> Outcome:
        # C's own stack is at the bottom of memory, so it overflows to the very top.
        if "memory fault at wasm address 0xfff" in cause:
            return STACK_OVERFLOW
        if any(name in backtrace for name in ("alloc_error", "rust_oom", "cabi_realloc")):
            return OUT_OF_MEMORY
        return super()._trapped(cause, backtrace)

    # The program can call these with anything, at any time.

    def on_sleep(self, seconds: float) -> None:
        if seconds > 0 and self._woken.wait(min(seconds, threading.TIMEOUT_MAX)):
            self._woken.clear()

    def on_receive(self, most: int) -> str:
        read = self._launch.requests
        return read(min(most, _MOST_RECEIVED)).decode("latin-1") if read and most else ""

    def on_send(self, data: str) -> None:
        if self._launch.answers:
            self._launch.answers(data.encode("latin-1"))

    def on_call_tool(self, request: str) -> str:
        ask = self._launch.tools
        return (ask(request.encode("latin-1")) if ask else _NO_TOOLS).decode("latin-1")

    def on_locate(self, *landmarks: int) -> None:
        if self._cells and not self._located:
            self._located = True
            self._flags = interrupts.locate(self._budget.memories[0].view(), *landmarks)

    def on_leave(self, status: int) -> None:
        self._leave(status)
