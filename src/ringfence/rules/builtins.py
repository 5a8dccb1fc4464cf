"""Bash's own commands: which need no listing, and which variables they set."""

import re
from collections.abc import Iterator, Sequence

from ringfence.rules.refusal import Refusal, unknowable
from ringfence.rules.words import Word
from ringfence.rules.wrappers import show

# These builtins start nothing that isn't judged separately.
HARMLESS = frozenset(
    ": [ alias bg break builtin caller cd command continue declare dirs disown echo eval exec exit "
    "export false fg getopts hash help jobs kill let local logout mapfile popd printf pushd pwd "
    "read readarray readonly return set shift shopt test times trap true type typeset ulimit umask "
    "unalias unset wait".split()
)
BUILTINS = HARMLESS | {"source", "."}
# As a command's name, one of these shows that tree-sitter misread the line.
KEYWORDS = frozenset(
    "! [[ ]] { } case coproc do done elif else esac fi for function if in select then until "
    "while".split()
)
DECLARING = frozenset("declare export local readonly typeset".split())

_RUNNING_OPTIONS = {"hash": "p", "jobs": "x", "mapfile": "C", "readarray": "C"}
_NAME = re.compile(r"(\w+)(?:\[|\+?=|$)")


def check_options(words: Sequence[Word]) -> None:
    """Refuse the options that make a harmless builtin run something."""
    if letter := _RUNNING_OPTIONS.get(words[0].text):
        for word in words[1:]:
            if not word.known:
                raise unknowable(show(words))
            if word.text.startswith("-") and letter in word.text:
                raise Refusal(show(words), f"what -{letter} runs can't be judged; leave it out")


def variables_set(words: Sequence[Word]) -> Iterator[str | None]:
    """The variables that a builtin may set or unset, with None for one that can't be known."""
    name, arguments = words[0].text, words[1:]
    if name == "printf":
        first = arguments[0].text if arguments else ""
        arguments = [Word(first[2:]), *arguments[1:2]] if first.startswith("-v") else []
        arguments = arguments[:1] if len(first) > 2 else arguments[1:]
    elif name == "read":
        takes_value = re.compile(r"-[a-z]*[dinNptu]").fullmatch
        arguments = [w for at, w in enumerate(arguments) if not takes_value(words[at].text)]
    elif name == "getopts":
        arguments = arguments[1:2]
    elif name not in DECLARING and name not in ("unset", "let", "mapfile", "readarray"):
        return
    refers = name in DECLARING and any(re.fullmatch(r"-\w*n\w*", w.text) for w in arguments)
    for word in arguments:
        if found := _NAME.match(word.text):
            yield None if word.splits and name != "let" else found[1]
            if refers:
                yield word.text.partition("=")[2] if word.known else None
        elif not word.known:
            yield None
