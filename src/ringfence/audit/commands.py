"""Masks the credentials in a command: options such as `curl -u` and `mysql -p`, and HTTP headers.

A short option is secret only for the programs in the table, since `mkdir -p` and `sort -u` aren't.
Text is split as a shell would split it, and each quoted word is split again, for `sh -c` and `ssh`.
The splitting accepts anything, because the text may be Python, or be cut short.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ringfence.audit.passwords import MARKER, compiled

Span = tuple[int, int]

_DEEPEST = 8  # levels of quoting; a word with more is masked whole


class _Program(NamedTuple):
    secret: dict[str, str]
    """Its secret options, each with the character after which the secret starts, if any."""
    valued: str = ""
    """Its other letters that take a value, so that `-uphil` isn't read as holding a `-p`."""
    attached: bool = False
    """Whether a value counts only if it is joined to its letter."""
    wraps: bool = False
    """Whether its first operand starts another command, with options of its own."""


def _options(names: str, after: str = "") -> dict[str, str]:
    return dict.fromkeys(names.split(), after)


_TABLE = {
    "curl": _Program(
        _options("-u -U -E --user --proxy-user --cert", ":") | _options("-b", "="),
        "AcCdDeFhHKmoPQrtTwxXyYz",
    ),
    "http https xh xhs": _Program(_options("-a"), "Aop"),
    "ab": _Program(_options("-A -P", ":") | _options("-C", "="), "cHnpTu"),
    "lftp": _Program(_options("-u", ","), "cefp"),
    "mysql mysqladmin mysqlbinlog mysqlcheck mysqldump mysqlimport mysqlpump mysqlsh mysqlshow "
    "mysqlslap mariadb mariadb-admin mariadb-check mariadb-dump mariadb-import mariabackup": (
        _Program(_options("-p"), "DehPSu", attached=True)
    ),
    "mongo mongosh mongodump mongoexport mongoimport mongorestore mongostat mycli cqlsh "
    "cypher-shell": _Program(_options("-p"), "acdefhoqu"),
    "redis-cli redis-benchmark valkey-cli": _Program(_options("-a"), "dhinprsu"),
    "sqlcmd bcp osql tsql ipmitool mosquitto_pub mosquitto_sub": (
        _Program(_options("-P"), "dHhIimopQqStUu")
    ),
    "ldapadd ldapdelete ldapmodify ldapsearch ldapwhoami": _Program(_options("-w"), "bDfHhps"),
    "ldappasswd": _Program(_options("-w -a -s"), "DHhp"),
    "smbclient rpcclient": _Program(_options("-U --user", "%"), "cILpW"),
    "sshpass": _Program(_options("-p"), "dfP", wraps=True),
    "ssh-keygen": _Program(_options("-N -P"), "bCfmt"),
    "openssl": _Program(_options("-k -K") | _options("-pass -passin -passout", "pass:"), "*"),
    "zip unzip": _Program(_options("-P"), "dx"),
    "7z 7za 7zz rar unrar": _Program(_options("-p"), "imotx", attached=True),
    "login": _Program(_options("-p"), "u"),  # of docker, podman, helm, az, oc and many more
}
_PROGRAMS = {name: program for names, program in _TABLE.items() for name in names.split()}
# After one of these, as in `find /var/lib/mysql -print`, a program's name is only a file's.
_FILE_TOOLS = {*"cd chmod chown cp du find grep ln ls mkdir mv rm rmdir rsync scp tar".split()}
_READ_A_SECRET = {"--password-stdin", "--with-token", "chpasswd"}
_SETTERS = {"config", "configure"}

_WORD = re.compile(r"[\w-]+")
_WORDS_OF_NOTE = {*_PROGRAMS, *_READ_A_SECRET, *_SETTERS, "htpasswd", "sudo"}
_OPTION_OR_HEADER = re.compile(
    r"-\w*(?:pass|pw|auth|bearer|creds)|(?:cookie|ization|key|token|session|secret|password|auth):"
)
_ANY_PROGRAMS = (
    r"(?i)--(?:(?:admin|db|proxy|user)-?)?(?:pass|pwd?)|--(?:basic-|http-)?auth|--(?:oauth2-)?bearer"
    r"|--?(?:src|dest)?(?:key|store)pass|--(?:src-|dest-)?creds"
)
_SETTING = r"(?i)[^=\s]{0,200}(?:password|secret|token|(?:api|access)[_-]?key|_auth)"
_HEADER = (
    r"(?m)(?:\A(?:-H|[\w.:/-]{1,200}=)?|(?:^|\\n)[ \t<>]{0,8})"
    r"((?i:(?:set-)?cookie|(?:proxy-)?authorization|api_?key|token|x-[\w-]{0,40}(?:key|session)"
    r"|[\w-]{1,40}-(?:token|secret|password|auth|authorization|apikey)"
    r"|[\w-]{0,40}(?:api|access|auth|private|secret|subscription)-key))"
    r":[ \t]{0,8}(?i:(?:basic|bearer|digest|token) )?((?:[^\\\r\n]|\\(?![rn]))++)"
)
_VARIABLE = r"(?:[\w-]+=)?\$(?:\w+|\{\w+\}|\(.*)?"
_PLACEHOLDER = r"(?:[\w-]+=)?(?:\$[A-Z_][A-Z0-9_]*|\$?\{\w*\}|\[REDACTED:[^]]*\])"
_PIECE = (
    r"""(?s)(?P<end>\|\|?|[;&\n])|(?P<marker>\[REDACTED:[^]\n]{0,80}\])"""
    r"""|(?P<gap>\\\n|[^\S\n]+|[()`%s])|\$?'(?P<single>[^']*+)'?"""
    r"""|"(?P<double>(?:[^"\\]|\\.)*+)"?|\\(?P<escaped>.)|(?P<bare>\w+|.)"""
)
_REDIRECTION = r"(?<=[<>])&|&(?=>)"


class _Word(NamedTuple):
    text: str
    places: Sequence[int]
    """Where each character is in the text that the word came from."""
    is_literal: bool = True
    """Whether `$name` in it stays as it is."""


def may_hold_secrets(text: str) -> bool:
    """A cheap test that lets most text skip the splitting."""
    words = _WORD.findall(text.replace("\\n", " "))
    return not _WORDS_OF_NOTE.isdisjoint(words) or bool(_OPTION_OR_HEADER.search(text.lower()))


def mask_text(text: str, *, code: bool) -> str:
    """Mask a shell line or script. In `code`, a list of strings is read as a command too."""
    if not may_hold_secrets(text):
        return text
    spans = [*_in_text(text, code, 0)]
    if "\n" in text:  # An apostrophe in a comment or a here-document inverts every later quote.
        for line in re.finditer(r"(?:\\\n|.)+", text):
            at = line.start()
            spans += [(at + start, at + end) for start, end in _in_text(line[0], code, 0)]
    return _masked(text, spans)


def mask_arguments(arguments: Sequence[str]) -> dict[int, str]:
    """By index, the masked form of each argument that its neighbours show to be a secret."""
    if not may_hold_secrets(" ".join(arguments)):
        return {}
    words = [_Word(each, range(len(each))) for each in arguments]
    return {index: _masked(arguments[index], [span]) for index, span in _in_command(words)}


def _masked(text: str, spans: Iterable[Span]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MARKER]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _in_text(text: str, code: bool, depth: int) -> Iterator[Span]:
    if not may_hold_secrets(text):
        return
    if depth > _DEEPEST:
        yield 0, len(text)
        return
    for header in compiled(_HEADER).finditer(text) if ":" in text else ():
        is_annotation = code and header[1].islower() and "-" not in header[1]
        if not is_annotation and _is_given(header[2], is_literal=False):
            yield header.span(2)
    commands = [*_split(text, code)]
    for words, _ in commands:
        if not may_hold_secrets(" ".join(word.text for word in words)):
            continue
        found = [*_in_command(words)]
        for index, word in enumerate(words):
            if len(word.text) < len(text):
                found += [(index, span) for span in _in_text(word.text, False, depth + 1)]
        for index, (start, end) in found:
            yield words[index].places[start], words[index].places[end - 1] + 1
    for (words, ending), (following, _) in pairwise([*commands, ([], "")]):
        yield from _in_input(words, following if ending == "|" else [])


def _split(text: str, code: bool) -> Iterator[tuple[list[_Word], str]]:
    """Each simple command's words without their quotes, and the operator that ends it."""
    words: list[_Word] = []
    places: list[int] = []
    is_literal, lists = False, 0
    for piece in compiled(_PIECE % (r",\[\]" * code)).finditer(f"{text}\n"):
        kind = piece.lastgroup or ""
        start, end = piece.span(kind)
        if piece[0] == "&" and compiled(_REDIRECTION).match(text, start):
            kind = "bare"
        if kind not in ("end", "gap"):
            is_literal |= kind in ("single", "escaped")
            for escape in re.finditer(r'\\["\\$`]', piece[kind]) if kind == "double" else ():
                places += range(start, at := piece.start(kind) + escape.start())
                start = at + 1
            places += range(start, min(end, len(text)))
            continue
        if places:
            words.append(_Word("".join(text[at] for at in places), places, is_literal))
        places, is_literal = [], False
        lists = max(0, lists + (piece[0] == "[") - (piece[0] == "]"))
        if words and kind == "end" and not (lists and piece[0] == "\n"):
            yield words, piece[0]
            words = []
    if places:  # A quote was left open.
        words.append(_Word("".join(text[at] for at in places), places, is_literal))
    if words:
        yield words, ""


def _in_command(words: Sequence[_Word]) -> Iterator[tuple[int, Span]]:
    """The index of each word that holds a secret, and the secret's place in it."""
    # Any word may name the program, after sudo, env, `docker exec` and the like.
    programs: dict[str, _Program] = {}
    names_files = sets = is_value = False
    for index, word in enumerate(words):
        text, was_value, is_value = word.text, is_value, False
        found: list[tuple[int, int, str]] = []  # the word, the start of the value, its separator
        if text.startswith("-"):
            names_files = names_files and text not in ("-exec", "-execdir")
            option, equals, _ = text.partition("=")
            if compiled(_ANY_PROGRAMS).fullmatch(option):
                if equals:
                    found.append((index, len(option) + 1, ""))
                elif index + 1 < len(words) and not words[index + 1].text.startswith("-"):
                    found.append((index + 1, 0, ""))
            for program in programs.values():
                start, separator = _value_of(text, program)
                is_next = start == len(text) and not program.attached
                is_value |= is_next
                if separator is not None:
                    found.append(
                        (index + 1, 0, separator) if is_next else (index, start, separator)
                    )
        elif not was_value:
            programs = {name: each for name, each in programs.items() if not each.wraps}
            name = text.rpartition("/")[2].rpartition("\\n")[2].removesuffix(".exe")
            if name in _PROGRAMS and not names_files:
                programs[name] = _PROGRAMS[name]
            names_files |= text in _FILE_TOOLS
            if sets and compiled(_SETTING).fullmatch(text):
                found.append((index + 1, 0, ""))
            sets |= text in _SETTERS and not names_files
        for at, start, separator in found:
            if at < len(words) and (span := _secret_in(words[at], start, separator)):
                yield at, span
    texts = [word.text for word in words]
    if "htpasswd" in texts and any(re.fullmatch("-[A-Za-z]*b[A-Za-z]*", text) for text in texts):
        ends = (n for n, text in enumerate(texts) if n and re.match(r"\d?>|#$", text))
        last_operand = next(ends, len(texts)) - 1
        if span := _secret_in(words[last_operand], 0, ""):
            yield last_operand, span


def _value_of(option: str, program: _Program) -> tuple[int, str | None]:
    """Where an option's value starts, or -1; and its entry in `program.secret`, if it has one."""
    name = option.partition("=")[0]
    if len(name) > 2 and name in program.secret:
        return min(len(name) + 1, len(option)), program.secret[name]
    if program.valued == "*":  # Its options are words with one dash, and never clusters.
        return (len(option), program.secret[option]) if option in program.secret else (-1, None)
    for at, letter in enumerate("" if option.startswith("--") else option[1:16], 2):
        if f"-{letter}" in program.secret or letter in program.valued:
            return at, program.secret.get(f"-{letter}")
    return -1, None


def _secret_in(word: _Word, start: int, separator: str) -> Span | None:
    user, found, secret = word.text[start:].partition(separator or "\0")
    end = len(word.text)
    if not separator:
        secret = word.text[start:]
    elif not found:
        return None
    elif separator == ":" and secret in ("", "x", "X", "x-oauth-basic"):  # The user is a key.
        secret, end = user, start + len(user)
    # A port mapping follows the name of a container, as in `--name mongo -p 80:80`.
    is_port = not separator and re.fullmatch(r"[\d.:]*\d:\d+", secret)
    is_secret = _is_given(secret, word.is_literal) and not is_port
    return (end - len(secret), end) if is_secret else None


def _in_input(words: list[_Word], reader: list[_Word]) -> Iterator[Span]:
    """The secrets in `echo … | sudo -S` and `docker login --password-stdin <<< …`."""
    given: list[_Word] = []
    if words[0].text in ("echo", "printf") and _reads_a_secret(reader):
        given = [word for word in words[1:] if word.text not in ("-n", "-e", "%s", "%s\\n")]
    elif _reads_a_secret(words):
        given = [word for before, word in pairwise(words) if before.text == "<<<"]
        given += [word for word in words if word.text.startswith("<<<") and word.text[3:]]
    for word in given:
        if _is_given(word.text.removeprefix("<<<"), word.is_literal):
            yield word.places[3 * word.text.startswith("<<<")], word.places[-1] + 1


def _reads_a_secret(words: list[_Word]) -> bool:
    texts = {word.text for word in words}
    return bool(texts & _READ_A_SECRET) or {"sudo", "-S"} <= texts


def _is_given(value: str, is_literal: bool) -> bool:
    """Whether a value is there, and not only the name of a variable that holds it."""
    value = value.strip()
    return bool(value) and not (
        compiled(_PLACEHOLDER).fullmatch(value)
        or (not is_literal and compiled(_VARIABLE).fullmatch(value))
    )
