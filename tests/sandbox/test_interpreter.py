import asyncio
import json
import os
import subprocess
import sys
import zipfile

import pytest
from leftovers import require
from matrix import time_for

import ringfence
from ringfence import Sandbox
from ringfence.aio import AsyncSandbox

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def box():
    with Sandbox() as box:
        yield box


@pytest.mark.harmless
def test_variables_last_and_the_last_expression_is_the_value(box):
    assert box.run_cell("x = 41").value is None
    result = box.run_cell("print('a'); import os; os.system('echo b >&2')\nx + 1")
    assert (result.value, result.stdout, result.stderr, result.ok) == ("42", "a\n", "b\n", True)
    assert box.run_cell("None").value is None
    assert box.run_cell("''").value == "''"


@pytest.mark.harmless
def test_await_works_at_the_top_and_tasks_last(box):
    box.run_cell(
        "import asyncio\nawait asyncio.sleep(0)\ntask = asyncio.create_task(asyncio.sleep(0.05, 7))"
    ).check()
    assert box.run_cell("await task").value == "7"
    assert box.run_cell("asyncio.run(asyncio.sleep(0, 8))").value == "8"


@pytest.mark.harmless
def test_an_error_has_only_the_users_frames_and_keeps_the_state(box):
    box.run_cell("def f():\n    return {}['k']")
    result = box.run_cell("y = 1\nf()")
    assert (result.ok, result.error.name, result.error.message) == (False, "KeyError", "'k'")
    assert "return {}['k']" in result.error.traceback
    assert result.error.traceback.count("File ") == result.error.traceback.count('File "<cell') == 2
    assert box.run_cell("y = (").error.name == "SyntaxError"
    assert box.run_cell("input()").error.name == "EOFError"
    assert box.run_cell("y").value == "1"


def test_figures_come_as_png_once(box):
    require("matplotlib")
    result = box.run_cell(
        "import matplotlib.pyplot as p\np.plot([1]); p.show(); p.plot([2, 1]); p.gcf()"
    )
    assert [shown["image/png"][:4] for shown in result.displays] == [b"\x89PNG"] * 2
    assert result.stderr == ""
    assert json.loads(json.dumps(result.to_dict()))["displays"][0]["image/png"].startswith("iVBOR")
    assert box.run_cell("1").displays == []


def test_an_objects_own_formats_are_displays(box):
    box.run_cell(
        "class A:\n  def _repr_html_(s): return '<b>'\n  def _repr_json_(s): return [1]\n  def _repr_png_(s): 1 / 0\n  def __repr__(s): return 'A'"
    )
    shown = {"text/plain": "A", "text/html": "<b>", "application/json": [1]}
    assert box.run_cell("display(1); A()").displays == [{"text/plain": "1"}, shown]
    assert box.run_cell("A").displays == []


def test_values_and_displays_are_bounded(box):
    result = box.run_cell("'x' * 5_000_000")
    assert result.ok and result.truncated and len(result.value) <= 1 << 20
    result = box.run_cell("type('A', (), {'_repr_png_': lambda s: bytes(20 << 20)})()")
    assert result.displays == [] and result.denials[0].kind == "display"


@pytest.mark.parametrize(
    "code", ["time.sleep(20)", "await asyncio.sleep(20)", "subprocess.run(['sleep', '20'])"]
)
@pytest.mark.harmless
@pytest.mark.timing
def test_a_timeout_interrupts_and_keeps_the_state(box, code):
    box.run_cell("import asyncio, subprocess, time; x = 1")
    result = box.run_cell(code, timeout=0.3)
    assert (result.reason, result.restarted, result.error.name) == (
        "timeout",
        False,
        "KeyboardInterrupt",
    )
    assert box.run_cell("await asyncio.sleep(0.01, x)").value == "1"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("exit(3)", "exited"),
        ("import os; os.abort()", "signaled"),
        ("import time; y = b'x' * (400 << 20); time.sleep(1)", "memory"),
        ("import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(20)", "timeout"),
    ],
)
@pytest.mark.timing
def test_the_call_that_loses_the_state_says_so_and_files_live_on(box, code, reason):
    box.run_cell("x = 1; open('f', 'w').close()")
    result = box.run_cell(code, timeout=2 if reason == "timeout" else 25)
    assert (result.reason, result.restarted, result.ok) == (reason, True, False)
    after = box.run_cell("import os; 'x' in dir(), os.listdir()")
    assert (after.value, after.restarted) == ("(False, ['f'])", False)


@pytest.mark.parametrize("answer", ["b'2 0 {'", "b'2 0 ' + b'[' * 100000", "b'2 1 {\"error\": 3}'"])
def test_a_forged_answer_is_only_an_error(box, answer):
    box.run_cell("import os")
    assert box.run_cell(f"os.write(11, {answer} + b'\\n')").error.name == "RuntimeError"
    assert box.run_cell("1").value == "1"


def test_workspace_modules_import_even_with_the_name_of_one_of_ours(box):
    box.run("echo 'x = 1' > m.py; echo 'raise OSError' > ast.py")
    assert box.run_cell("import m; m.x").value == "1"


@pytest.mark.harmless
def test_a_pool_can_use_a_function_from_an_earlier_cell(box):
    box.run_cell("def double(n): return 2 * n")
    code = "import multiprocessing as m\nwith m.get_context('fork').Pool(2) as p: r = p.map(double, [1])\nr"
    assert box.run_cell(code).value == "[2]"


@pytest.mark.parametrize("python", [sys.executable, "/usr/bin/python3"], ids=["caller", "system"])
def test_what_pip_installs_imports_at_once_and_stays_private(tmp_path, python, backend):
    if subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
        pytest.skip("this Python has no pip")
    with zipfile.ZipFile(tmp_path / "canary-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("canary.py", "def main(): print('sings')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: canary\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ncanary = canary:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"canary-1.dist-info/{name}", text)
    with Sandbox(workspace=tmp_path, python=python, **time_for(backend)) as box:
        assert box.run_cell("import canary").error.name == "ModuleNotFoundError"
        box.run("python -m pip install --no-index *.whl").check()
        assert box.run_cell("import canary; canary.main()").stdout == "sings\n"
        assert box.run_code("import canary; canary.main()").stdout == "sings\n"
        assert box.run("canary").stdout == "sings\n"
        assert box.changes() == []
    assert not ringfence.run_code("import canary", python=python).ok
    assert not os.path.exists(f"{os.path.dirname(python)}/canary")


@pytest.mark.harmless
@pytest.mark.timing
def test_a_timeout_spares_what_earlier_cells_started(box):
    box.run_cell("import subprocess; old = subprocess.Popen(['sleep', '25'])")
    cell = "new = subprocess.Popen(['sleep', '25']); new.wait()"
    assert box.run_cell(cell, timeout=0.3).reason == "timeout"
    assert box.run_cell("new.wait() < 0, old.poll()").value == "(True, None)"


def test_exit_does_not_wait_for_threads(box):
    box.run_cell("import sys, threading, time; threading.Timer(25, print).start()")
    result = box.run_cell("print('bye', end=''); sys.exit(3)", timeout=10)
    assert (result.reason, result.exit_code, result.stdout) == ("exited", 3, "bye")


@pytest.mark.timing
def test_an_await_that_times_out_cleans_up_in_its_own_cell(box):
    box.run_cell("import asyncio")
    cell = "try: await asyncio.sleep(25)\nfinally: await asyncio.sleep(0); print('clean')"
    assert box.run_cell(cell, timeout=0.3).stdout == "clean\n"
    assert box.run_cell("await asyncio.sleep(0.01)").stdout == ""


def test_only_a_real_semicolon_hides_the_value(box):
    cells = {"1+1 # a;": "2", "1+1; # c": None, "0\n('é',\n'é') ;\n": None, "0; 1": "1"}
    assert {cell: box.run_cell(cell).value for cell in cells} == cells


def test_a_cancelled_call_does_not_swallow_a_restart():
    def leave(*_):
        raise asyncio.CancelledError

    async def main():
        async with AsyncSandbox() as box:
            pid = (await box.run_cell("import os; os.getpid()")).value
            await box.run(f"kill -9 {pid}; while kill -0 {pid}; do :; done")
            with pytest.raises(asyncio.CancelledError):
                await box.run_cell("print(1)", on_output=leave)
            return (await box.run_cell("1")).restarted

    assert asyncio.run(main())
