"""A script under wasm acts as `python script.py` does."""

import gzip
import json
import os
import socket
import time
from pathlib import Path

import pytest

import ringfence

CHECKOUT = Path(__file__).parents[2]
DATA = Path(os.environ.get("HUMANEVAL", CHECKOUT.parent / "shared/data/HumanEval.jsonl.gz"))
# They need a C library, a terminal, a screen or another system.
ABSENT = """bz2 ctypes curses ensurepip fcntl grp idlelib lzma mmap msvcrt nt pty pwd readline resource
ssl syslog termios tkinter tty turtle turtledemo winreg winsound"""


def run(code, **fields):
    return ringfence.run_code(code, isolation="wasm", **fields)


def test_the_standard_library_imports():
    result = run("""
import sys
for name in sorted(sys.stdlib_module_names - {"this", "antigravity"}):
    try:
        name.startswith("_") or __import__(name)
    except ImportError:
        print(name)
""")
    assert result.ok and result.stdout.split() == ABSENT.split()


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("print('日本'.encode('shift_jis').hex(), 'é'.encode('idna'))", "93fa967b b'xn--9ca'"),
        ("from xml.etree.ElementTree import XML; print(XML('<a b=\"1\"/>').attrib)", "{'b': '1'}"),
        ("from decimal import Decimal as D; print(D('0.1') * 3)", "0.3"),
        ("import hashlib; print(hashlib.sha256(b'abc').hexdigest()[:8])", "ba7816bf"),
        ("import sqlite3; print(*sqlite3.connect('db').execute('select 6 * 7'))", "(42,)"),
        ("import gzip; print(gzip.decompress(gzip.compress(b'a')))", "b'a'"),
        ("import asyncio; print(asyncio.run(asyncio.wait_for(asyncio.sleep(0.01, 5), 9)))", "5"),
        ("import os, pathlib; print(1, file=open(os.devnull, 'w')); print(pathlib.Path(os.devnull).read_bytes())", "b''"),
        ("import sys; print(__name__, sys.argv == [__file__], sys.platform)", "__main__ True wasi"),
        ("import atexit; atexit.register(print, 2); print(1, end='')", "12"),
        ("class A:\n def __del__(self): print('gone')\na = A()", "gone"),
        ("class A: pass\na = None\nfor _ in range(10**5): b = A(); b.next = a; a = b\na = b = None; print(1)", "1"),
    ],
)  # fmt: skip
def test_ordinary_code_works(code, printed):
    result = run(code)
    assert (result.stdout, result.stderr, result.exit_code) == (printed + "\n", "", 0)


@pytest.mark.parametrize(
    ("code", "status", "stderr"),
    [
        ("exit()", 0, ""),
        ("import sys; sys.exit(200)", 200, ""),
        ("import sys; sys.exit('why')", 1, "why\n"),
        ("import os, atexit; atexit.register(print, 1); os._exit(7)", 7, ""),
    ],
)
def test_the_exit_status_is_the_scripts(code, status, stderr):
    result = run(code)
    assert (result.exit_code, result.stdout, result.stderr) == (status, "", stderr)


def test_large_streams_arrive_whole():
    text = "é€\n" * 30_000
    result = run(
        "import os, sys; t = sys.stdin.read(); print(t, end=''); os.write(2, t.encode())",
        stdin=text,
    )
    assert result.stdout == result.stderr == text


def test_a_traceback_has_source_lines_and_only_the_scripts_frames():
    stderr = run("def f():\n    open('absent')\nf()").stderr
    assert "line 2, in f\n    open('absent')\n" in stderr and stderr.count("File ") == 2
    assert "obj, end = self.raw_decode(" in run("import json; json.loads('')").stderr


def test_the_workspaces_modules_import_even_over_a_preloaded_one(tmp_path):
    (tmp_path / "statistics.py").write_text("from mine.part import value")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/part.py").write_text("value = 'own'")
    code = "import statistics; left_open = open('out', 'w'); left_open.write(statistics.value)"
    assert run(code, workspace=tmp_path, workspace_mode="write").ok
    assert (tmp_path / "out").read_text() == "own"


def test_each_instance_is_fresh():
    code = """
import builtins, json, os, random, time
print(json.dumps([random.random(), time.time(), time.process_time(), dict(os.environ), hasattr(builtins, "left")]))
builtins.left = os.environ["LEFT"] = "1"
"""
    began = time.time()
    first, second = (json.loads(run(code, env=env).stdout) for env in ({"A": "é"}, {}))
    assert first[0] != second[0] and began <= first[1] <= second[1] <= time.time()
    assert 0 <= second[2] < time.time() - began
    assert first[3]["A"] == "é" and not second[4]
    assert not {"A", "LEFT", "PYTHONHOME", "PYTHONPATH"} & set(second[3])


def test_the_library_can_be_read_but_not_changed():
    assert run("import os; open(os.__file__).read()").ok
    for attempt in ("open(os.__file__, 'a')", "os.remove(os.__file__)", "os.mkdir('/python/x')"):
        assert "PermissionError" in run(f"import os; {attempt}").stderr


@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_there_are_no_sockets(kind):
    with socket.socket(type=getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0))
        if kind == "SOCK_STREAM":
            server.listen()
        code = f"import socket\nwith socket.socket(type=socket.{kind}) as s: s.connect({server.getsockname()})"
        exec(code)
        assert "PermissionError" in run(code).stderr


def test_the_prelude_runs_first():
    code = "import json; print(1); __import__('c' + 'sv')"
    assert run(code).ok
    result = run(code, allow_imports=["json"])
    assert result.stdout == "1\n" and "'csv' is not in allow_imports" in result.stderr


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("x = (", "SyntaxError: '(' was never closed"),
        ("import numpy", "can't load a native package"),
        ("import ssl", "Python for WebAssembly is built without it"),
        ("def f(): f()\nf()", "RecursionError"),
        ("import os; os.abort()", "it trapped"),
        ("a = []\nfor _ in range(2 * 10**6): a = [a]\ndel a", "the stack overflowed"),
    ],
)
def test_bad_code_gets_a_clear_result(code, said):
    result = run(code)
    assert not result.ok and said in result.stderr + result.message
    assert run("import importlib.util; assert not importlib.util.find_spec('numpy')").ok


@pytest.mark.parametrize(
    "code", ["bytearray(80 << 20)", "x = [bytes(200) for _ in range(400_000)]"]
)
def test_the_memory_cap_is_told_from_other_failures(code):
    assert run(code).ok
    assert run(code, memory="64MiB").reason == "memory"


def test_every_humaneval_reference_solution_passes():
    if not DATA.exists():
        pytest.skip("set HUMANEVAL to the path of HumanEval.jsonl.gz")
    program = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})\nprint('checked')"
    with gzip.open(DATA) as lines:
        jobs = [{"id": p["task_id"], "code": program.format(**p)} for p in map(json.loads, lines)]
    results = list(ringfence.run_many(jobs, isolation="wasm"))
    failed = {r.id: r.stderr for r in results if not (r.ok and r.stdout.endswith("checked\n"))}
    assert (len(results), failed) == (164, {})
