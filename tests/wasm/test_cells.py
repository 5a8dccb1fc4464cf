"""Cells under wasm."""

import pytest

from ringfence import Sandbox


@pytest.fixture
def box():
    with Sandbox(isolation="wasm") as box:
        assert box.run_cell("kept = 41").ok
        yield box


def test_cells_keep_state_and_give_values_errors_and_displays(box):
    result = box.run_cell("print('é'); kept + 1")
    assert (result.stdout, result.value) == ("é\n", "42")
    error = box.run_cell("kept / 0").error
    assert error.name == "ZeroDivisionError" and "kept / 0" in error.traceback
    shown = box.run_cell("class A:\n def _repr_png_(self): return bytes(range(256)) * 4000\nA()")
    assert shown.displays[0]["image/png"] == bytes(range(256)) * 4000
    assert box.run_cell("import asyncio; await asyncio.sleep(0.01, kept)").value == "41"
    assert box.run_cell(f"len({'é' * 600_000!r})").value == "600000"


@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(2 * 10**8): pass",
        "import time; time.sleep(25)",
        "import asyncio; await asyncio.sleep(25)",
        "import asyncio; asyncio.run(asyncio.sleep(25))",
        "import re; re.match('(a+)+$', 'a' * 27 + 'b')",
    ],
)
@pytest.mark.timing
def test_a_timeout_interrupts_a_cell_and_keeps_its_state(box, code):
    assert box.run_cell(code, timeout=0.2).reason == "timeout"
    assert box.run_cell("import time; time.sleep(0.01); kept").value == "41"


def test_the_memory_cap_holds_and_the_state_is_kept(box):
    assert box.run_cell("len(bytearray(20 << 20))").ok
    assert box.run_cell("bytearray(300 << 20)").error.name == "MemoryError"
    assert box.run_cell("kept").value == "41"


@pytest.mark.parametrize(
    ("code", "ending"), [("exit(3)", (3, None)), ("import os; os.abort()", (None, 6))]
)
def test_an_interpreter_that_ends_is_replaced(box, code, ending):
    result = box.run_cell(code)
    assert (result.exit_code, result.signal) == ending
    assert box.run_cell("kept").error.name == "NameError"


def test_a_cell_imports_what_was_just_written(box):
    assert box.run_cell("import late").error.name == "ModuleNotFoundError"
    assert box.run_code("open('late.py', 'w').write('value = 5')").ok
    assert box.run_cell("import late; late.value").value == "5"
