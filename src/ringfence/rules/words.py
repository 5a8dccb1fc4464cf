"""A shell's words with their quoting removed, and how much of each is known before it runs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_STRING_ESCAPE = re.compile(r'\\(?:\n|([$`"\\]))')
_C_ESCAPE = re.compile(
    r"\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8}|.)", re.DOTALL
)
_C_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))


class Word(NamedTuple):
    """A shell word. `text` keeps expansions as written; `bare` has "_" for what is quoted or
    expanded.

    A word that is not `known` has its value only at run time. A word that `splits` may expand to
    any number of words.
    """

    text: str
    known: bool = True
    splits: bool = False
    bare: str = "_"

    @property
    def is_bare(self) -> bool:
        return self.text == self.bare


ANY_WORDS = Word("...", known=False, splits=True)


def unquoted(text: str) -> Word:
    bare = _ESCAPE.sub("_", text)
    expands = "$" in bare
    return Word(_ESCAPE.sub(r"\1", text), not expands, expands, bare)


def double_quoted(text: str) -> Word:
    plain = _ESCAPE.sub("_", text.replace("\\\n", ""))
    return Word(_STRING_ESCAPE.sub(r"\1", text), not re.search(r"\$[\w@*#?$!-]", plain))


def c_quoted(text: str) -> Word:
    """The inside of $'...'. What depends on the locale or on bash's version is not known."""
    known = True

    def decode(match: re.Match[str]) -> str:
        nonlocal known
        code = match[1]
        if code[0] in "01234567" or len(code) > 1:
            number = int(code, 8) if code[0].isdigit() else int(code[1:], 16)
            if 0 < number < 128:
                return chr(number)
            known = False
        elif code in "cx":
            known = False
        return _C_LETTERS.get(code, match[0])

    return Word(_C_ESCAPE.sub(decode, text), known)


def joined(parts: Sequence[Word]) -> Word:
    """The word that these adjacent parts make."""
    bare = "".join(part.bare for part in parts)
    braced = _between(bare, "{", "}")
    braces = "," in braced or ".." in braced
    glob = "*" in bare or "?" in bare or bool(_between(bare, "[", "]"))
    return Word(
        "".join(part.text for part in parts),
        all(part.known for part in parts) and not (braces or glob or bare.startswith("~")),
        any(part.splits for part in parts) or braces,
        bare,
    )


def _between(text: str, opener: str, closer: str) -> str:
    return text.partition(opener)[2].rpartition(closer)[0]
