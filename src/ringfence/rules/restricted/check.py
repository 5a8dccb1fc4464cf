"""Parses and checks untrusted source, within bounds. None of it is compiled or run here."""

from __future__ import annotations

import ast
import marshal
import os
import sys
from typing import Any, NamedTuple

import ringfence
from ringfence import imports
from ringfence.errors import SandboxError
from ringfence.result import Denial
from ringfence.rules.imports import judge_tree, parse
from ringfence.rules.restricted.carrier import MARSHAL_VERSION

LONGEST = 1 << 20  # characters
DEEPEST = 150
MOST_TIME = 10.0
# The parser can't be interrupted, holds the GIL, and recurses as deep as the caller's recursion
# limit lets it. Longer source is parsed in a process that can be killed, and may crash.
_LONGEST_HERE = 16 << 10
_CHILD = (
    "import marshal, sys; sys.path[:], request = marshal.loads(sys.stdin.buffer.read()); "
    f"from {__name__} import answer; answer(request)"
)
_TOO_DEEP = Denial(
    "code", f"syntax nested over {DEEPEST} levels deep", "split it into simpler statements"
)
_TOO_HARD = Denial("code", f"source that takes over {MOST_TIME:.0f} s to check", "split it")
_TOO_LONG = Denial("code", "source over 1 MiB", "pass long data on stdin")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Checked(NamedTuple):
    packed: bytes
    """For the runtime: the text, its statements, a cell's last expression, a syntax error."""
    awaits: bool
    shadowed: list[str]


def check(code: str, modules: tuple[str, ...], earlier: list[str] | None) -> Checked | Denial:
    if len(code) > LONGEST:
        return _TOO_LONG
    if len(code) <= _LONGEST_HERE:
        return _check(code, modules, earlier)
    import subprocess

    paths = [*map(str, imports.trusted(sys.path)), os.path.dirname(ringfence.__path__[0])]
    request = marshal.dumps((paths, (str(code), modules, earlier)))
    argv = [sys.executable, "-I", "-c", _CHILD]
    try:
        done = subprocess.run(argv, input=request, capture_output=True, timeout=MOST_TIME)
    except subprocess.TimeoutExpired:
        return _TOO_HARD
    except OSError as error:
        raise SandboxError(f"restricted: the check could not start: {error}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SandboxError(f"restricted: the check ended with {done.returncode}: {said}")
    passed, fields = marshal.loads(done.stdout)
    return Checked(*fields) if passed else Denial(*fields)


def answer(request: tuple[str, tuple[str, ...], list[str] | None]) -> None:
    """Does the work of `check` in the child process."""
    found = _check(*request)
    if isinstance(found, Denial):
        marshal.dump((False, (found.kind, found.target, found.fix, found.allow)), sys.stdout.buffer)
    else:
        marshal.dump((True, tuple(found)), sys.stdout.buffer)


def _check(code: str, modules: tuple[str, ...], earlier: list[str] | None) -> Checked | Denial:
    from ringfence.rules.restricted.dialect import Dialect

    code = code.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    try:
        tree = parse(code)
    except (RecursionError, MemoryError):
        return _TOO_DEEP
    except (SyntaxError, ValueError) as error:
        # The text itself never runs: a newer Python inside might accept what wasn't checked.
        return Checked(_pack(code, [], None, _described(error)), False, [])
    if _is_too_deep(tree):
        return _TOO_DEEP
    refused_import = judge_tree(tree, modules)
    is_cell = earlier is not None
    shown = is_cell and _ends_in_a_value(code, tree)
    try:
        dialect = Dialect(tree, earlier or ())
        dialect.visit(tree)
        if refusal := refused_import or dialect.refusal():
            return refusal
        awaits = is_cell and _awaits(tree)
        last = tree.body.pop().value if shown else None  # type: ignore[attr-defined]
        return Checked(_pack(code, tree.body, last, None), awaits, dialect.shadowed)
    except RecursionError:
        return _TOO_DEEP


def _described(error: SyntaxError | ValueError) -> tuple[object, ...]:
    if isinstance(error, SyntaxError):
        return type(error).__name__, error.msg, error.lineno, error.offset, error.text
    return "SyntaxError", str(error), None, None, None


def _is_too_deep(tree: ast.AST) -> bool:
    level = [tree]
    for _ in range(DEEPEST):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return False
    return True


def _ends_in_a_value(code: str, tree: ast.Module) -> bool:
    """Whether the last statement is an expression with no semicolon after it."""
    if not tree.body or not isinstance(last := tree.body[-1], ast.Expr):
        return False
    rest = "".join(code.split("\n")[(last.end_lineno or 1) - 1 :]).encode()[last.end_col_offset :]
    return not rest.lstrip(b" \t\f\\").startswith(b";")


def _awaits(node: ast.AST) -> bool:
    """Whether anything is awaited outside a function's body."""
    if isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith) or vars(node).get("is_async"):
        return True
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, _SCOPES):
        children = [node.args, *getattr(node, "decorator_list", ())]
    return any(map(_awaits, children))


def _pack(code: str, body: list[ast.stmt], last: ast.expr | None, error: Any) -> bytes:
    return marshal.dumps((code, _plain(body), _plain(last), error), MARSHAL_VERSION)


def _plain(node: object) -> Any:
    """A tree as data. Unlike bytecode it suits any version, and unlike text it keeps positions."""
    if isinstance(node, list):
        return [_plain(each) for each in node]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _plain(value) for name, value in ast.iter_fields(node)}
    for name in node._attributes:
        fields[name] = getattr(node, name)
    return sys.intern(type(node).__name__), fields
