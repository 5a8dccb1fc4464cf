"""A job that runs a WASI command: a module of preview 1, or a component of preview 2."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence

import wasmtime
from wasmtime import component

from ringfence.backends.wasm.runtime import build, wasi
from ringfence.backends.wasm.runtime.cache import Cache
from ringfence.backends.wasm.runtime.job import Job
from ringfence.backends.wasm.runtime.terms import Launch, Limits, Outcome, Preopen
from ringfence.backends.wasm.runtime.wasi import Unusable

MAX_MODULE = 128 << 20
CACHE_ROOM = 512 << 20
_WORTH_KEEPING = 16 << 10  # A smaller one compiles as fast as it would load.
_MAGIC, _CORE = b"\0asm", b"\1\0\0\0"
_RUN = "wasi:cli/run@0.2.0"  # Any 0.2 matches it.

Code = wasmtime.Module | component.Component


class CommandJob(Job):
    def __init__(self, engine: wasmtime.Engine, folder: str, module: bytes, limits: Limits) -> None:
        self._engine, self._module = engine, module
        self._cache = Cache(folder, "modules", CACHE_ROOM)
        super().__init__(limits)

    def _prepare(self) -> wasmtime.Store:
        if len(self._module) > MAX_MODULE:
            raise Unusable(f"the module is larger than {MAX_MODULE >> 20} MiB; strip or split it")
        if not self._module.startswith(_MAGIC):
            raise Unusable("it is not WebAssembly; compile it for wasm32-wasip1 or wasm32-wasip2")
        self._code = self._compile()
        self._module = b""
        return self._new_store(self._engine)

    def _compile(self) -> Code:
        module = self._module
        kind: type[Code] = wasmtime.Module if module[4:8] == _CORE else component.Component
        if len(module) < _WORTH_KEEPING:
            return kind(self._engine, module)
        key = f"{build.compiler_key()}-{hashlib.sha256(module).hexdigest()}"
        if entry := self._cache.find(key):
            try:
                kept: wasmtime.Module | component.Component = build.load(kind, self._engine, entry)
                return kept
            except wasmtime.WasmtimeError:  # It is for another processor, or has just been dropped.
                self._cache.drop(key)
        code = kind(self._engine, module)  # Outside the lock, which a slow module could hog.
        compiled = code.serialize()

        def keep(folder: str) -> None:
            with open(os.path.join(folder, build.CODE), "wb") as file:
                file.write(compiled)

        if len(compiled) <= CACHE_ROOM // 2:
            self._cache.get(key, keep)
        return code

    def _execute(self, store: wasmtime.Store, launch: Launch) -> Outcome:
        launch = dataclasses.replace(launch, env={"PWD": launch.cwd, **launch.env})
        with wasi.granted(store, launch, _with_working_folder(launch.preopens, launch.cwd)):
            if isinstance(self._code, wasmtime.Module):
                return self._run_module(store, self._code)
            return self._run_component(store, self._code)

    def _run_module(self, store: wasmtime.Store, module: wasmtime.Module) -> Outcome:
        linker = wasmtime.Linker(self._engine)
        linker.define_wasi()
        # wasmtime's own takes no status above 125.
        linker.allow_shadowing = True
        takes_status = wasmtime.FuncType([wasmtime.ValType.i32()], [])
        linker.define_func("wasi_snapshot_preview1", "proc_exit", takes_status, self._leave)
        start = linker.instantiate(store, module).exports(store).get("_start")
        if not isinstance(start, wasmtime.Func) or start.type(store).params:
            raise Unusable("it exports no `_start`, so it is a library; build it as a command")
        self._started = True
        start(store)
        return self._exited(0)

    def _run_component(self, store: wasmtime.Store, code: component.Component) -> Outcome:
        linker = component.Linker(self._engine)
        linker.add_wasip2()
        instance = linker.instantiate(store, code)
        interface = instance.get_export_index(store, _RUN)
        index = interface and instance.get_export_index(store, "run", interface)
        if not (run := index and instance.get_func(store, index)):
            raise Unusable(
                "it exports no `wasi:cli/run`, so it is a library; build it as a command"
            )
        self._started = True
        return self._exited(int(getattr(run(store), "tag", None) != "ok"))


def _with_working_folder(preopens: Sequence[Preopen], cwd: str) -> list[Preopen]:
    """WASI has no working folder, but C libraries look for a relative path in the one named "."."""
    here = [Preopen(each.host, ".", each.writable) for each in preopens if each.guest == cwd]
    return [*here, *preopens]
