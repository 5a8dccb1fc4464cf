"""What `["python", ...]` means in wasm, where Python is no file."""

from __future__ import annotations

_NAMES = ("python", "python3")
_IGNORED = ("-u", "-B")  # Python already behaves so here.
_MODULE = "import runpy; runpy.run_module({!r}, run_name='__main__', alter_sys=True)"
_SCRIPT = """import os, runpy, sys
if not os.path.exists(sys.argv[0]):
    print(f"python: can't open file {sys.argv[0]!r}", file=sys.stderr)
    sys.exit(2)
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")"""
_INPUT = "exec(compile(__import__('sys').stdin.read(), '<stdin>', 'exec'))"
_VERSION = "import sys; print('Python', sys.version.split()[0])"
_USAGE = """import sys
print("python: in wasm it takes -c CODE, -m MODULE, -V, a script or -", file=sys.stderr)
sys.exit(2)"""


def is_python(program: str) -> bool:
    return program in _NAMES


def as_script(arguments: list[str]) -> tuple[list[str], str]:
    """The `sys.argv` and the source that do what Python would with `arguments`."""
    while arguments and arguments[0] in _IGNORED:
        arguments = arguments[1:]
    match arguments:
        case ["-c", code, *rest]:
            return ["-c", *rest], code
        case ["-m", module, *rest]:
            return ["-m", *rest], _MODULE.format(module)
        case [] | ["-", *_]:
            return arguments or ["-"], _INPUT
        case ["-V" | "--version"]:
            return ["-c"], _VERSION
    return (["-c"], _USAGE) if arguments[0].startswith("-") else (arguments, _SCRIPT)
