"""Recognises undeclared secrets by the names of their variables, flags and keys."""

import re
from functools import cache

MARKER = "[REDACTED:by-name]"

_WORDS = (
    r"pass(?:word|wd|phrase)|secret|credential|token(?!s|iz)|authorization|cookie"
    r"|(?:api|access|private|signing)[_-]?key"
)
_HINT = re.compile(r"pass|secret|credential|token|authorization|cookie|key|-u|pw|auth")
_NAME = rf"(?i){_WORDS}|(?<![a-z])(?:pass|pwd|pin|otp|auth)(?![a-z])"
_VARIABLE = r"(?i)KEY(?![A-Z])|(?<![A-Z])(?:DSN|PAT|PW|SALT|SESSION)(?![A-Z])"
_RANDOM = r"(?=\D*\d)(?=[^A-Za-z]*[A-Za-z])[A-Za-z0-9+=][A-Za-z0-9+/=]{23,}"
_FLAG = rf"(?i)--?[\w-]{{0,40}}(?:{_WORDS})"

_ENDING = rf"(?i:(?:{_WORDS})(?:s|[_-]?key)?)"
_SHORT_NAME = r"(?:SSHPASS|_(?:PASS|PWD|PW|AUTH)|(?<![\w-])(?:PASS|pass|pwd))"
_QUOTED = r"""(?:"(?!\$)((?:[^"\\\n]|\\.){1,4096}+)|'([^'\n]{1,4096}+))"""
_BARE = r"""(?![$=-]|\[REDACTED)([^\s"';&|]++)"""
_LITERALS = (
    rf"""{_ENDING}(?:["']\]?)?[ \t]{{0,8}}[=:][ \t]{{0,8}}{_QUOTED}"""
    rf"|--[\w-]{{0,40}}{_ENDING}[ =](?:{_QUOTED}|{_BARE})"
    rf"""|(?:-u|--user)[ =]["']?[\w.@-]{{1,64}}:(?!\d+\b|/){_BARE}"""
    rf"""|(?i:auth) ?[=(]\(?["'][^"'\n]{{0,128}}["'], ?{_QUOTED}"""
    rf"|{_SHORT_NAME}={_QUOTED}"
)
# In code, `token=token` passes a variable. Anywhere else it gives a value.
_IN_CODE = _LITERALS
_IN_TEXT = rf"{_LITERALS}|(?:{_ENDING}|{_SHORT_NAME})={_BARE}"


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    """Compile a pattern on first use, since most runs need none."""
    return re.compile(pattern)


def is_secret_name(name: str) -> bool:
    return bool(compiled(_NAME).search(name))


def is_secret_variable(name: str, value: str) -> bool:
    """Whether a variable's name suggests a secret. Keys usually live in variables, so the test is
    broad.
    """
    return name != "PWD" and bool(
        is_secret_name(name)
        or compiled(_VARIABLE).search(name)
        or compiled(_RANDOM).fullmatch(value)
    )


def is_secret_flag(word: str) -> bool:
    """Whether the argument after this one is a secret."""
    return word.startswith("-") and bool(compiled(_FLAG).fullmatch(word))


def mask_assignments(text: str, *, code: bool) -> str:
    """Mask the values in `password="…"`, `--token …` and the like."""
    if not _HINT.search(text.lower()):
        return text
    return compiled(_IN_CODE if code else _IN_TEXT).sub(_masked, text)


def _masked(found: re.Match[str]) -> str:
    value = found.lastindex or 0
    if found[value].startswith("[REDACTED:"):
        return found[0]
    return found.string[found.start() : found.start(value)] + MARKER
