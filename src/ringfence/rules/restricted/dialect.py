"""RestrictedPython's transformer, fitted to ordinary programs.

Its own policy serves a server that guards every item and loop, and refuses much of the language
to do so. Here only names and attributes lead anywhere, so only they are guarded. Syntax that
neither it nor this file knows stays refused.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Iterator, Set
from typing import Any, TypeVar

from RestrictedPython.transformer import INSPECT_ATTRIBUTES, RestrictingNodeTransformer

from ringfence.result import Denial
from ringfence.rules.restricted.guards import GUARDS, REFUSED_BUILTINS

__all__ = ["INSPECT_ATTRIBUTES", "Dialect"]

_Node = TypeVar("_Node", bound=ast.AST)
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or".split()
_METHODS = """
    new init post_init del init_subclass class_getitem set_name repr str bytes format hash bool
    lt le eq ne gt ge call len length_hint getitem setitem delitem missing iter next reversed
    contains neg pos abs invert complex int float index round trunc floor ceil enter exit await
    aiter anext aenter aexit getattr setattr delattr dir get set delete copy deepcopy fspath
""".split()
SPECIAL_METHODS = frozenset(
    f"__{name}__"
    for name in (*_METHODS, *(side + name for name in _OPERATORS for side in ("", "r", "i")))
)
_SPECIAL_VALUES = frozenset(
    f"__{name}__" for name in "name doc file debug all version author slots match_args".split()
)
# The field that holds the name which each kind of node binds.
_BINDS = {"arg": "arg", "MatchMapping": "rest"} | dict.fromkeys(
    """FunctionDef AsyncFunctionDef ClassDef ExceptHandler MatchAs MatchStar
    TypeVar ParamSpec TypeVarTuple""".split(),
    "name",
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Dialect(RestrictingNodeTransformer):
    def __init__(self, tree: ast.Module, earlier: Iterable[str]) -> None:
        super().__init__()
        self._refusals: list[tuple[int, int, str, str]] = []
        self._patterns: list[ast.expr] = []
        self._holder = ""
        self._postponed = any(
            isinstance(node, ast.ImportFrom)
            and node.module == "__future__"
            and any(alias.name == "annotations" for alias in node.names)
            for node in tree.body
        )
        declared = (n.names for n in ast.walk(tree) if isinstance(n, ast.Global))
        outermost = {*earlier, *map(_bound, _in_scope(tree))}.union(*declared)
        self.shadowed = sorted(REFUSED_BUILTINS & outermost)
        self._check_builtins(tree, outermost)

    def _check_builtins(self, scope: ast.AST, outer: Set[str | None]) -> None:
        """A variable may be called `open`. Should it be unset, the runtime refuses the builtin."""
        nodes = list(_in_scope(scope))
        refused = REFUSED_BUILTINS - outer - {*map(_bound, nodes)}
        # A class's variables are not seen from its methods.
        inner = outer if isinstance(scope, ast.ClassDef) else REFUSED_BUILTINS - refused
        for node in nodes:
            if isinstance(node, ast.Name) and node.id in refused:
                self.refuse(node, node.id, "restricted code can't use this builtin")
            elif isinstance(node, _SCOPES):
                self._check_builtins(node, inner)

    def refusal(self) -> Denial | None:
        """The first in the source, if there is any."""
        if not self._refusals:
            return None
        line, _, what, fix = min(self._refusals)
        return Denial("code", f"{what[:100]} (line {line})", fix)

    def refuse(self, node: Any, what: str, fix: str) -> None:
        where: Any = (node.lineno, node.col_offset) if hasattr(node, "lineno") else (1, 0)
        if isinstance(node, ast.Attribute):  # Its name is at its end.
            where = (node.end_lineno, node.end_col_offset)
        self._refusals.append((where[0], where[1], what, fix))

    def error(self, node: ast.AST, info: str) -> None:
        self.refuse(node, info.rstrip("."), "rewrite it, or turn restricted off")

    def check_name(self, node: Any, name: str | None, allow_magic_methods: bool = False) -> None:
        if name is None or name in SPECIAL_METHODS or name in _SPECIAL_VALUES:
            return
        if (name.startswith("__") and name.endswith("__")) or name in GUARDS:
            self.refuse(node, name, "restricted code can't use this name")

    def check_attribute(self, node: ast.AST, name: str) -> bool:
        if name in SPECIAL_METHODS:
            fix = "restricted code can call a special method only on super(), or by its operator"
        elif name.startswith("_"):
            fix = 'restricted code can\'t use an attribute that starts with "_"'
        elif name in INSPECT_ATTRIBUTES:
            fix = "restricted code can't look into frames or code objects"
        else:
            return True
        self.refuse(node, f".{name}", fix)
        return False

    def allow(self, node: Any) -> Any:
        self.check_name(node, _bound(node))
        return self.node_contents_visit(node)

    # RestrictedPython refuses these, or rewrites them for guards that aren't needed here.
    visit_Assign = visit_Subscript = visit_Call = visit_For = visit_comprehension = allow
    visit_Constant = visit_With = visit_ClassDef = visit_FunctionDef = visit_Lambda = allow
    visit_AsyncFunctionDef = visit_Await = visit_AsyncFor = visit_AsyncWith = visit_arg = allow
    visit_Nonlocal = visit_TryStar = visit_match_case = visit_MatchSequence = allow
    visit_MatchSingleton = visit_MatchStar = visit_MatchAs = visit_MatchOr = allow
    visit_TypeAlias = visit_TypeVar = visit_ParamSpec = visit_TypeVarTuple = allow

    def visit_Name(self, node: ast.Name) -> Any:
        self.check_name(node, node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        match node:
            case ast.Attribute(ast.Call(ast.Name("super")), name, ast.Load()) if (
                name in SPECIAL_METHODS
            ):
                return _call("_super_", node, self.visit(node.value), ast.Constant(name))
        if not self.check_attribute(node, node.attr):
            return self.node_contents_visit(node)
        return super().visit_Attribute(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        target = node.target
        if not isinstance(target, ast.Attribute):
            return self.node_contents_visit(node)
        self.check_attribute(target, target.attr)
        target.value = _call("_place_", target, self.visit(target.value), ast.Constant(target.attr))
        node.value = self.visit(node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        # A postponed annotation never runs, and dataclasses reads its text.
        written = copy.deepcopy(node.annotation) if self._postponed else None
        self.node_contents_visit(node)
        node.annotation = written or node.annotation
        return node

    def check_import_names(self, node: ast.ImportFrom | ast.Import) -> ast.AST:
        inner = (getattr(node, "module", None) or "").split(".")[1:]
        for alias in node.names:
            inner += alias.name.split(".")[isinstance(node, ast.Import) :]
            self.check_name(node, _bound(alias))
        for name in inner:
            self.check_attribute(node, name)
        if getattr(node, "is_lazy", False):
            self.error(node, "lazy import")
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        """A pattern can't hold a call, so its dotted names become attributes of a holder."""
        outer = self._holder, self._patterns
        # The code can't use such a name, and an enum doesn't take it for a member.
        self._holder, self._patterns = f"__match_{node.lineno}__", []
        self.node_contents_visit(node)
        holder = ast.Name(self._holder, ast.Store())
        setup = ast.Assign([holder], _call("_match_", node, *self._patterns))
        self._holder, self._patterns = outer
        return [_at(node, setup), node]

    def visit_MatchValue(self, node: ast.MatchValue) -> Any:
        node.value = self._pattern_value(node.value)
        return node

    def visit_MatchMapping(self, node: ast.MatchMapping) -> Any:
        self.check_name(node, node.rest)
        node.keys = [self._pattern_value(key) for key in node.keys]
        node.patterns = [self.visit(pattern) for pattern in node.patterns]
        return node

    def visit_MatchClass(self, node: ast.MatchClass) -> Any:
        for name in node.kwd_attrs:
            self.check_attribute(node, name)
        node.cls = self._held(node.cls, len(node.patterns), *node.kwd_attrs)
        node.patterns = [self.visit(pattern) for pattern in node.patterns]
        node.kwd_patterns = [self.visit(pattern) for pattern in node.kwd_patterns]
        return node

    def _pattern_value(self, node: ast.expr) -> Any:
        return self._held(node) if isinstance(node, ast.Attribute) else self.visit(node)

    def _held(self, node: ast.expr, *reads: int | str) -> ast.expr:
        nothing = ast.arguments([], [], None, [], [], None, [])
        entry = [ast.Lambda(nothing, self.visit(node)), *map(ast.Constant, reads)]
        self._patterns.append(_at(node, ast.Tuple(entry, ast.Load())))
        holder = ast.Name(self._holder, ast.Load())
        return _at(node, ast.Attribute(holder, f"p{len(self._patterns) - 1}", ast.Load()))


def _in_scope(scope: Any) -> Iterator[ast.AST]:
    """A scope's parameters and the nodes that run in it. Comprehensions count as part of it."""
    if arguments := getattr(scope, "args", None):
        yield from (each for each in ast.iter_child_nodes(arguments) if isinstance(each, ast.arg))
    waiting = [scope.body] if isinstance(scope, ast.Lambda) else list(scope.body)
    while waiting:
        node = waiting.pop()
        if not isinstance(node, ast.arg):
            yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, _SCOPES):  # Its decorators, defaults and bases run out here.
            body = {node.body} if isinstance(node, ast.Lambda) else set(node.body)
            children = [child for child in children if child not in body]
        waiting += children


def _bound(node: ast.AST) -> str | None:
    """The name that a node binds, if any."""
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    field = _BINDS.get(type(node).__name__)
    return getattr(node, field) if field else None


def _call(guard: str, place: ast.AST, *arguments: ast.expr) -> ast.Call:
    return _at(place, ast.Call(ast.Name(guard, ast.Load()), list(arguments), []))


def _at(place: ast.AST, node: _Node) -> _Node:
    return ast.fix_missing_locations(ast.copy_location(node, place))
