"""Checks a call's arguments, and builds the job spec that the guest gets (see plan/spec.py)."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from ringfence.errors import PolicyError
from ringfence.platform import portable
from ringfence.policy import Policy
from ringfence.policy.kinds import quote, suggest

if TYPE_CHECKING:
    from ringfence.plan.spec import ArgvJob, DenoJob, ProgramJob, PythonJob, ScriptJob, ShellJob
    from ringfence.sandbox.connection import Connection

StrPath: TypeAlias = str | os.PathLike[str]
Command: TypeAlias = str | Sequence[StrPath]

LANGUAGES = ("python", "bash", "javascript", "typescript")
ON_DENO = {"javascript": "script.js", "typescript": "script.ts"}
_ALIASES = {"py": "python", "python3": "python", "sh": "bash", "shell": "bash"}
_ALIASES |= {"js": "javascript", "ts": "typescript"}


class SpecCompleter:
    """Adds what one sandbox's policy says to each job spec: variables, and allowlists."""

    def __init__(
        self, policy: Policy, connection: Connection, secrets: Iterable[str], *, has_tools: bool
    ) -> None:
        self._policy, self._connection = policy, connection
        self._scripts = itertools.count(1)
        self.importable = (*(policy.allow_imports or ()), *["ringfence_tools"] * has_tools)
        self.shadowed: set[str] = set()  # builtins whose names restricted cells have taken
        self.placeholders = {name: f"ringfence-{os.urandom(16).hex()}" for name in secrets}
        """What each secret's variable holds inside. The proxy swaps in the real value."""

    def complete(
        self, spec: ProgramJob, env: Mapping[str, str] | None = None, cwd: StrPath | None = None
    ) -> None:
        policy = self._policy
        spec["env"] = variables(policy, env) | self.placeholders
        if cwd is not None:
            spec["cwd"] = self.inside(word("cwd", cwd))
        if spec["kind"] != "argv" and (number := next(self._scripts)) > 1:
            spec["name"] = spec["name"].replace(".", f"{number}.")
        if spec["kind"] == "python":
            spec["argv"] = [self._connection.blueprint.python]
            if policy.restricted:
                from ringfence.rules import restricted

                # A restricted script carries its runtime. The interpreter needs it as a prelude.
                if not spec.pop("restricted", False):
                    spec["prelude"] = restricted.prelude(self.importable)
            elif policy.allow_imports is not None:
                from ringfence.rules import IMPORT_GUARD

                spec["prelude"] = f"{IMPORT_GUARD}\ninstall({self.importable!r})"
        if policy.allow_commands is not None:
            # The policy's PATH, since a call's own could make a listed name mean anything.
            spec["programs"] = list(policy.allow_commands)
            spec["search"] = variables(policy).get("PATH", "")

    def inside(self, path: str) -> str:
        """Translate a host path in the workspace, on a back end that works on a copy of it."""
        connection, workspace, path = (
            self._connection,
            self._policy.workspace,
            portable.slashed(path),
        )
        if connection.blueprint.copies_files and workspace:
            for top in map(portable.slashed, (connection.blueprint.cwd, workspace)):
                if f"{path}/".startswith(f"{top}/") and ".." not in path.split("/"):
                    return connection.cwd + path.removeprefix(top)
        return path


def for_shell(line: str) -> ShellJob:
    return {"kind": "shell", "name": "command.sh", "source": encode("command", line)}


def for_command(command: object) -> ArgvJob | ShellJob:
    if isinstance(command, str):
        return for_shell(command)
    if not isinstance(command, list | tuple) or not command:
        raise PolicyError(
            f"command: {quote(command)} is not a command; give a string for the shell, "
            'or a list such as ["ls", "-l"]'
        )
    argv = [word("command", part) for part in command]
    if not argv[0]:
        raise PolicyError("command: the program's name is empty; name one")
    return {"kind": "argv", "argv": argv}


def language_named(language: object) -> str:
    name = language.lower() if isinstance(language, str) else ""
    if (name := _ALIASES.get(name, name)) not in LANGUAGES:
        raise PolicyError(f"language: unknown {quote(language)}; {suggest(language, LANGUAGES)}")
    return name


def text(code: object, what: str = "code") -> str:
    if not isinstance(code, str):
        raise PolicyError(f"{what}: it must be text, not {type(code).__name__}; give a string")
    return code


def for_code(code: str, language: str) -> ScriptJob:
    language = language_named(language)
    if language == "bash":
        return for_shell(code)
    return for_deno(code, language) if language in ON_DENO else for_python(code)


def for_python(code: str) -> PythonJob:
    return {"kind": "python", "name": "script.py", "source": code.encode(errors="surrogatepass")}


def for_deno(code: str, language: str) -> DenoJob:
    source = code.encode(errors="surrogatepass")
    return {"kind": "deno", "name": ON_DENO[language], "source": source}


def check_callback(name: str, callback: object) -> None:
    if callback is not None and not callable(callback):
        raise PolicyError(f"{name}: it must be a function, not {type(callback).__name__}")


def variables(policy: Policy, extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """What the policy and the call add to the sandbox's own variables."""
    env = {name: os.environ[name] for name in policy.pass_env if name in os.environ}
    env.update(policy.env)
    if extra:
        env.update(Policy(env=extra).env)
    return env


def terminal_size(size: object) -> tuple[int, int]:
    match size:
        case True:
            return 24, 80
        case (int(rows), int(columns)) if 0 < rows < 1 << 16 and 0 < columns < 1 << 16:
            return rows, columns
    raise PolicyError(
        f"pty: {quote(size)} is no terminal size; give rows and columns, like (24, 80)"
    )


def spelt_out(command: str | list[str]) -> str:
    import shlex

    return command if isinstance(command, str) else shlex.join(command)


def word(what: str, value: object) -> str:
    """A path or an argument as text. `what` names it in an error."""
    return encode(what, value).decode(errors="surrogateescape")


def input_bytes(stdin: object) -> bytes | None:
    if stdin is None or isinstance(stdin, bytes):
        return stdin
    if isinstance(stdin, str):
        return encode("stdin", stdin, nul=True)
    if isinstance(stdin, bytearray | memoryview):
        return bytes(stdin)
    raise PolicyError(f"stdin: it must be text or bytes, not {type(stdin).__name__}")


def encode(what: str, value: object, *, nul: bool = False) -> bytes:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str | bytes):
        raise PolicyError(f"{what}: {quote(value)} is not text; write it as a string")
    try:
        data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    except UnicodeEncodeError as error:
        raise PolicyError(f"{what}: half a surrogate pair at {error.start}; remove it") from None
    if not nul and b"\0" in data:
        raise PolicyError(f"{what}: it can't hold a NUL character; pass binary data as `stdin`")
    return data
