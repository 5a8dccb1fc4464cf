"""Limits on wasm give the reasons that they give elsewhere."""

import time
from concurrent import futures

import pytest

import ringfence
from ringfence import Policy, Sandbox

WASM = Policy(isolation="wasm", timeout=20)
SPIN = "for _ in range(10**8): pass"
FILL = "for n in range(200): open(f'{n}', 'wb').write(bytes(1 << 20))"


@pytest.mark.parametrize(
    ("code", "field", "value", "reason"),
    [
        (SPIN, "timeout", 0.2, "timeout"),
        ("import time; time.sleep(20)", "timeout", 0.2, "timeout"),
        (SPIN, "cpu_time", 0.2, "cpu"),
        ("x = [bytearray(1 << 20) for _ in range(500)]", "memory", "64MiB", "memory"),
        ("for _ in range(10**5): print('x' * 999)", "output", "64KiB", "output"),
        (FILL, "disk", "4MiB", "disk"),
        ("open('big', 'wb').write(bytes(9 << 20))", "disk", "4MiB", "disk"),
        ("import time; time.sleep(20)", "lifetime", 0.3, "lifetime"),
    ],
)
@pytest.mark.timing
def test_a_limit_ends_the_run_and_names_its_field(code, field, value, reason):
    result = ringfence.run_code(f"print('before')\n{code}", WASM, **{field: value})
    assert result.reason == reason
    assert f"`{field}`" in result.message
    assert result.stdout.startswith("before\n")
    assert result.usage.wall_time < 10


@pytest.mark.timing
def test_deleted_files_count_toward_disk():
    code = """import os, time
held = [open(f"{n}", "wb") for n in range(20)]
for file in held:
    os.unlink(file.name)
    file.write(bytes(1 << 20))
time.sleep(10)"""
    assert ringfence.run_code(code, WASM, disk="4MiB").reason == "disk"


def test_a_program_that_waits_for_input_is_ended_and_the_sandbox_goes_on():
    with Sandbox(WASM) as box:
        assert box.spawn(["python", "-c", "input()"], timeout=0.2).wait().reason == "timeout"
        assert box.run_code("print(1)").stdout == "1\n"


def test_memory_is_for_all_programs_together():
    hold = ["python", "-c", "x = b'x' * (60 << 20); print(); input()"]
    with Sandbox(WASM, memory="100MiB") as box:
        first = box.spawn(hold, timeout=25)
        assert next(first.output())
        second = box.spawn(hold, timeout=25)
        with futures.ThreadPoolExecutor(2) as threads:
            ends = [threads.submit(process.wait) for process in (first, second)]
            futures.wait(ends, return_when=futures.FIRST_COMPLETED)
            for process in (first, second):
                process.close_stdin()
        assert "memory" in {end.result().reason for end in ends}


def test_a_cell_that_is_refused_memory_says_so_and_keeps_its_state():
    with Sandbox(WASM, memory="64MiB") as box:
        result = box.run_cell("x = 1; y = b'x' * (100 << 20)")
        assert (result.reason, result.error.name) == ("memory", "MemoryError")
        assert "`memory`" in result.message
        assert box.run_cell("x / 0").reason == "exited"
        assert box.run_cell("x").value == "1"


def test_open_files_are_limited():
    code = "held = [open('a', 'w') for _ in range(200)]"
    assert ringfence.run_code(code, WASM).ok
    assert "OSError" in ringfence.run_code(code, WASM, open_files=32).stderr


@pytest.mark.parametrize(
    ("limit", "reason"), [({"timeout": 0.1}, "timeout"), ({"memory": "8MiB"}, "memory")]
)
@pytest.mark.timing
def test_compiling_is_under_the_limits(limit, reason):
    import wasmtime

    branches = "(if (local.get 0) (then (local.set 0 (call $f (local.get 0)))))" * 30_000
    slow = f"""(module (func $f (param i32) (result i32) {branches} (local.get 0))
      (func (export "_start")))"""
    files = {"slow.wasm": bytes(wasmtime.wat2wasm(slow))}
    assert ringfence.run(["slow.wasm"], WASM, files=files, **limit).reason == reason


@pytest.mark.timing
def test_usage_is_the_runs_own():
    with Sandbox(WASM) as box:
        busy = box.run_code("x = b'x' * (40 << 20)\nfor _ in range(10**6): pass").usage
        idle = box.run_code("").usage
    assert busy.peak_memory > 40 << 20 > idle.peak_memory
    assert busy.cpu_time > idle.cpu_time > 0


def test_keeping_a_compiled_module_is_outside_the_disk_limit(tmp_path):
    import wasmtime

    large = (
        f'(module (memory 40) (data (i32.const 0) "{"a" * (2 << 20)}") (func (export "_start")))'
    )
    (module := tmp_path / "large.wasm").write_bytes(wasmtime.wat2wasm(large))
    assert ringfence.run([module.as_posix()], WASM, read=[tmp_path], disk="1MiB").ok


@pytest.mark.timing
def test_the_first_build_takes_nothing_from_the_lifetime(monkeypatch):
    from ringfence.backends.wasm.workers import WorkerPool

    assert ringfence.run_code("", WASM).ok
    monkeypatch.setattr(WorkerPool, "provide_python", lambda _: time.sleep(0.7))
    with Sandbox(WASM, lifetime=0.6) as box:
        monkeypatch.setattr(WorkerPool, "has_python", False)
        result = box.run_code("print(1); import time; time.sleep(20)")
    assert (result.stdout, result.reason) == ("1\n", "lifetime")
