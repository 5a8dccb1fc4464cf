"""Makes jobs. Making an engine and loading Python start no thread, so a fork may follow."""

import functools
import threading

import wasmtime

from ringfence.backends.wasm.runtime import build, memories
from ringfence.backends.wasm.runtime.command import MAX_MODULE, CommandJob
from ringfence.backends.wasm.runtime.job import Job
from ringfence.backends.wasm.runtime.python import Image, PythonJob
from ringfence.backends.wasm.runtime.settings import configuration
from ringfence.backends.wasm.runtime.terms import BuildError, Limits

__all__ = ["MAX_MODULE", "Engine", "Job"]


class Engine:
    """`folder` is for compiled code, and no sandbox may be able to write in it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # Only wasmtime's own memories are copied on write, which is what makes a script start fast.
        self._quick = wasmtime.Engine(configuration())
        memories.supply(config := configuration())
        self._metered = wasmtime.Engine(config)
        memories.supply(config := configuration())
        config.memory_init_cow = False  # Its image is a file in memory, which `disk` would cap.
        self._for_commands = wasmtime.Engine(config)
        self._images: dict[bool, Image] = {}
        self._loading = threading.Lock()

    def load_python(self) -> None:
        self._image(cells=False)

    def python(self, limits: Limits, cells: bool = False) -> Job:
        return PythonJob(functools.partial(self._image, cells), limits, cells)

    def command(self, module: bytes, limits: Limits) -> Job:
        return CommandJob(self._for_commands, self._folder, module, limits)

    def _image(self, cells: bool) -> Image:
        with self._loading:
            if cells not in self._images:
                self._images[cells] = self._load(self._metered if cells else self._quick)
            return self._images[cells]

    def _load(self, engine: wasmtime.Engine) -> Image:
        try:
            return Image(engine, build.build(self._folder))
        except wasmtime.WasmtimeError:  # It was compiled for another processor.
            build.cache(self._folder).drop(build.key())
        try:
            return Image(engine, build.build(self._folder))
        except wasmtime.WasmtimeError as error:
            raise BuildError(f"wasmtime can't load Python from {self._folder}: {error}") from None
