"""Judges Python code by `allow_imports`, from its syntax tree."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringfence.platform import portable
from ringfence.result import Denial

if TYPE_CHECKING:
    import ast

    from ringfence.policy import Policy

with open(os.path.join(os.path.dirname(__file__), "guard.py"), encoding="utf-8") as _file:
    IMPORT_GUARD = _file.read()

_ALWAYS = ("__future__", "ringfence_tools")
# CPython 3.11 keeps one count of a tree's depth for all threads, and fails if two build at once.
_parsing = threading.Lock()


def judge_imports(code: str, policy: Policy) -> Denial | None:
    """The first import that the policy refuses, if any. Python itself reports broken code."""
    if policy.allow_imports is None:
        return None
    try:
        # As bytes, so that a byte order mark or a coding line counts as it will inside.
        tree = parse(code.encode(errors="surrogateescape"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return judge_tree(tree, policy.allow_imports)


def parse(code: str | bytes) -> ast.Module:
    """The code's tree. Its warnings are not the caller's, so they are dropped."""
    import ast
    import warnings

    # Two threads in `catch_warnings` can leave all of the caller's warnings off for good.
    warnings.filterwarnings("ignore", module="<sandboxed>")
    with _parsing:
        return ast.parse(code, "<sandboxed>")


def judge_tree(tree: ast.AST, modules: tuple[str, ...]) -> Denial | None:
    allowed = tuple(f"{name}." for name in (*modules, *_ALWAYS))
    for line, module, members in sorted(_imports(tree)):
        target = f"{module} (line {line})"
        if module.startswith("."):
            return Denial("import", target, "this code is in no package; import by the full name")
        names = [f"{module}.{member}." for member in members] or [f"{module}."]
        if not all(name.startswith(allowed) for name in names):
            return Denial.fixed_by("import", target, "allow_imports", module)
    return None


def _imports(tree: ast.AST) -> Iterator[tuple[int, str, list[str]]]:
    """Each import's line, its module, and the names taken from that."""
    import ast

    nodes = list(ast.walk(tree))
    importers = {"__import__", "import_module"}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield node.lineno, module, [alias.name for alias in node.names]
            importers |= {a.asname for a in node.names if a.asname and a.name in importers}
    for node in nodes:
        if not isinstance(node, ast.Call):
            continue
        called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if called not in importers:
            continue
        name, package = _literal(node, 0, "name"), _literal(node, 1, "package")
        if name.startswith(".") and package:
            level = len(name) - len(name.lstrip("."))
            name = f"{package.rsplit('.', level - 1)[0]}.{name[level:]}".rstrip(".")
        if name and not name.startswith("."):
            yield node.lineno, name, []


def _literal(call: ast.Call, position: int, keyword: str) -> str:
    """An argument's text, or "" where only running the code would tell."""
    import ast

    named = [given.value for given in call.keywords if given.arg == keyword]
    for node in [*call.args[position : position + 1], *named]:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value
    return ""


def _unlock_in_child() -> None:
    global _parsing
    _parsing = threading.Lock()


portable.after_fork(_unlock_in_child)
