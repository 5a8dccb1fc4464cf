"""WASI commands, run by the engine itself."""

import pytest

from ringfence.backends.wasm.runtime.terms import Launch, Limits, Preopen

WASI = """
(import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
(import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
(import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
(import "wasi_snapshot_preview1" "args_get" (func $args (param i32 i32) (result i32)))
(import "wasi_snapshot_preview1" "path_open"
  (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
(memory (export "memory") 1)
(data (i32.const 0) "\\00\\01\\00\\00\\08\\00\\00\\00") ;; 8 bytes at 256
"""
SAY = "(drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 16)))"
COMPONENT = """(component {imports}
  (core module $m (func (export "run") (result i32) {body}))
  (core instance $i (instantiate $m))
  (func $run (result (result)) (canon lift (core func $i "run")))
  (instance $cli (export "run" (func $run)))
  (export "wasi:cli/run@0.2.3" (instance $cli)))"""


def module(body, extra=""):
    return f'(module {WASI} {extra} (func $start (export "_start") {body}))'


@pytest.fixture(scope="module")
def run(built_python):
    from wasmtime import wat2wasm

    from ringfence.backends.wasm.runtime.engine import Engine

    engine = Engine(built_python)

    def run(code, memory=64 << 20, **launch):
        job = engine.command(
            code if isinstance(code, bytes) else bytes(wat2wasm(code)), Limits(memory)
        )
        written = []
        outcome = job.run(Launch(["tool", "abc"], written.append, written.append, **launch))
        job.discard()
        run.output = b"".join(written)
        return outcome

    return run


def test_a_module_gets_its_arguments_and_streams(run):
    assert run(module(f"(drop (call $args (i32.const 32) (i32.const 256))) {SAY}")).status == 0
    assert run.output == b"tool\0abc"
    echo = module(
        f"(drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 16))) {SAY}"
    )
    parts = iter([b"12345678", b""])
    for stdin in (b"12345678", lambda _: next(parts)):
        assert run(echo, stdin=stdin).status == 0 and run.output == b"12345678"


@pytest.mark.parametrize("status", [0, 3, 200])
def test_a_modules_status_comes_back(run, status):
    outcome = run(module(f"(call $exit (i32.const {status})) unreachable"))
    assert (outcome.ending, outcome.status) == ("exit", status)


@pytest.mark.parametrize("status", [0, 1])
def test_a_component_runs(run, status):
    outcome = run(COMPONENT.format(imports="", body=f"(i32.const {status})"))
    assert (outcome.ending, outcome.status) == ("exit", status)


@pytest.mark.parametrize(
    ("name", "writable", "made"),
    [("new", True, True), ("new", False, False), ("../new", True, False)],
)
def test_a_file_is_made_only_inside_a_writable_folder(run, tmp_path, name, writable, made):
    (tmp_path / "in").mkdir()
    create = f"""(call $exit (call $open (i32.const 3) (i32.const 0) (i32.const 64)
        (i32.const {len(name)}) (i32.const 1) (i64.const 64) (i64.const 0) (i32.const 0) (i32.const 16)))"""
    code = module(create, f'(data (i32.const 64) "{name}")')
    outcome = run(code, cwd="/w", preopens=[Preopen(str(tmp_path / "in"), "/w", writable)])
    assert outcome.status == (0 if made else 63)  # EPERM
    assert bool(list(tmp_path.rglob("new"))) == made


def test_the_cap_is_on_all_memories_together(run):
    grow = "(if (i32.lt_s (memory.grow {} (i32.const 640)) (i32.const 0)) (then unreachable))"
    code = module(grow.format(0) + grow.format(1), "(memory 0)")  # 40 MiB each
    assert run(code, memory=128 << 20).ending == "exit"
    assert run(code).ending == "memory"


@pytest.mark.parametrize("declared", ["(memory 1600)", "(table 100000 funcref)"])
def test_a_module_that_starts_too_large_is_out_of_memory(run, declared):
    assert run(module("", declared), memory=256 << 20).ending == "exit"
    assert run(module("", declared)).ending == "memory"


def test_a_table_cannot_grow_past_the_cap(run):
    grow = "(call $exit (table.grow (ref.null func) (i32.const 100000)))"
    assert run(module(grow, "(table 0 funcref)"), memory=256 << 20).status == 0
    assert run(module(grow, "(table 0 funcref)")).status == 255


def test_the_collected_heap_counts_too(run):
    code = module("(drop (array.new_default $a (i32.const 80000000)))", "(type $a (array i8))")
    assert run(code, memory=512 << 20).ending == "exit"
    assert run(code).ending == "memory"


def test_exceptions_work(run):
    code = module("(block $b (try_table (catch_all $b) (throw $t)) unreachable)", "(tag $t)")
    assert run(code).ending == "exit"


@pytest.mark.parametrize(
    ("code", "ending", "said"),
    [
        (module("unreachable"), "trap", "unreachable"),
        (module("(drop (i32.load (i32.const 65536)))"), "trap", "out of bounds"),
        (module("(drop (i32.load offset=4000000000 (i32.const -1)))"), "trap", "out of bounds"),
        (module("(call $start)"), "stack", "overflowed"),
        ("(module (func $f (call $f)) (start $f))", "stack", "overflowed"),
        (b"", "invalid", "not WebAssembly"),
        (b"(module)", "invalid", "not WebAssembly"),
        (b"\0asm\1\0\0\0\1\x7f", "invalid", "unexpected end"),
        (b"\0asm\x0d\0\1\0\1\x7f", "invalid", "not a WASI command"),
        ("(module)", "invalid", "no `_start`"),
        ("(component)", "invalid", "no `wasi:cli/run`"),
        ('(module (import "env" "system" (func)))', "invalid", "env::system"),
        ("(module (memory 1 1 shared))", "invalid", "shared memories"),
        (
            COMPONENT.format(
                imports='(import "wasi:http/outgoing-handler@0.2.0" (instance (export "handle" (func))))',
                body="(i32.const 0)",
            ),
            "invalid",
            "wasi:http",
        ),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_module_gets_a_clear_outcome(run, code, ending, said):
    outcome = run(code)
    assert outcome.ending == ending and said in outcome.message and outcome.status
    assert run(module("")).status == 0


def test_compiled_code_is_never_taken_for_a_module(run):
    import wasmtime

    from ringfence.backends.wasm.runtime.settings import configuration

    compiled = wasmtime.Module(wasmtime.Engine(configuration()), module("")).serialize()
    assert "not WebAssembly" in run(bytes(compiled)).message


def test_a_module_that_is_too_large_is_refused(run):
    assert "larger than 128 MiB" in run(bytes((128 << 20) + 1)).message


def test_a_large_module_is_compiled_once_and_again_if_its_copy_is_damaged(run, built_python):
    from pathlib import Path

    code = module(SAY, f'(data (i32.const 256) "original{"x" * 20_000}")')
    before = set(Path(built_python).glob("modules/*/*.cwasm"))
    run(code)
    (kept,) = set(Path(built_python).glob("modules/*/*.cwasm")) - before
    made = kept.stat().st_mtime_ns
    run(code)
    assert run.output == b"original" and kept.stat().st_mtime_ns == made
    kept.write_bytes(kept.read_bytes().replace(b"original", b"tampered"))
    run(code)
    assert run.output == b"original" and b"tampered" not in kept.read_bytes()
