"""Checks what a caller wants to run, and words it for the guest."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ringfence.errors import PolicyError
from ringfence.policy import Policy
from ringfence.policy.values import quote, suggest

StrPath: TypeAlias = str | os.PathLike[str]
Command: TypeAlias = str | Sequence[StrPath]
JobSpec: TypeAlias = dict[str, Any]

LANGUAGES = ("python", "bash", "javascript", "typescript")
ON_DENO = {"javascript": "script.js", "typescript": "script.ts"}
_ALIASES = {"py": "python", "python3": "python", "sh": "bash", "shell": "bash"}
_ALIASES |= {"js": "javascript", "ts": "typescript"}


def for_command(command: Command) -> JobSpec:
    if isinstance(command, str):
        return {"kind": "shell", "name": "command.sh", "source": encode("command", command)}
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


def for_code(code: str, language: str) -> JobSpec:
    language = language_named(language)
    if language == "bash":
        return for_command(code)
    source = code.encode(errors="surrogatepass")
    if language in ON_DENO:
        return {"kind": "deno", "name": ON_DENO[language], "source": source}
    return {"kind": "python", "name": "script.py", "source": source}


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
