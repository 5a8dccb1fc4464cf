"""Finds the commands that another command starts: env's program, bash's -c, find's -exec."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ringfence.rules.refusal import Refusal, unknowable
from ringfence.rules.words import ANY_WORDS, Word


class Start(NamedTuple):
    """Another command. `finds` says if its name may be a "function", "builtin" or "program"."""

    words: Sequence[Word]
    finds: str = "program"


class Line(NamedTuple):
    """Text for a shell: the named one, or by default the one that runs this command."""

    text: str
    shell: str | None = None


class Setting(NamedTuple):
    """A variable given to the command that is started."""

    name: str


class _Usage(NamedTuple):
    """Options as getopt spells them, and how many operands stand before the command.

    An option that is left out is refused, since the command's place is then a guess.
    """

    short: str = ""
    long: str = ""
    operands: int = 0


_USAGES = {
    "builtin": _Usage(),
    "busybox": _Usage(),
    "chroot": _Usage("", "userspec= groups= skip-chdir", 1),
    "chrt": _Usage("abdfiorRv", "batch fifo idle other rr", 1),
    "command": _Usage("pvV"),
    "doas": _Usage("nu:"),
    "env": _Usage("0ivu:C:", "ignore-environment null debug unset= chdir="),
    "exec": _Usage("cla:"),
    "flock": _Usage("sexnouFw:E:", "shared exclusive nonblock close unlock timeout= wait=", 1),
    "ionice": _Usage("tc:n:", "ignore class= classdata="),
    "nice": _Usage("0123456789n:", "adjustment="),
    "nohup": _Usage(),
    "setsid": _Usage("cfw", "ctty fork wait"),
    "stdbuf": _Usage("i:o:e:", "input= output= error="),
    "strace": _Usage("cCfqrtTvxyo:e:s:"),
    "sudo": _Usage("AbEHknPSu:g:p:D:", "preserve-env set-home non-interactive user= group= chdir="),
    "taskset": _Usage("ac", "all-tasks cpu-list", 1),
    "time": _Usage("apqvf:o:", "append portability quiet verbose format= output="),
    "timeout": _Usage("fpvk:s:", "foreground preserve-status verbose kill-after= signal=", 1),
    "unshare": _Usage("cCfimnprTuU", "fork ipc map-root-user mount mount-proc net pid user uts"),
    "watch": _Usage("bcdegptwxn:", "color differences exec no-title interval="),
    "xargs": _Usage(
        "0oprtxa:d:E:I:L:n:P:s:e::i::l::",
        "null no-run-if-empty verbose exit replace arg-file= delimiter= max-args= max-procs=",
    ),
}
_SHELLS = frozenset("bash rbash sh dash ash ksh mksh zsh".split())
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
_FIND_VALUE = re.compile(r"-(i?(name|path|regex)|type|newer|size|[acm](time|min)|m..depth|printf)")
_ASSIGNMENT = re.compile(r"([^=$`]+?)\+?=")


def started_by(name: str, words: Sequence[Word], builtin: bool) -> Iterator[Start | Line | Setting]:
    """What a command starts. `name` is the base name of its first word."""
    arguments = words[1:]
    if name in _SHELLS:
        yield from _shell(name, words)
    elif name == "find":
        yield from _find(words)
    elif builtin and name in ("eval", "trap", "alias"):
        if arguments and arguments[0].text == "--":
            arguments = arguments[1:]
        yield from _evaluated(name, arguments, words)
    elif builtin and name in ("source", "."):
        _check_script(next((word for word in arguments if word.text != "--"), None), words)
    elif name in _USAGES:
        yield from _wrapped(name, words, builtin)


def show(words: Sequence[Word]) -> str:
    return " ".join(word.text for word in words if word is not ANY_WORDS)


def _literal(word: Word, words: Sequence[Word]) -> str:
    if not word.known:
        raise unknowable(show(words))
    return word.text


def _evaluated(name: str, arguments: Sequence[Word], words: Sequence[Word]) -> Iterator[Line]:
    texts = [_literal(word, words) for word in arguments]
    if name == "eval":
        yield Line(" ".join(texts))
    elif name == "alias":
        # Whatever follows an alias becomes its arguments.
        yield from (Line(text.partition("=")[2] + ' "$@"') for text in texts if "=" in text)
    elif len(texts) > 1 and texts[0] not in ("-", "-p", "-l"):
        yield Line(texts[0])


def _wrapped(name: str, words: Sequence[Word], builtin: bool) -> Iterator[Start | Line | Setting]:
    options, rest = _options(name, words)
    if "help" in options or "version" in options:
        return
    if name == "command" and options.keys() & {"v", "V"}:
        return
    if name in ("env", "sudo") or (builtin and name == "time"):
        while rest and not rest[0].splits and (setting := _ASSIGNMENT.match(rest[0].text)):
            yield Setting(setting[1])
            rest = rest[1:]
    if name == "xargs":
        rest = rest or [Word("echo")]
        marks = [options[key] or "{}" for key in ("I", "i", "replace") if key in options]
        for mark in marks:
            rest = _filled(rest, mark)
        rest = [*rest, ANY_WORDS]
    if name == "flock" and len(rest) > 1 and rest[0].text in ("-c", "--command"):
        yield Line(_literal(rest[1], words), "sh")
    elif name == "watch" and not options.keys() & {"x", "exec"}:
        yield Line(" ".join(_literal(word, words) for word in rest), "sh")
    elif rest:
        inside = {"time": "function", "command": "builtin", "builtin": "builtin"}
        yield Start(rest, inside.get(name, "program") if builtin else "program")
    elif name in ("chroot", "unshare"):  # These then start a shell.
        raise _reads_input(words)


def _options(name: str, words: Sequence[Word]) -> tuple[dict[str, str], Sequence[Word]]:
    """A wrapper's options, and the words that follow them and its operands."""
    usage, options = _USAGES[name], {}
    long = [*usage.long.split(), "help", "version"]
    at = 1

    def value(option: str) -> str:
        nonlocal at
        at += 1
        if at > len(words):
            return ""
        word = words[at - 1]
        if word.splits or (not word.known and (option == "I" or re.search(r"[*?\[]", word.bare))):
            raise unknowable(show(words))
        return word.text

    while at < len(words) and words[at].text.startswith("-"):
        text = _literal(words[at], words)
        at += 1
        if text == "--":
            break
        if text.startswith("--"):
            option, equals, given = text[2:].partition("=")
            if option not in long and f"{option}=" not in long:
                raise _unknown_option(text, words)
            options[option] = given if equals or option in long else value(option)
            continue
        for index, letter in enumerate(text[1:], 2):
            if letter == ":" or letter not in usage.short:
                raise _unknown_option(text, words)
            options[letter] = ""
            if f"{letter}:" in usage.short:
                optional = f"{letter}::" in usage.short
                options[letter] = text[index:] or ("" if optional else value(letter))
                break
    for word in words[at : at + usage.operands]:
        _literal(word, words)  # It might turn out to be an option, and move the command.
    return options, words[at + usage.operands :]


def _unknown_option(option: str, words: Sequence[Word]) -> Refusal:
    return Refusal(show(words), f"with {option!r}, what this runs can't be told; leave it out")


def _filled(words: Sequence[Word], mark: str) -> list[Word]:
    return [word._replace(known=False) if mark in word.text else word for word in words]


def _shell(name: str, words: Sequence[Word]) -> Iterator[Line]:
    letters, rest = "", iter(words[1:])
    operand = None
    for word in rest:
        text = _literal(word, words)
        if text in ("--version", "--help"):
            return
        if text in ("-", "--") or not text.startswith(("-", "+")):
            operand = next(rest, None) if text in ("-", "--") else word
            break
        if not text.startswith("--"):
            letters += text
            for _ in range(text.count("o") + text.count("O")):
                if _literal(next(rest, word), words) == "keyword":
                    raise _unknown_option("keyword", words)
        elif text not in ("--login", "--noprofile", "--norc", "--posix", "--verbose"):
            raise _unknown_option(text, words)
    if "c" in letters:
        if operand:
            yield Line(_literal(operand, words), name)
    elif "s" in letters or operand is None:
        raise _reads_input(words)
    else:
        _check_script(operand, words)


def _check_script(script: Word | None, words: Sequence[Word]) -> None:
    if script and re.search(r"(^|/)(dev|proc)/", _literal(script, words)):
        raise _reads_input(words)


def _reads_input(words: Sequence[Word]) -> Refusal:
    fix = "the commands that a shell reads from its input can't be judged; run them directly"
    return Refusal(show(words), fix)


def _find(words: Sequence[Word]) -> Iterator[Start]:
    if any(word.splits for word in words):
        raise Refusal(show(words), "an unquoted expansion could add -exec to find; quote it")
    ends = [at for at, word in enumerate(words) if not word.known or word.text in (";", "+")]
    at = 1
    while at < len(words):
        word = words[at]
        at += 1
        if word.known and word.text in _FIND_ACTIONS:
            start = at
            while at < len(words) and not _ends_action(words, at):
                at += 1
            if action := words[start:at]:
                yield Start(_filled(action, "{}"))
            # A variable might hold the ";", and then another action follows.
            at = next((n + 1 for n in range(start, at) if not words[n].known), at)
        elif word.known and _FIND_VALUE.fullmatch(word.text):
            at += at < len(words) and words[at].text not in _FIND_ACTIONS
        elif not word.known and ends[-1] > at and word.text[:1] in "$`-*?[":
            # It might be -exec itself, unless what follows can't be a program.
            follower = words[at]
            if not (follower.known and follower.text[:1] in "-(!;"):
                raise unknowable(show(words))


def _ends_action(words: Sequence[Word], at: int) -> bool:
    return words[at].text == ";" or (words[at].text == "+" and words[at - 1].text == "{}")
