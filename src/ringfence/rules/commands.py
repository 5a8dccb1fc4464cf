"""Judges a command by `allow_commands` and `deny_patterns`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from ringfence.result import Denial
from ringfence.rules import builtins
from ringfence.rules.refusal import Budget, Refusal, unknowable, unreadable
from ringfence.rules.words import Word
from ringfence.rules.wrappers import Line, Start, show, started_by

if TYPE_CHECKING:
    from ringfence.policy import Policy
    from ringfence.rules.syntax import Script

_SYSTEM = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
# Bash runs what these variables hold or name.
_RUN_BY_BASH = re.compile(r"BASH_(ENV|ALIASES|CMDS|FUNC_.*)|PROMPT_COMMAND|PS[0124]", re.DOTALL)
# Arithmetic on a value such as a[$(b)] runs b, however the value was quoted.
_SUBSCRIPT = re.compile(r"\w\[[^\]]{0,256}(\$\(|`)")

_Redirects = Sequence[tuple[str, str]]


def judge_command(
    command: str | Sequence[str], policy: Policy, *, functions: set[str] | None = None
) -> Denial | None:
    """Why the policy refuses a bash line or an argv, or None if it doesn't.

    `functions` has the names of a persistent shell's functions. A line that passes adds those that
    it defines.
    """
    if policy.allow_commands is None and not policy.deny_patterns:
        return None
    try:
        if isinstance(command, str):
            defined = _Judge(policy, command).whole_line(command, frozenset(functions or ()))
            if functions is not None:
                functions |= defined
        elif words := [Word(os.fsdecode(word)) for word in command]:
            _Judge(policy, show(words)).command(words, (), "program", frozenset(), True)
    except Refusal as refusal:
        return refusal.denial
    except RecursionError:  # The caller's own stack was deep already.
        return Denial("command", str(command)[:200], "the command is nested too deeply; split it")
    return None


@lru_cache(maxsize=16)
def _compiled(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    """`re` keeps only 512, so a longer list would be compiled again for every command."""
    return [re.compile(pattern) for pattern in patterns]


class _Judge:
    def __init__(self, policy: Policy, line: str) -> None:
        self._allowed = policy.allow_commands
        self._patterns = _compiled(policy.deny_patterns)
        self._budget = Budget(line)
        self._defined: set[str] = set()
        self._unset: list[str] = []

    def whole_line(self, line: str, functions: frozenset[str]) -> frozenset[str]:
        defined_after = self._line(line, functions, True)
        for name in self._unset:
            # Earlier calls to the function were allowed, and would now reach the program of that
            # name.
            if (name in self._defined or name in functions) and not self._is_listed(name):
                raise Refusal(f"unset {name}", "a function can't be unset; define it anew instead")
        return defined_after

    def command(
        self,
        words: Sequence[Word],
        redirects: _Redirects,
        finds: str,
        functions: frozenset[str],
        bash: bool,
    ) -> None:
        self._budget.spend(len(words))
        self._search_command(words, redirects)
        if not words:
            return
        first, name = words[0], words[0].text
        if not first.known:
            raise unknowable(show(words))
        keyword = finds == "function" and first.is_bare
        if keyword and name in builtins.KEYWORDS:
            raise unreadable(show(words))
        builtin = (finds != "program" and name in builtins.BUILTINS) or (keyword and name == "time")
        is_function = finds == "function" and name in functions
        if not is_function and not (builtin and name not in ("source", ".")):
            self._check_listed("source" if builtin else name)
        if builtin:
            self._builtin(words, functions)
        with self._budget.deeper():
            for started in started_by(os.path.basename(name), words, builtin):
                if isinstance(started, Start):
                    self.command(started.words, redirects, started.finds, functions, bash)
                elif not isinstance(started, Line):
                    self._check_variable(started.name)
                elif started.shell:
                    self._line(started.text, frozenset(), started.shell.endswith("bash"))
                else:
                    self._line(started.text, functions, bash)

    def _line(self, line: str, functions: frozenset[str], bash: bool) -> frozenset[str]:
        from ringfence.rules.syntax import parse_line

        self._search(line)
        if "\0" in line:
            raise unreadable(line)
        script = parse_line(line, functions, self._budget, bash)
        self._script(script, bash)
        return script.defined_after

    def _script(self, script: Script, bash: bool) -> None:
        self._defined |= script.defined
        for command in script.commands:
            self.command(command.words, command.redirects, "function", command.functions, bash)
        for pipeline in script.pipelines:
            self._search(" | ".join(show(command.words) for command in pipeline))
        for name in script.assigned:
            self._check_variable(name)
        for value in script.values:
            if _SUBSCRIPT.search(value):
                self._expanded(value)

    def _expanded(self, text: str) -> None:
        from ringfence.rules.syntax import parse_text

        with self._budget.deeper():
            script = parse_text(text, frozenset(), self._budget)
            script.values.clear()  # They are parts of this text, which was read whole.
            self._script(script, True)

    def _builtin(self, words: Sequence[Word], functions: frozenset[str]) -> None:
        name = words[0].text
        builtins.check_options(words)
        for variable in builtins.variables_set(words):
            if variable is not None:
                self._check_variable(variable)
            elif self._allowed is not None:
                raise Refusal(show(words), "this could change PATH; write the variable's name out")
        if name == "unset":
            self._unset += [word.text for word in words[1:]]
        if name not in ("echo", "eval", "trap", "alias", "command", "builtin", "exec", "time"):
            for word in words[1:]:
                array = name in builtins.DECLARING and word.known and "=(" in word.text
                if array or _SUBSCRIPT.search(word.text):
                    self._expanded(word.text)

    def _check_variable(self, name: str) -> None:
        if name == "PATH" and self._allowed is not None:
            raise Refusal(
                "PATH",
                "changing PATH changes what a listed name runs; "
                "call the program by its full path, or set PATH in the policy's env",
            )
        if _RUN_BY_BASH.fullmatch(name):
            raise Refusal(name, "bash runs what this variable holds, unjudged; leave it as it is")

    def _check_listed(self, name: str) -> None:
        if self._is_listed(name):
            return
        folder, base = os.path.split(name)
        if not base or ".." in name.split("/") or (folder and not os.path.isabs(name)):
            raise Refusal(name, "call a program by a name or a full path that allow_commands lists")
        raise Refusal(name, allow=base if folder in _SYSTEM else name)

    def _is_listed(self, name: str) -> bool:
        if self._allowed is None or name in self._allowed:
            return True
        if "/" not in name:
            # The system's program of that name, where the list gives its path or its folder.
            paths = (f"{folder}/{name}" for folder in _SYSTEM)
            return any(self._is_listed(path) and os.path.isfile(path) for path in paths)
        if not os.path.isabs(name) or ".." in name.split("/"):  # A link may lead ".." anywhere.
            return False
        path = os.path.normpath(name)
        folder, base = os.path.split(path)
        return (folder in _SYSTEM and base in self._allowed) or any(
            entry.startswith("/") and f"{path}/".startswith(entry.rstrip("/") + "/")
            for entry in self._allowed
        )

    def _search_command(self, words: Sequence[Word], redirects: _Redirects) -> None:
        if not self._patterns:
            return
        plain = show(words)
        short = show([Word(os.path.basename(words[0].text)), *words[1:]]) if words else ""
        for text in dict.fromkeys((plain, short)):
            self._search(text)
            for space in (" ", "") if redirects else ():
                self._search(" ".join([text, *(space.join(pair) for pair in redirects)]).strip())

    def _search(self, text: str) -> None:
        for pattern in self._patterns:
            if text and pattern.search(text):
                raise Refusal(
                    text,
                    f"it matches the pattern `{pattern.pattern}`; "
                    "do this another way, or take that out of deny_patterns",
                )
