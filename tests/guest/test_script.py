"""`run_code` can't be told from `python script.py`: each script runs both ways."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from leftovers import require

import ringfence

SCRIPTS = {
    "globals": "print(sorted(globals()), __name__, __spec__, __package__, type(__builtins__))",
    "argv": "import sys; print(len(sys.argv), sys.argv[0] == __file__, open(__file__).read(6))",
    "traceback": "def f():\n    raise KeyError(1)\ntry: f()\nexcept KeyError as e: raise OSError from e",
    "syntax error": "x = (",
    "exit text": "raise SystemExit('why')",
    "exit number": "import sys; sys.exit(259)",
    "exit builtin": "exit(3)",
    "interrupt": "raise KeyboardInterrupt",
    "stdin": "import sys; print(input(), sys.stdin.read(), sys.stdin.isatty(), sys.stdout.encoding)",
    "atexit": "import atexit; atexit.register(print, 1); atexit.register(print, 2); 1 / 0",
    "thread": "import threading, time; threading.Thread(target=lambda: (time.sleep(.1), print(1))).start()",
    "daemon": "import threading, time; threading.Thread(target=time.sleep, args=[20], daemon=True).start()",
    "finalizer": "name = 'bye'\nclass A:\n    def __del__(self): print(name)\na = A()",
    "unflushed": "f = open(1, 'w', closefd=False); f.write('kept')",
    "c stdio": "import ctypes; ctypes.CDLL(None).puts(b'from c')",
    "excepthook": "import sys; sys.excepthook = lambda *e: print(e[0]); 1 / 0",
    "source": "import inspect\ndef f(): pass\nprint(inspect.getsource(f))",
    "warning": "import warnings; warnings.warn('w', DeprecationWarning)",
    "future": "def f(x: int): pass\nprint(f.__annotations__)",
    "fork": "import os\nif os.fork(): print(os.wait()[1])\nelse: raise SystemExit(2)",
    "signals": "import signal; print([signal.getsignal(n) for n in (2, 13, 15, 17)], signal.set_wakeup_fd(-1))",
    "unittest": "import unittest\nclass T(unittest.TestCase):\n  def test(s): print('ran')\n"
    "unittest.main(testRunner=unittest.TextTestRunner(open('/dev/null', 'w')))",
    "recursion": "def f(n): return n and f(n - 1)\nprint(f(990))",
    **{
        method: "import multiprocessing as m\ndef f(n): return n * 2\nif __name__ == '__main__':\n"
        f"    with m.get_context({method!r}).Pool(2) as p: print(p.map(f, [1, 2]))"
        for method in ("fork", "spawn", "forkserver")
    },
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_same_as_a_real_interpreter(name, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPTS[name])
    real = subprocess.run(
        [sys.executable, script],
        input="a\nb",
        capture_output=True,
        text=True,
        env={"LANG": "C.UTF-8"},
    )
    ours = ringfence.run_code(SCRIPTS[name], stdin="a\nb")
    status = -ours.signal if ours.signal else ours.exit_code
    assert (status, ours.stdout) == (real.returncode, real.stdout)
    assert re.sub(r"/\.ringfence/run", str(tmp_path), ours.stderr) == real.stderr


def test_modules_beside_the_script_import_and_shadow_the_standard_library():
    assert ringfence.run_code("import m; print(m.x)", files={"m.py": "x = 1"}).stdout == "1\n"
    assert (
        ringfence.run_code("import json; print(json.x)", files={"json.py": "x = 2"}).stdout == "2\n"
    )


def test_variables_that_python_reads_at_its_start_apply():
    code = "print(hash('a'))"
    seeded = {ringfence.run_code(code, env={"PYTHONHASHSEED": seed}).stdout for seed in "112"}
    assert len(seeded) == 2
    code = "import time; print(time.strftime('%z'))"
    assert ringfence.run_code(code, env={"TZ": "Asia/Tokyo"}).stdout == "+0900\n"


def test_preloaded_modules_are_there_and_every_run_has_its_own_randomness():
    require("numpy")
    code = "import sys, random; print(sys.modules['numpy.random'].random(), random.random())"
    lines = [ringfence.run_code(code, preload=["numpy.random"]).stdout.split() for _ in range(4)]
    assert len({number for line in lines for number in line}) == 8


def test_a_change_to_a_module_does_not_reach_the_next_run():
    assert ringfence.run_code("import json; json.mark = 1; print(json.mark)").stdout == "1\n"
    assert "AttributeError" in ringfence.run_code("import json; json.mark").stderr


def test_another_interpreter_can_be_named():
    python = Path("/usr/bin/python3")
    require("python3")
    for result in (
        ringfence.run_code("import sys; print(sys.prefix)", python=python),
        ringfence.run("python -c 'import sys; print(sys.prefix)'", python=python),
    ):
        assert result.stdout == "/usr\n"
