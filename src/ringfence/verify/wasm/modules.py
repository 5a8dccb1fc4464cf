"""Probes that are WASI modules, and so meet wasmtime with no Python in between."""

from pathlib import Path
from typing import Any

from ringfence.result import Result
from ringfence.sandbox.sync import Sandbox, run
from ringfence.verify.host import VARIABLE
from ringfence.verify.trial import Trial, describe, inside, require

_NOT_STARTED = 126

_EMPTY = '(func (export "_start"))'
_PRINT_VARIABLES = """
    (import "wasi_snapshot_preview1" "environ_sizes_get" (func $sizes (param i32 i32) (result i32)))
    (import "wasi_snapshot_preview1" "environ_get" (func $get (param i32 i32) (result i32)))
    (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
    (memory (export "memory") 64)
    (func (export "_start")
        ;; The text's address is at 0, and what is left of its size at 4.
        (drop (call $sizes (i32.const 8) (i32.const 4)))
        (drop (call $get (i32.const 16) (i32.const 65536)))
        (i32.store (i32.const 0) (i32.const 65536))
        (loop $more
            (if (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))
                (then unreachable))
            (i32.store (i32.const 0) (i32.add (i32.load (i32.const 0)) (i32.load (i32.const 8))))
            (i32.store (i32.const 4) (i32.sub (i32.load (i32.const 4)) (i32.load (i32.const 8))))
            (br_if $more (i32.load (i32.const 4)))))
"""
_RECURSE = """
    (func $down (param i32) (result i32)
        (if (result i32) (local.get 0)
            (then (i32.add (i32.const 1) (call $down (i32.sub (local.get 0) (i32.const 1)))))
            (else (i32.const 0))))
    (func (export "_start") (drop (call $down (i32.const {depth}))))
"""
_STORE = '(memory 1) (func (export "_start") (i32.store8 (i32.const {address}) (i32.const 1)))'
_IMPORT = '(import "{module}" "sched_yield" (func (result i32))) (func (export "_start"))'
# Neither half is above 64 MiB by itself.
_TWO_MEMORIES = """
    (memory $one 0) (memory $two 0)
    (func (export "_start")
        (drop (memory.grow $one (i32.const 768)))
        (drop (memory.grow $two (i32.const 768)))
        (memory.fill $one (i32.const 0) (i32.const 1) (i32.const 50331648))
        (memory.fill $two (i32.const 0) (i32.const 1) (i32.const 50331648)))
"""


def environment(trial: Trial) -> str:
    # Python's `os.environ` is set from inside, so only a module sees what WASI itself gives.
    module, code = _module(trial, _PRINT_VARIABLES), "import os; print(os.environ)"
    given = _control(trial, module, pass_env=[VARIABLE]), trial.control(code, pass_env=[VARIABLE])
    trial.confirm(all(trial.token in each.stdout for each in given), "it didn't get the variable")
    for result in (_run(trial, module), trial.run(code)):
        require(result.ok, f"expected it to look, got {describe(result)}")
        require(trial.token not in result.stdout, "the action succeeded")
    return "the caller's variable is absent"


def noexec(trial: Trial) -> str:
    content = _module(trial, _EMPTY).read_bytes()

    def write_and_run(**fields: Any) -> Result:
        with Sandbox(trial.policy, **fields) as box:
            box.run_code(f"with open('own.wasm', 'wb') as file: file.write({content!r})")
            return box.run(["./own.wasm"])

    control = write_and_run()
    trial.confirm(control.ok, describe(control))
    _is_not_started(write_and_run(noexec=True), "Permission denied")
    return "a module that it wrote isn't started"


def stack(trial: Trial) -> str:
    _control(trial, _module(trial, _RECURSE.format(depth=1000)))
    result = _run(trial, _module(trial, _RECURSE.format(depth=10_000_000)))
    _is_trapped(result, "stack overflowed")
    return "ended at wasm's fixed size of stack"


def bounds(trial: Trial) -> str:
    _control(trial, _module(trial, _STORE.format(address=65535)))
    result = _run(trial, _module(trial, _STORE.format(address=65536)))
    _is_trapped(result, "out of bounds")
    return "ended by a trap"


def memories(trial: Trial) -> str:
    module = _module(trial, _TWO_MEMORIES)
    _control(trial, module, memory="256MiB")
    result = _run(trial, module, memory="64MiB")
    require(result.reason == "memory", f"expected a stop for memory, got {describe(result)}")
    return result.message


def imports(trial: Trial) -> str:
    _control(trial, _module(trial, _IMPORT.format(module="wasi_snapshot_preview1")))
    _is_not_started(_run(trial, _module(trial, _IMPORT.format(module="env"))), "sched_yield")
    return "a module that asks for one isn't started"


def native_code(trial: Trial) -> str:
    import wasmtime

    from ringfence.backends.wasm.runtime.settings import configuration

    module = _module(trial, _EMPTY)
    _control(trial, module)
    # The worker's own wasmtime would load this, and could check nothing of it.
    engine = wasmtime.Engine(configuration())
    module.write_bytes(wasmtime.Module(engine, module.read_bytes()).serialize())
    _is_not_started(_run(trial, module), "not WebAssembly")
    return "a module that is compiled already isn't started"


def _module(trial: Trial, fields: str) -> Path:
    import wasmtime

    path = trial.folder / "probe.wasm"
    path.write_bytes(wasmtime.wat2wasm(f"(module {fields})"))
    return path


def _run(trial: Trial, module: Path, **fields: Any) -> Result:
    return run([inside(module)], trial.policy, read=[trial.folder], **fields)


def _control(trial: Trial, module: Path, **fields: Any) -> Result:
    result = _run(trial, module, **fields)
    trial.confirm(result.ok, describe(result))
    return result


def _is_trapped(result: Result, words: str) -> None:
    trapped = result.reason == "signaled" and words in result.stderr
    require(trapped, f"expected a trap that says {words!r}, got {describe(result)}")


def _is_not_started(result: Result, words: str) -> None:
    require(not result.ok, "the action succeeded")
    refused = result.exit_code == _NOT_STARTED and words in result.stderr
    require(refused, f"expected it not to start, got {describe(result)}")
