"""The calls of a Sandbox, on wasm."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import leftovers
import pytest

import ringfence
from ringfence import Policy, Sandbox, Unavailable, aio

WASM = Policy(isolation="wasm")
GREETER = """(module
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (memory (export "memory") 1)
  (data (i32.const 0) "\\10\\00\\00\\00\\03\\00\\00\\00") (data (i32.const 16) "hi\\n")
  (func (export "_start")
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))
    (call $exit (i32.const 3))))"""


def module(text):
    import wasmtime

    return bytes(wasmtime.wat2wasm(text))


@pytest.mark.parametrize("field", ["isolation", "backend"])
def test_either_field_chooses_it(field):
    result = ringfence.run_code("import sys; print(sys.platform)", **{field: "wasm"})
    assert (result.stdout, result.backend) == ("wasi\n", "wasm")
    assert result.enforced["network"] == "wasi"
    assert result.enforced["seccomp"] == "not applicable"


def test_a_run_has_input_variables_a_folder_and_live_output(monkeypatch):
    monkeypatch.setenv("CANARY", "the caller's")
    code = """import os, sys
print(len(sys.stdin.read()), os.environ["A"], os.getcwd(), "CANARY" in os.environ)
print("warned", file=sys.stderr)"""
    seen = {"stdout": "", "stderr": ""}

    def on_output(stream, text):
        seen[stream] += text

    with Sandbox(WASM) as box:
        box.files.mkdir("sub")
        box.run_code(code, stdin=b"x" * (9 << 20), env={"A": "b"}, cwd="sub", on_output=on_output)
        assert box.run_code("", cwd="absent").exit_code == 126
    assert seen == {"stdout": f"{9 << 20} b /workspace/sub False\n", "stderr": "warned\n"}


def test_a_module_is_found_as_the_sandbox_sees_it(tmp_path):
    (tool := tmp_path / "tool.wasm").write_bytes(module(GREETER))
    for result in (
        ringfence.run(["tool.wasm"], WASM, files={"tool.wasm": tool}),
        ringfence.run(["./tool.wasm"], WASM, workspace=tmp_path),
        ringfence.run([tool], WASM, read=[tool]),
        ringfence.run(["tool.wasm"], WASM, read=[tmp_path], env={"PATH": str(tmp_path)}),
    ):
        assert (result.stdout, result.exit_code) == ("hi\n", 3)
    unseen = ringfence.run([tool], WASM)
    assert unseen.exit_code == 127
    assert "command not found" in unseen.stderr


def test_noexec_runs_no_module_from_a_writable_folder(tmp_path):
    (tmp_path / "tool.wasm").write_bytes(module(GREETER))
    policy = WASM.replace(workspace=tmp_path, noexec=True)
    assert ringfence.run(["tool.wasm"], policy, workspace_mode="read").stdout == "hi\n"
    assert "Permission denied" in ringfence.run(["tool.wasm"], policy).stderr


def test_presets_are_enforced_or_refused():
    assert ringfence.run_code("", Policy.preset("strict"), isolation="wasm").ok
    with pytest.raises(Unavailable, match=r"^host_network: "):
        ringfence.run_code("", Policy.preset("trust-high"), isolation="wasm")


def test_a_broken_module_and_a_trap_are_results():
    trap = module('(module (func (export "_start") unreachable))')
    with Sandbox(WASM) as box:
        box.files.write("broken.wasm", trap[:-3])
        box.files.write("trap.wasm", trap)
        assert box.run(["broken.wasm"]).exit_code == 126
        result = box.run(["trap.wasm"])
    assert (result.reason, result.signal) == ("signaled", signal.SIGABRT)
    assert "unreachable" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["-c", "import sys; print(sys.argv)", "a"], "['-c', 'a']\n"),
        (["-u", "main.py", "a"], "__main__ ['a']\n"),
        (["-m", "main", "a"], "__main__ ['a']\n"),
        ([], "from stdin\n"),
    ],
)
def test_python_is_a_command(arguments, printed):
    files = {"main.py": "import sys; print(__name__, sys.argv[1:])"}
    result = ringfence.run(["python", *arguments], WASM, files=files, stdin="print('from stdin')")
    assert result.stdout == printed


def test_nothing_carries_over_to_the_next_sandbox():
    plant = """import builtins, os, sys
builtins.left = 1
sys.stdin.read(1)
for folder in (".", "/tmp", os.environ["HOME"]):
    open(folder + "/left", "w").close()"""
    look = """import builtins, os, sys
found = [os.listdir(folder) for folder in (".", "/tmp", os.environ["HOME"])]
print(hasattr(builtins, "left"), repr(sys.stdin.read()), found)"""
    ringfence.run_code(plant, WASM, stdin="unread" * 100_000).check()
    assert ringfence.run_code(look, WASM, stdin="new").stdout == "False 'new' [[], [], []]\n"


@pytest.mark.timing
def test_cells_keep_their_state_through_a_timeout():
    with Sandbox(WASM) as box:
        box.run_cell("import time; x = 41").check()
        for stuck in ("while True: pass", "time.sleep(20)"):
            assert box.run_cell(stuck, timeout=0.1).reason == "timeout"
        after = box.run_cell("x + 1")
    assert (after.value, after.restarted) == ("42", False)


def test_a_spawned_program_talks_and_is_ended_alone():
    with Sandbox(WASM) as box:
        echo = box.spawn(["python", "-c", "while True: print(input().upper())"])
        sleeper = box.spawn(["python", "-c", "import time; time.sleep(20)"])
        sleeper.signal(signal.SIGTERM)
        assert sleeper.wait().signal == signal.SIGTERM
        echo.write("a\n")
        assert next(echo.output()).startswith("A")
        echo.signal(signal.SIGINT)
        assert echo.wait().signal == signal.SIGINT


def test_batches_and_the_async_calls():
    jobs = [{"id": str(n), "code": f"print({n})"} for n in range(12)]
    results = ringfence.run_many(jobs, WASM, workers=4)
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(12)]
    assert asyncio.run(aio.run_code("print(1)", WASM)).stdout == "1\n"


def test_tools_are_called_through_the_gate_and_recorded(tmp_path):
    gate = ringfence.Gate()

    @gate.tool(read_only=True)
    def double(n: int) -> int:
        return 2 * n

    code, log = "from ringfence_tools import double; print(double(n=21))", tmp_path / "log"
    grant = gate.grant(["double"], uses=2)
    with Sandbox(WASM, grant=grant, audit=log) as box:
        assert box.run_code(code).stdout == box.run_cell(code).stdout == "42\n"
        assert [denial.kind for denial in box.run_code(code).denials] == ["tool"]
    assert not ringfence.run_code(code, WASM).ok
    assert "double" in log.read_text()


def test_what_wasm_lacks_is_refused_with_the_fix():
    with Sandbox(WASM) as box:
        for call, words in [
            (lambda: box.run("ls"), "no shell"),
            (lambda: box.shell("ls"), "no shell"),
            (lambda: box.run_code("ls", language="bash"), "no shell"),
            (lambda: box.run_code("1", language="javascript"), "language:"),
            (lambda: box.run_cell("1", language="javascript"), "language:"),
            (lambda: box.spawn(["python"], pty=True), "pty:"),
            (lambda: box.expose(8000), "expose:"),
        ]:
            with pytest.raises(Unavailable, match=f'{words}.*isolation="process"'):
                call()
        assert box.run_code("print(1)").ok


@pytest.mark.parametrize(
    "field",
    [
        {"allow_hosts": ["example.com"]},
        {"host_network": True},
        {"seccomp": "default"},
        {"non_root": True},
        {"stack": "1MiB"},
        {"cpus": 0.5},
        {"disk_rate": "1MiB"},
        {"preload": ["json"]},
        {"explain": True},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_it_cannot_enforce_is_refused_by_name(field):
    with pytest.raises(Unavailable, match=f"^{next(iter(field))}: "):
        ringfence.run_code("", WASM, **field)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    from ringfence.backends.wasm import installation

    installation.require.cache_clear()
    monkeypatch.setitem(sys.modules, "wasmtime", None)
    with pytest.raises(Unavailable, match=r'run: .* "wasmtime>='):
        ringfence.run_code("", WASM)


def test_the_command_line_runs_and_describes_it(tmp_path):
    def cli(*words):
        command = [sys.executable, "-m", "ringfence", words[0], "--isolation", "wasm", *words[1:]]
        return subprocess.run(command, cwd=tmp_path, input="in", capture_output=True, text=True)

    done = cli("run", "--", "python", "-c", "print(input()); exit(7)")
    assert (done.stdout, done.returncode) == ("in\n", 7)
    assert json.loads(cli("policy", "--json").stdout)["backend"] == "wasm"


def test_a_fork_of_the_caller_gets_workers_of_its_own():
    code = """import os, ringfence
with ringfence.Sandbox(isolation="wasm") as box:
    box.run_cell("x = 1")
    if not os.fork():
        print(ringfence.run_code("print(2)", isolation="wasm").stdout, end="")
        raise SystemExit
    os.wait()
    print(box.run_cell("x").value)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "2\n1\n"


def test_workers_die_with_the_caller():
    code = """import ringfence
box = ringfence.Sandbox(isolation="wasm")
spin = "import time; end = time.time() + 25; print(1)\\nwhile time.time() < end: pass"
box.run_code(spin, on_output=lambda *_: print(flush=True))"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline()
        workers = leftovers.descendants(caller.pid)
        caller.kill()
    assert workers
    assert leftovers.eventually(lambda: not any(map(leftovers.is_running, workers)))
    from ringfence.backends import scratch

    scratch.sweep()


def test_workers_that_were_killed_from_outside_are_replaced():
    ringfence.run_code("", WASM).check()
    ours = [
        pid
        for pid in leftovers.descendants(os.getpid())
        if leftovers.is_running(pid) and "wasm.worker.roles" in leftovers.command_line(pid)
    ]
    assert ours
    for pid in ours:
        os.kill(pid, signal.SIGKILL)
    assert leftovers.eventually(lambda: not any(map(leftovers.is_running, ours)))
    assert ringfence.run_code("print(1)", WASM).stdout == "1\n"
