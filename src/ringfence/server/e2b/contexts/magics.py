"""Rewrites a notebook's `!command` and `%magic` lines as plain Python, line for line.

It happens on the host, so that the policy's rules and the audit log see what really runs.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ringfence.errors import PolicyError

MAX_MAGICS = 1000
_KNOWN = "!command, %pip, %cd, %pwd, %ls, %env, %matplotlib, %%bash and %%writefile"
_MAY_HAVE_ONE = re.compile(r"(?m)(?:^|=)[ \t]*+[!%]")
_CELL_MAGIC = re.compile(r"\s*+%%(\w+)([^\n]*)\n?(.*)", re.DOTALL)
_LINE_MAGIC = re.compile(r"([ \t]*+)(\w++[ \t]*+=[ \t]*+)?(?:!|%(\w+))([^\n]*)")
_CONTINUED = re.compile(r"(?:\\\r?\n|[^\n])*+")
_NAME = re.compile(r"(?<!\$)\{([^\W\d]\w*)\}")
# What decides where a statement ends. A string may lack its end, which keeps the search linear.
_PIECE = re.compile(
    r"""(?sx) \#[^\n]* | \\\r?\n | [][(){}\n]
    | (?P<long>'''|\"\"\") (?:\\.|(?!(?P=long)).)*+ (?P=long)?
    | (?P<short>['"]) (?:\\.|(?!(?P=short))[^\n])*+ (?P=short)?"""
)


class Cell(NamedTuple):
    code: str
    commands: list[str]
    """The shell lines that it will start."""


def translate(code: str) -> Cell:
    if not _MAY_HAVE_ONE.search(code):
        return Cell(code, [])
    commands: list[str] = []
    if whole := _CELL_MAGIC.fullmatch(code):
        return Cell(_cell_magic(whole[1], whole[2].strip(), whole[3], commands), commands)
    parts, at, count = [], 0, 0
    while at < len(code):
        if found := _LINE_MAGIC.match(code, at):
            if (count := count + 1) > MAX_MAGICS:
                raise PolicyError(f"a cell can have {MAX_MAGICS} ! and % lines; use %%bash")
            rest = _CONTINUED.match(code, found.start(4))
            assert rest
            python = _line_magic(found[3], rest[0].strip(), bool(found[2]), commands)
            parts += [found[1], found[2] or "", python, "\n" * rest[0].count("\n")]
            at = rest.end()
        else:
            start, at = at, _end_of_statement(code, at)
            parts.append(code[start:at])
    return Cell("".join(parts), commands)


def _end_of_statement(code: str, start: int) -> int:
    depth = 0
    for piece in _PIECE.finditer(code, start):
        if piece[0] == "\n" and depth <= 0:
            return piece.end()
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
    return len(code)


def _line_magic(name: str | None, rest: str, is_assigned: bool, commands: list[str]) -> str:
    if name in (None, "pip", "ls"):
        commands.append(f"{name} {rest}" if name else rest)
        if is_assigned:
            return f"{_bash(_filled(commands[-1]), 'stdout=-1, text=True')}.stdout.splitlines()"
        return f"{_bash(_filled(commands[-1]), 'check=False')} and None"
    os = "__import__('os')"
    if name == "cd":
        folder = _filled(rest.strip("'\"") or "~")
        return f"{os}.chdir({os}.path.expanduser({folder}))"
    if name == "pwd":
        return f"{os}.getcwd()"
    if name == "env":
        if setting := re.fullmatch(r"([^\s=]+)[\s=]+(.*)", rest):
            return f"{os}.environ[{setting[1]!r}] = {_filled(setting[2])}"
        return f"{os}.environ[{rest!r}]" if rest else f"dict({os}.environ)"
    if name == "matplotlib":  # Figures are always shown in the cell.
        return "None"
    raise _unknown(f"%{name}")


def _cell_magic(name: str, rest: str, body: str, commands: list[str]) -> str:
    if name in ("bash", "sh") and not rest:
        commands.append(body)
        return f"{_bash(repr(body), 'check=True')} and None"
    if name == "writefile" and (found := re.fullmatch(r"(-a\s+)?([^-].*)", rest)):
        path, mode = found[2].strip("'\""), "a" if found[1] else "w"
        return f"with open({path!r}, {mode!r}, encoding='utf-8') as _file: _file.write({body!r})"
    raise _unknown(f"%%{name} {rest}".strip())


def _bash(expression: str, options: str) -> str:
    return f"__import__('subprocess').run(['bash', '-c', {expression}], {options})"


def _filled(text: str) -> str:
    """An expression for the text, in which each `{name}` that is a variable is its value."""
    if not _NAME.search(text):
        return repr(text)
    fill = "lambda m, known={**globals(), **locals()}: str(known.get(m[1], m[0]))"
    return f"__import__('re').sub({_NAME.pattern!r}, {fill}, {text!r})"


def _unknown(magic: str) -> PolicyError:
    return PolicyError(f"ringfence doesn't support {magic[:80]}; use plain Python, or {_KNOWN}")
