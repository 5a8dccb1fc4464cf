"""Runs a checked tree as a script or a cell, under the guards.

This file's text runs in the sandbox, joined to that of `guards` and of the import guard, so it
keeps to Python 3.9. It imports only what is built in until something fails.
"""

from __future__ import annotations

import _ast
import builtins
import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ringfence.rules.guard import install
    from ringfence.rules.restricted.guards import Guards

_CO_COROUTINE = 0x80
_HERE = sys._getframe().f_code.co_filename


class Runtime:
    def __init__(self, modules: tuple[str, ...], hidden: list[str]) -> None:
        self.guards = Guards(modules, hidden)
        self.builtins = {**self.guards.all_builtins(), "__import__": self.load}
        self.main = type(sys)("__main__")
        vars(self.main)["__builtins__"] = self.builtins
        self.flags = 0
        self.texts: dict[str, str] = {}
        install(modules)  # for the modules in the working folder

    def load(self, *request: Any) -> Any:
        module = self.guards.load(*request)
        if "linecache" in sys.modules:  # The code may print tracebacks of its own.
            self.remember_texts()
        return module

    def run_script(self, scope: dict[str, Any], packed: bytes) -> None:
        scope["__builtins__"] = self.builtins
        try:
            exec(self.compile("<script>", packed)[0], scope)
        except SystemExit:
            raise
        except BaseException as error:
            import traceback

            self.remember_texts()
            _trim(error)
            traceback.print_exception(type(error), error, error.__traceback__)
            if not isinstance(error, KeyboardInterrupt):
                raise SystemExit(1) from None
            sys.excepthook = lambda *_: None
            raise

    def run_cell(self, packed: bytes) -> object:
        try:
            return self.keep([eval(code, vars(self.main)) for code in self.cell(packed)][-1])
        except BaseException as error:
            _trim(error)
            raise

    async def await_cell(self, packed: bytes) -> object:
        try:
            for code in self.cell(packed):
                value = eval(code, vars(self.main))
                if code.co_flags & _CO_COROUTINE:
                    value = await value
            return self.keep(value)
        except BaseException as error:
            _trim(error)
            raise

    def cell(self, packed: bytes) -> list[Any]:
        sys.modules["__main__"] = self.main
        self.flags |= _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        try:
            return self.compile(sys._getframe(2).f_code.co_filename, packed)
        finally:
            self.remember_texts()

    def keep(self, value: object) -> object:
        if value is not None:
            self.builtins["_"] = value
        return value

    def compile(self, name: str, packed: bytes) -> list[Any]:
        """The code of the statements, and of a cell's last expression."""
        self.texts[name], body, last, broken = marshal.loads(packed)
        if broken:
            kind, message, line, column, text = broken
            raise getattr(builtins, kind)(message, (name, line, column, text))
        tree: Any = _build(("Module", {"body": body, "type_ignores": []}))
        codes = [compile(tree, name, "exec", self.flags, dont_inherit=True)]
        if future := sys.modules.get("__future__"):
            self.flags |= codes[0].co_flags & future.annotations.compiler_flag
        if last:
            tree = _build(("Expression", {"body": last}))
            codes.append(compile(tree, name, "eval", self.flags, dont_inherit=True))
        return codes

    def remember_texts(self) -> None:
        """Let tracebacks quote the code as it was written."""
        import linecache

        while self.texts:
            name, text = self.texts.popitem()
            linecache.cache[name] = (len(text), None, [f"{x}\n" for x in text.split("\n")], name)


def _build(data: Any) -> Any:
    """The tree that the host sent as data, in this Python's classes."""
    if type(data) is list:
        return [_build(each) for each in data]
    if type(data) is not tuple:
        return data
    name, fields = data
    kind: Any = getattr(_ast, name, None)
    for key in ("type_params", "default_value"):
        if kind and key not in kind._fields and fields.pop(key, None):
            kind = None
    if kind is None:
        line = fields.get("lineno")
        raise SyntaxError(f"line {line} needs a newer Python than {sys.version.split()[0]}")
    if "type_params" in kind._fields:
        fields.setdefault("type_params", [])
    for key, value in fields.items():
        if type(value) is tuple or type(value) is list:
            fields[key] = _build(value)
    return kind(**fields)


def _trim(first: BaseException) -> None:
    """Take the runtime's own frames out of an error's traceback, and out of its causes'."""
    errors: list[Any] = [first]
    seen = set()
    while errors:
        if (error := errors.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        entries, entry = [], error.__traceback__
        while entry:
            entries.append(entry)
            entry = entry.tb_next
        for kept in reversed(entries):
            if kept.tb_frame.f_code.co_filename != _HERE:
                kept.tb_next, entry = entry, kept
        BaseException.with_traceback(error, entry)
        errors += (error.__cause__, error.__context__)
        if isinstance(error, getattr(builtins, "BaseExceptionGroup", ())):
            errors += error.exceptions  # type: ignore[union-attr]
