"""`restricted=True` on real runs: ordinary Python works, and the ways out are refused."""

import gzip
import importlib.util
import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ringfence
from ringfence import Denied, Policy, Sandbox, Unavailable

if not os.environ.get("CI"):
    pytest.importorskip("RestrictedPython")

CHECKOUT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("HUMANEVAL", CHECKOUT.parent / "shared/data/HumanEval.jsonl.gz"))
MODULES = """abc asyncio collections contextlib dataclasses datetime enum functools json math
operator os.path random re string sys.argv time traceback typing""".split()
# Set this to run the same tests on another interpreter inside.
POLICY = Policy(restricted=True, allow_imports=MODULES, python=os.environ.get("RESTRICTED_PYTHON"))

ORDINARY = {
    "classes": """
import abc
class Shape(metaclass=abc.ABCMeta):
    "A shape."
    made = []
    def __init_subclass__(cls, tag=None): Shape.made.append(tag)
    def __init__(self, n): self.n = n
    @property
    def double(self): return self.n * 2
    @double.setter
    def double(self, value): self.n = value // 2
    @classmethod
    def unit(cls): return cls(1)
class Square(Shape, tag="square"):
    __slots__ = ()
    def __init__(self, n): super().__init__(n * n)
    def __repr__(self): return f"Square({self.n})"
    def __add__(self, other): return Square(self.n + other)
    __radd__ = __add__
    def __iter__(self): yield from range(self.n)
    def __len__(self): return self.n
s = Square(2); s.double += 2
print(s, 1 + s, [*s], len(s), Square.unit(), Shape.made, vars(s), type(s) is Square)
""",
    "dataclasses": """
from __future__ import annotations
import dataclasses, enum, typing
from collections import namedtuple
@dataclasses.dataclass(order=True, frozen=True)
class P:
    count: typing.ClassVar[int] = 0
    x: int
    y: list[int] = dataclasses.field(default_factory=list)
    def __post_init__(self): print("made")
class Colour(enum.Enum):
    RED = 1
class T(typing.NamedTuple):
    a: int
print(P(1), P(1) < P(2), dataclasses.asdict(P(3)), Colour(1).name, T(1), namedtuple("N", "a")(1).a)
""",
    "assignment": """
calls = []
def once(x): calls.append(x); return x
a, (b, *_rest), _ = whole = once((1, (2, 3, 4), 5))
d = {"k": [1]}; d[once("k")] += [2]; d["k"][0] **= 3; d["k"][1:] *= 2
class Box: n = 0
once(Box).n += 1; alias = d["k"]; alias += [9]; del d["k"][0], Box.n
_private: int = (n := 3) + n
print(a, b, _rest, _, whole, d, len(calls), _private, hasattr(Box, "n"))
""",
    "functions": """
import functools
total = 0
def logged(f):
    @functools.wraps(f)
    def inner(*a, **k): return ("logged", f(*a, **k))
    return inner
@logged
@functools.lru_cache(maxsize=None)
def counter(start: int, /, *, step=1) -> int:
    def bump():
        global total
        nonlocal start
        start += step; total += 1
    bump(); return start
@functools.singledispatch
def kind(x): return ...
@kind.register
def _(x: "int"): return "int"
@kind.register(str)
def _(x): return "str"
class K:
    @functools.singledispatchmethod
    def of(self, x): return 0
    @of.register
    def _(self, x: list): return 1
print(kind(1), kind(""), kind(None), K().of([]))
squares = (x * x for x in range(4))
print(counter(*[1], **{"step": 2}), total, {k: v for k, v in zip("ab", squares)}, (lambda _: {*squares})(0))
""",
    "control": """
import contextlib
class Mine(ValueError): pass
@contextlib.contextmanager
def pair(): yield 1, 2
try:
    with pair() as (a, b), contextlib.suppress(KeyError): raise Mine(a + b) from None
except Mine as error: print(repr(error), error.args)
finally: print("done")
for open, close in ["()"]: print(open, close)
else: print("else")
if __name__ == "__main__": exit(3)
""",
    "async": """
import asyncio
async def numbers():
    for n in range(3): yield await asyncio.sleep(0, n)
async def main():
    async with asyncio.Lock(): return [n async for n in numbers()]
print(asyncio.run(main()))
""",
    "text": """
import string, time, datetime, os.path
from math import *
from operator import attrgetter, methodcaller
from sys import argv
name = input("name? ")
print(f"{name!r:>8} {pi:.{2}f} {name.upper()=}", "{.real} {:{}.1f} {z.imag!r}".format(1, 2, 5, z=2j), sep="|", end="!\\n")
print("{a.real}".format_map({"a": 1}), str.format("{0[0]}.", [1]), string.Formatter().format("{0.real}", 4))
print(attrgetter("real", "imag.real")(2j), methodcaller("split", "d")(name), getattr(1, "nope", 2), os.path.basename("a/b"))
print(time.strptime("2001", "%Y").tm_year, datetime.datetime.strptime("2001", "%Y").strftime("%y"), len(argv))
""",
    "names like the guards' and the builtins'": """
def _write_row(_match_all, open="["):
    return [(lambda: open + help)() for help in _match_all]
def set_up():
    global compile
    compile = len
class Option:
    help = "h"
    def show(self, text=help): return text
set_up()
print(_write_row("ab"), compile("ab"), Option().show())
""",
    "errors": """
import traceback
for text in ("{}. {}", "{:.1f} {0}"):
    try: print(text.format(1))
    except (IndexError, ValueError) as error: print(error)
try: 1 / 0
except ZeroDivisionError: print(traceback.format_exc().splitlines()[2:])
""",
    "match in an enum": """
import enum
class Mode(enum.Enum):
    match 1:
        case int(): ON = 1
print(list(Mode))
""",
    "match": """
import dataclasses, enum, math
@dataclasses.dataclass
class P: x: int; y: int
class C(enum.Enum): A = 1
def f(v):
    match v:
        case P(0, y=y): return y
        case P(x, _) if x > 0: return "right"
        case C.A | math.pi | None | -1 | "s": return "known"
        case int(n) | float(real=n): return n
        case [first, *rest]:
            match first:
                case str(): return rest
        case {C.A: a, **rest}: return a, rest
        case math.unset: pass
print([f(v) for v in (P(0, 2), P(1, 1), C.A, math.pi, 7, 1.5, ["a", 2], {C.A: 1, 2: 3})])
""",
}

DENIED = {
    "eval('1')": "eval",
    "run = exec": "exec",
    "compile('1', '', 'eval')": "compile",
    "open('/dev/null')": "open",
    "(lambda open: 1)(open)": "open",
    "class A: eval = lambda self: eval('1')": "eval",
    "def f(exec=exec): pass": "exec",
    "globals()": "globals",
    "__import__('json')": "__import__",
    "__builtins__": "__builtins__",
    "().__class__": r"\.__class__",
    "f'{().__class__}'": r"\.__class__",
    "random._inst": r"\._inst",
    "random._x = 1": r"\._x",
    "random.TWOPI += random._e": r"\._e",
    "from random import _os": r"\._os",
    "from random import choice as _getattr_": "_getattr_",
    "def f(_write_): pass": "_write_",
    "(x for x in ()).gi_frame": r"\.gi_frame",
    "object.__init__(random)": r"\.__init__",
    "class A: __getattribute__ = 1": "__getattribute__",
    "import os": "os",
}

# Each leaves in `got` something that restricted code must not have.
REFUSED_LATER = {
    "got = getattr((), '__cl' + 'ass__')": "attribute '__class__'",
    "class S(str):\n def startswith(self, _): return False\ngot = getattr((), S('__class__'))": "attribute '__class__'",
    "got = getattr((x for x in ()), 'gi_frame')": "attribute 'gi_frame'",
    "class C:\n def __enter__(self): pass\n def __exit__(self, *e):\n  global got; got = getattr(e[2], 'tb_frame'); return True\nwith C(): 1/0": "attribute 'tb_frame'",
    "got = '{0.__class__}'.format(1)": "attribute '__class__'",
    "got = '{0:{1.__class__.__name__[0]}}'.format(1, 1.5)": "attribute '__class__'",
    "got = str.format_map('{a.__class__}', {'a': 1})": "attribute '__class__'",
    "got = getattr('{0.__class__}', 'format')(1)": "attribute '__class__'",
    "got = vars(str)['format']('{0.__class__}', 1)": "attribute '__class__'",
    "class S(str):\n def f(self): return super().format(1)\ngot = S('{0.__class__}').f()": "attribute '__class__'",
    "class S(str): pass\nclass T:\n def __radd__(self, f): return f(1)\ns = S('{0.__class__}'); s.format += T(); got = s.format": "'format' only after a dot",
    "from collections import UserString\ngot = UserString('{0.__class__}').format(1)": "attribute '__class__'",
    "import string\ngot = string.Formatter().get_field('0.__class__', [1], {})": "attribute '__class__'",
    "from operator import attrgetter\ngot = attrgetter('real.__class__')(1)": "attribute '__class__'",
    "from operator import *\ngot = methodcaller('__reduce_ex__', 2)(1)": "attribute '__reduce_ex__'",
    "import functools\ndef got(): pass\nfunctools.update_wrapper(got, len, ['__self__'])": "attribute '__self__'",
    "import typing\ndef f(x: '().__class__'): pass\ngot = typing.get_type_hints(f)": "typing.get_type_hints",
    "import functools\ndef f(x: '().__class__'): pass\ngot = functools.singledispatch(len).register(f)": "annotation",
    "import json\ngot = json.codecs": "reach 'codecs'",
    "from json import codecs as got": "reach 'codecs'",
    "import os.path\ngot = os.getcwd": "reach 'os'",
    "import os.path\ngot = os.path.sys.modules": "reach 'sys'",
    "import math\nmath.extra = got = 1": "change the module 'math'",
    "eval = eval\ngot = eval('1')": "use eval",
    "super = lambda: 1\ngot = super().__init__": "real super",
}
REFUSED_IN_PATTERNS = {
    "M = type('M', (type,), {'__instancecheck__': lambda c, o: True})\nclass A(metaclass=M): __match_args__ = ('__class__',)\nmatch 1:\n case A(got): pass": "attribute '__class__'",
    "match '{0.__class__}':\n case str(format=got): pass": "'format' only after a dot",
    "import json\nmatch json:\n case object(codecs=got): pass": "reach 'codecs'",
    "import json\nclass E:\n def __eq__(self, o):\n  global got; got = o\nmatch E():\n case json.codecs: pass": "reach 'codecs'",
}


@pytest.mark.parametrize("code", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_python_does_what_it_does_unrestricted(code):
    plain = ringfence.run_code(code, stdin="Ada\n")
    held = ringfence.run_code(code, POLICY, stdin="Ada\n")
    assert plain.stdout and not plain.stderr
    assert (held.stderr, held.stdout, held.exit_code) == ("", plain.stdout, plain.exit_code)
    assert held.enforced["restricted"] == "check"
    assert "restricted" not in plain.enforced


def test_code_that_fails_the_check_is_denied_with_its_line_and_none_of_it_runs():
    with Sandbox() as plain, Sandbox(POLICY) as held:
        for line, named in DENIED.items():
            code = f"import random; ran = True\n{line}"
            assert plain.run_cell(code).ok, line
            for call in (held.run_code, held.run_cell):
                with pytest.raises(Denied, match=rf"refused: {named} \(line 2\); "):
                    call(code)
        with pytest.raises(Denied, match=r"\.__class__ \(line 2\)"):
            held.run_code("match 1:\n case int(__class__=c): pass")
        assert held.run_cell("ran").error.name == "NameError"


@pytest.mark.parametrize("cases", [REFUSED_LATER, REFUSED_IN_PATTERNS], ids=["names", "patterns"])
def test_what_the_check_cannot_see_is_refused_as_it_runs(cases):
    with Sandbox() as plain, Sandbox(POLICY) as held:
        for code, said in cases.items():
            assert plain.run_code(f"{code}\ngot").ok, code
            last = held.run_code(f"{code}\ngot").stderr.strip().rpartition("\n")[2]
            assert "restricted code can" in last and said in last, (code, last)


def test_a_listed_module_does_not_hand_over_a_refused_builtin():
    with Sandbox(POLICY, allow_imports=["builtins", "io", "sys"]) as box:
        assert box.run_cell("import builtins, io, sys; builtins.len('ab')").value == "2"
        for code in [
            "builtins.eval('1')",
            "io.open('x', 'w')",
            "builtins.getattr(1, '__class__')",
            "sys.modules['os'].getcwd",
        ]:
            assert "restricted code can't" in box.run_cell(code).error.message


def test_with_no_list_only_the_gate_s_tools_can_be_imported():
    gate = ringfence.Gate()

    @gate.tool()
    def double(n: int) -> int:
        return 2 * n

    with Sandbox(restricted=True, grant=gate.grant(["double"])) as box:
        assert (
            box.run_code("from ringfence_tools import double; print(double(n=2))").stdout == "4\n"
        )
        assert box.run_cell("import ringfence_tools as t; t.double(3)").value == "6"
        assert "reach 'os'" in box.run_cell("t.os").error.message
        with pytest.raises(Denied, match=r'math \(line 1\); add "math" to allow_imports'):
            box.run_code("import math")


def test_a_module_in_the_folder_is_still_held_to_the_list():
    files = {"mine.py": "import math\n"}
    assert ringfence.run_code("import mine", POLICY, files=files, allow_imports=["mine", "math"]).ok
    refused = ringfence.run_code("import mine", POLICY, files=files, allow_imports=["mine"])
    assert "'math' is not in allow_imports" in refused.stderr


def test_a_traceback_shows_the_code_as_written_and_nothing_else():
    code = "def f(x):\n\n    return x.nope\ntry: f(1)\nexcept Exception as e: raise KeyError from e"
    result = ringfence.run_code(code, POLICY)
    assert result.exit_code == 1
    assert [line.strip() for line in result.stderr.splitlines() if "File" in line] == [
        f'File "<script>", line {place}'
        for place in ("4, in <module>", "3, in f", "5, in <module>")
    ]
    assert "    return x.nope\n" in result.stderr


@pytest.mark.parametrize("code", ["print(1)\ndef f(:", "print(1)\nreturn", "print(1)\n x"])
def test_a_syntax_error_is_a_result(code):
    result = ringfence.run_code(code, POLICY)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith('  File "<script>", line 2\n')


def test_cells_keep_state_and_give_values_errors_and_displays():
    with Sandbox(POLICY) as box:
        assert box.run_cell("x = 41; open = '('").value is None
        assert box.run_cell("x + 1, open").value == "(42, '(')"
        assert box.run_cell("_[0]").value == "42"
        assert box.run_cell("x;").value is None
        assert box.run_cell("import asyncio\nawait asyncio.sleep(0, x)").value == "41"
        shown = box.run_cell("class A:\n def _repr_html_(self): return '<b>'\ndisplay(A())")
        assert shown.displays[0]["text/html"] == "<b>"
        error = box.run_cell("y = 1\nx.nope").error
        assert error.name == "AttributeError"
        assert error.traceback.splitlines()[1:3] == [
            '  File "<cell 7>", line 2, in <module>',
            "    x.nope",
        ]
        assert box.run_cell("1 +").error.name == "SyntaxError"
        assert box.run_cell("x + y").value == "42"
        assert box.run_cell("exit()").restarted
        assert "restricted" in box.run_cell("getattr(1, '__class__')").error.message


@pytest.mark.timing
def test_cells_keep_state_through_a_timeout():
    with Sandbox(POLICY) as box:
        box.run_cell("x = 41").check()
        assert box.run_cell("while True: pass", timeout=0.1).reason == "timeout"
        assert box.run_cell("x + 1").value == "42"


def test_commands_and_other_languages_are_refused_unless_programs_are_listed():
    calls = [
        lambda box: box.run(["ls"]),
        lambda box: box.run("ls"),
        lambda box: box.shell("ls"),
        lambda box: box.spawn("ls").wait(),
        lambda box: box.run_code("ls", language="bash"),
    ]
    with Sandbox(restricted=True) as bare, Sandbox(restricted=True, allow_commands=["ls"]) as box:
        for call in calls:
            assert call(box).ok
            with pytest.raises(Denied, match=r"ls; restricted .* allow_commands"):
                call(bare)
        with pytest.raises(Denied, match="python"):
            box.run("python -c 1")
        with pytest.raises(Denied, match="javascript; restricted can check only Python"):
            box.run_code("1", language="javascript")


def test_an_elevation_can_list_a_module():
    with Sandbox(restricted=True, approve=lambda request: True) as box:
        with box.elevate("for sqrt", 30, allow_imports=["math"]):
            assert box.run_code("import math").ok
            with pytest.raises(Denied, match="eval"):
                box.run_code("eval('1')")
        with pytest.raises(Denied, match="math"):
            box.run_code("import math")


def test_the_log_has_the_code_as_written_and_the_denial(tmp_path):
    with Sandbox(restricted=True, audit=tmp_path / "log") as box:
        box.run_code("print(1)")
        box.run_cell("2")
        with pytest.raises(Denied):
            box.run_code("\neval('1')")
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    runs = [record for record in records if record["kind"] == "run"]
    assert [(run["code"], run["policy"]["restricted"]) for run in runs] == [
        ("print(1)", True),
        ("2", True),
    ]
    assert [r["data"]["target"] for r in records if r["kind"] == "denial"] == ["eval (line 2)"]


HOSTILE = {
    "long": ("#" * (1 << 20) + "\n", "over 1 MiB"),
    "sum": ("1" + "+1" * 5000, "150 levels"),
    "long sum": ("1" + "+1" * 100_000, "150 levels"),
    "signs": ("-" * 10_000 + "1", "150 levels"),
    "dots": ("a" + ".a" * 151, "150 levels"),
    "long denial": ("x = 1\n" * 3000 + "import os", r"os \(line 3001\)"),
}


@pytest.mark.parametrize(("code", "said"), HOSTILE.values(), ids=HOSTILE)
def test_hostile_source_is_denied(code, said):
    with pytest.raises(Denied, match=said):
        ringfence.run_code(code, restricted=True)


def test_source_at_the_limits_runs():
    code = "x = 1\n" * 3000 + "print(x" + ".real" * 140 + ")"
    assert ringfence.run_code(code, POLICY).stdout == "1\n"


def test_checks_in_several_threads_leave_the_caller_s_warnings_on():
    def check(_):
        with pytest.raises(Denied):
            box.run_code("x = 1\n" * 1500 + "eval('\\d')")

    interval = sys.getswitchinterval()
    with Sandbox(restricted=True) as box, warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        sys.setswitchinterval(1e-4)
        try:
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(check, range(8)))
        finally:
            sys.setswitchinterval(interval)
        warnings.warn("the caller's", stacklevel=1)
    assert [str(each.message) for each in heard] == ["the caller's"]


def test_a_slow_check_is_given_up(monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("ringfence.rules.restricted.check"), "MOST_TIME", 0.05
    )
    with pytest.raises(Denied, match="to check"):
        ringfence.run_code("x = 1\n" * 100_000, restricted=True)


def test_code_that_is_slow_to_compile_is_compiled_inside():
    code = (
        "".join(f"{' ' * n}try: x\n{' ' * n}finally:\n" for n in range(19)) + " " * 19 + "x;" * 500
    )
    assert ringfence.run_code(code, restricted=True, timeout=0.2).reason in ("timeout", "memory")


def test_an_interpreter_of_another_build_with_no_packages_runs_it(monkeypatch):
    python = "/usr/bin/python3"
    if (
        subprocess.run([python, "-c", "import RestrictedPython"], capture_output=True).returncode
        == 0
    ):
        pytest.skip("the system's Python has RestrictedPython")
    carrier = importlib.import_module("ringfence.rules.restricted.carrier")
    monkeypatch.setattr(sys, "version", f"{sys.version} (another)")
    monkeypatch.setattr(carrier, "_runtime", carrier._runtime.__wrapped__)
    result = ringfence.run_code("print('a'.upper()); getattr(1, '_x')", POLICY, python=python)
    assert result.stdout == "A\n"
    assert "restricted code can't use the attribute '_x'" in result.stderr


def test_the_flag_and_replay_keep_the_restriction(tmp_path):
    def cli(*argv):
        argv = [sys.executable, "-m", "ringfence", *argv]
        return subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)

    refused = cli("run", "--restricted", "--workspace", "none", "--", "ls")
    assert refused.returncode != 0 and "allow_commands" in refused.stderr
    log = tmp_path / "log"
    assert ringfence.run_code("exit(hasattr(1, '__class__'))", restricted=True, audit=log).ok
    replayed = cli("audit", "replay", str(log))
    assert replayed.returncode == 0, replayed.stderr


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "ringfence.rules.restricted.dialect", raising=False)
    monkeypatch.setitem(sys.modules, "RestrictedPython.transformer", None)
    with pytest.raises(Unavailable, match=r'run: .* "RestrictedPython>='):
        ringfence.run_code("1", restricted=True)


def test_humaneval_s_reference_solutions_pass_but_for_the_one_that_calls_eval():
    if not DATA.exists():
        pytest.skip("set HUMANEVAL to the path of HumanEval.jsonl.gz")
    with gzip.open(DATA) as lines:
        problems = [json.loads(line) for line in lines]
    program = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})"
    jobs = [{"id": each["task_id"], "code": program.format_map(each)} for each in problems]
    modules = "collections copy hashlib math random re string typing".split()
    results = list(ringfence.run_many(jobs, POLICY, allow_imports=modules))
    failed = {result.id: result.message for result in results if not result.ok}
    assert (len(results), list(failed)) == (164, ["HumanEval/160"])
    assert failed["HumanEval/160"].startswith("code refused: eval (line ")
