"""`allow_imports`, in the syntax tree and as the code runs."""

import ast
import subprocess
import sys

import pytest

from ringfence import Policy
from ringfence.rules import IMPORT_GUARD, judge_imports

LISTED = Policy(allow_imports=["json", "importlib", "xml.dom"])


@pytest.mark.parametrize(
    "code",
    [
        "import os",
        "import json, os as j",
        "from os import path",
        "def f(): import os",
        "__import__('os')",
        "importlib.import_module(name='os')",
        "importlib.import_module('.', 'os')",
        "from importlib import import_module as load; load('os')",
    ],
)
def test_an_unlisted_import_is_refused_with_its_line(code):
    code = f"import json\n{code}"
    assert judge_imports(code, Policy()) is None
    assert judge_imports(code, LISTED.merge(allow_imports=["os"])) is None
    denial = judge_imports(code, LISTED)
    assert (denial.kind, denial.target) == ("import", "os (line 2)")
    assert denial.allow == ("allow_imports", "os")


def test_a_module_allows_its_submodules_and_nothing_else():
    assert judge_imports("import json.tool, xml.dom.minidom; from xml import dom", LISTED) is None
    assert judge_imports("from __future__ import annotations", LISTED) is None
    for code in ("import jsonx", "import xml", "from xml import dom, sax", "from . import json"):
        assert judge_imports(code, LISTED)


@pytest.mark.parametrize("code", ["import os\n(", "import os\0", "(" * 10**5, "'\ud800'"])
def test_broken_code_is_left_for_python_to_report(code):
    assert judge_imports(code, LISTED) is None


def guarded(folder, code, *allowed):
    (folder / "mine.py").write_text("import os")
    (folder / "kit").mkdir(exist_ok=True)
    (folder / "kit/__init__.py").write_text("from . import part")
    (folder / "kit/part.py").touch()
    start = f"g = {{}}; exec({IMPORT_GUARD!r}, g); g['install']({allowed!r})\n"
    command = [sys.executable, "-c", start + code]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    "code",
    [
        "import os",
        "from os import path",
        "__import__('o' + 's')",
        "__import__('os', globals(), locals(), [], 0)",
        "import importlib; importlib.import_module('os')",
        "import importlib; importlib.__import__('os')",
        "exec('import os', {})",
        "exec('import os', {'__name__': 'json'})",
        "__package__ = 'os'; from . import path",
        "import mine",
    ],
)
def test_the_guard_refuses_the_user_s_imports_even_of_loaded_modules(tmp_path, code):
    assert guarded(tmp_path, code, "importlib", "mine", "os").returncode == 0
    last = guarded(tmp_path, code, "importlib", "mine").stderr.splitlines()[-1]
    assert last == "ImportError: 'os' is not in allow_imports (importlib, mine)"


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("time", "time.strptime('2020', '%Y')"),
        ("datetime", "datetime.date.today().strftime('%Y')"),
        ("asyncio", "asyncio.run(asyncio.sleep(0))"),
        ("dataclasses", "dataclasses.make_dataclass('A', ['a'])(1)"),
        ("numpy", "str(numpy.arange(3).mean()); numpy.random.rand()"),
        ("kit", "kit.part; 'é'.encode('idna')"),
    ],
)
def test_a_listed_library_imports_what_it_needs(tmp_path, module, use):
    done = guarded(tmp_path, f"import {module}; {use}", module)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_guard_is_one_function_in_the_syntax_of_python_3_9():
    _, function = ast.parse(IMPORT_GUARD, feature_version=(3, 9)).body
    assert function.name == "install"
