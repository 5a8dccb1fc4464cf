"""Wraps a checked syntax tree and its runtime as an ordinary script or cell."""

import functools
import marshal
import os
import sys

from ringfence.rules.imports import IMPORT_GUARD

MARSHAL_VERSION = 4  # Every Python from 3.4 on reads it.
_RUNTIME_NAME = "<frozen restricted>"  # The import guard takes frozen code for a library's.


def for_script(packed: bytes, settings: object) -> str:
    return f"{_start(settings)}.run_script(globals(), {_literal(packed)})\n"


def for_interpreter(settings: object) -> str:
    return f"__import__('sys').modules['__main__'].__restricted__ = {_start(settings)}\n"


def for_cell(packed: bytes, awaits: bool) -> str:
    call = "await __restricted__.await_cell" if awaits else "__restricted__.run_cell"
    return f"{call}({_literal(packed)})\n"


def _start(settings: object) -> str:
    return f"(lambda scope: exec({_runtime()}, scope) or scope['Runtime'])({{}})(*{settings!r})"


def _literal(data: bytes) -> str:
    return f"bytes.fromhex('{data.hex()}')"  # Escapes take twice as long to parse.


@functools.cache
def _runtime() -> str:
    """An expression for the runtime's code. Compiling it would take most of a short run."""
    # Only the start of a program may have that import.
    rest = _text("runtime.py").replace("from __future__ import annotations", "")
    source = f"{_text('guards.py')}\n{rest}\n{IMPORT_GUARD}"
    code = marshal.dumps(compile(source, _RUNTIME_NAME, "exec", dont_inherit=True, optimize=2))
    return (
        f"__import__('marshal').loads({_literal(code)}) "
        f"if __import__('sys').version == {sys.version!r} "
        f"else compile({source!r}, {_RUNTIME_NAME!r}, 'exec')"
    )


def _text(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
        return file.read()
