"""The kinds of value that fields hold, such as sizes, times and paths.

Each kind says how a value is parsed from what users write, combined with another, and shown.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from typing import Any

from ringfence.errors import PolicyError, printable


def spell(word: str) -> str:
    """Normalise the case and dashes of a key or a choice."""
    return word.strip().lower().replace("-", "_")


def quote(value: object) -> str:
    """Show what the user wrote: short, on one line, and safe for a terminal."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"  # Python refuses to print the very largest.
    text = f'"{value}"' if isinstance(value, str) else repr(value)
    if len(text) > 300:
        text = f"{text[:200]}…{text[-80:]}"
    return printable(text)


def suggest(wrong: object, known: Iterable[str]) -> str:
    """ "Did you mean" with the nearest known word, or a list of all the words if none is near."""
    from difflib import get_close_matches

    words = list(known)
    near = get_close_matches(wrong.lower(), words, 1, 0.66) if isinstance(wrong, str) else []
    return f'did you mean "{near[0]}"?' if near else f"use one of: {', '.join(words)}"


KIB, MIB, GIB, TIB = (1024**power for power in range(1, 5))

# Every suffix is binary, in any letter case, as in Docker.
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    letter + ending: factor
    for letter, factor in (("k", KIB), ("m", MIB), ("g", GIB), ("t", TIB))
    for ending in ("", "b", "i", "ib")
}
_MILLISECONDS = {
    word: factor
    for words, factor in (
        ("ms msec millisecond milliseconds", 1),
        ("s sec secs second seconds", 1000),
        ("m min mins minute minutes", 60_000),
        ("h hr hrs hour hours", 3_600_000),
        ("d day days", 86_400_000),
    )
    for word in words.split()
}
_NUMBER = r"[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30}"
# Left to the cache of `re`, so that importing compiles nothing.
_SIZE = rf"({_NUMBER})\s*([a-z]*)"
_TIME_PART = rf"({_NUMBER})\s*([a-z]+)\s*"


def parse_size(text: str) -> int:
    """The bytes in "256MiB", "256 MB", "1.5g" or "4096"."""
    match = re.fullmatch(_SIZE, text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise PolicyError(f'{quote(text)} is not a size; write it like "256MiB"')
    whole, _, fraction = match[1].partition(".")
    if fraction and _BYTES[match[2]] == 1:
        raise PolicyError(f'{quote(text)} is not a whole number of bytes; add a unit, as "1.5GiB"')
    return int(whole + fraction) * _BYTES[match[2]] // int("1" + "0" * len(fraction))


def parse_time(text: str) -> float:
    """The seconds in "500ms", "2m", "1m30s" or "90"."""
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    if re.fullmatch(f"(?:{_TIME_PART})+", plain):
        parts = re.findall(_TIME_PART, plain)
        factors = [_MILLISECONDS.get(unit, 0) for _, unit in parts]
        # "1m1m" and "30s1m" are more likely slips than sums.
        if all(factors) and factors == sorted(set(factors), reverse=True):
            total = sum(float(number) * _MILLISECONDS[unit] for number, unit in parts)
            return round(total / 1000, 9)
    raise PolicyError(f'{quote(text)} is not a time; write it like "30s", "500ms" or "1m30s"')


def format_size(size: int) -> str:
    """A size for a message, such as "256MiB" or "1.5GiB", to two decimals at most."""
    for unit, factor in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= factor:
            return _decimal(size / factor, 2) + unit
    return f"{size}B"


def format_time(seconds: float) -> str:
    """A time for a message, such as "500ms", "60s" or "2m30s"."""
    if 0 < seconds < 1:
        return _decimal(seconds * 1000, 3) + "ms"
    if seconds < 120:
        return _decimal(seconds, 3) + "s"
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    parts = ((minutes // 60, "h"), (minutes % 60, "m"), (milliseconds / 1000, "s"))
    return "".join(_decimal(amount, 3) + unit for amount, unit in parts if amount)


def _decimal(number: float, places: int) -> str:
    return f"{number:.{places}f}".rstrip("0").rstrip(".")


class Variables(Mapping[str, str]):
    """A mapping that can't change, so that a policy holding it can be hashed."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def items(self) -> ItemsView[str, str]:
        return self._values.items()

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __or__(self, other: Mapping[str, str]) -> Variables:
        return Variables({**self._values, **other})

    def __reduce__(self) -> tuple[object, ...]:
        return Variables, (self._values,)

    def __repr__(self) -> str:
        return repr(self._values)


# A parser gets a value, and the folder that relative paths start from ("" for the current one).
Parser = Callable[[object, str], Any]

_LIFTED = frozenset({"none", "unlimited"})
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_INFINITY = float("inf")
_LONGEST_TIME = 10**9  # Seconds, about 30 years: what timers and rlimits can all hold.


class Kind:
    """A type of value. `combine` is set for collections, which `merge` adds to."""

    __slots__ = ("combine", "metavar", "parse", "show")

    def __init__(
        self,
        metavar: str,
        parse: Parser,
        show: Callable[[Any], str] = str,
        combine: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        self.metavar = metavar
        self.parse = parse
        self.show = show
        self.combine = combine


def choice(*words: str) -> Kind:
    """One of a few words."""

    def parse(value: object, base: str) -> str:
        if isinstance(value, str) and (word := spell(value)) in words:
            return word
        raise PolicyError(f"{quote(value)} is not a choice; {suggest(value, words)}")

    return Kind("|".join(words), parse)


def size(least: int = 1) -> Kind:
    """A limit in bytes."""
    return _limit("SIZE", parse_size, format_size, least, 2**62, whole=True)


def count(least: int = 1) -> Kind:
    """A limit on how many."""
    return _limit("N", _parse_number, str, least, 2**31 - 1, whole=True)


def _limit(
    metavar: str,
    from_text: Callable[[str], float],
    show: Callable[[Any], str],
    least: float,
    most: float,
    whole: bool = False,
) -> Kind:
    def parse(value: object, base: str) -> float | None:
        if _is_none(value):
            return None
        if isinstance(value, str):
            number = -1 if value.lstrip().startswith("-") else from_text(value)
        elif isinstance(value, (int, float)) and not isinstance(value, bool):
            number = value
        elif hasattr(value, "total_seconds") and metavar == "TIME":
            number = value.total_seconds()
        elif hasattr(value, "__index__") and not isinstance(value, bool):
            number = value.__index__()  # numpy's integers
        else:
            raise PolicyError(f'{quote(value)} is not a limit; give a number, or "none" to lift it')
        if number == _INFINITY:
            return None
        if not number > 0:  # Worded so that NaN fails too.
            raise PolicyError(f'{quote(value)} is not above zero; to lift the limit use "none"')
        if number < least:
            unit = " (a bare number counts bytes)" if metavar == "SIZE" else ""
            raise PolicyError(f"{quote(value)} is too small{unit}; use at least {show(least)}")
        if number > most:
            raise PolicyError(f'{quote(value)} is too large; to lift the limit use "none"')
        if whole and number != int(number):
            raise PolicyError(f"{quote(value)} is not a whole number; use {int(number) + 1}")
        return int(number) if whole else float(number)

    return Kind(metavar, parse, show)


def _is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _LIFTED)


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise PolicyError(f'{quote(text)} is not a number; write it like 2, or "none"') from None


def _parse_rate(text: str) -> int:
    return parse_size(text.strip().removesuffix("/s"))


def _switch(value: object, base: str) -> bool:
    if isinstance(value, (int, str)) and (word := str(value).strip().lower()) in _TRUTH:
        return _TRUTH[word]
    raise PolicyError(f"{quote(value)} is neither true nor false; use one of the two")


def _text(value: object, what: str) -> str:
    """Text that the kernel can take, from text or a path."""
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str):
        raise PolicyError(f"{quote(value)} is not {what}; give it as a string")
    if "\0" in value:
        raise PolicyError(f"{quote(value)} holds a NUL character; remove it")
    if not value.isascii():
        try:
            os.fsencode(value)
        except UnicodeError:
            # Under an ASCII locale, names on disk are still UTF-8.
            try:
                return os.fsdecode(value.encode(errors="surrogateescape"))
            except UnicodeError:
                raise PolicyError(f"{quote(value)} is not valid Unicode; correct it") from None
    return value


def _word(value: object, what: str) -> str:
    text = _text(value, what)
    if not text.strip():
        raise PolicyError(f"an empty string is not {what}; give one, or leave it out")
    return text


def _name(value: object, base: str) -> str:
    return _word(value, "a name").strip()


def _label(value: object, base: str) -> str | None:
    if _is_none(value):
        return None
    label = _name(value, base)
    if len(label) > 255 or not label.isprintable() or label[:1] in "-" or " " in label:
        raise PolicyError(f"{quote(label)} is not a label; use up to 255 characters and no space")
    return label


def _image(value: object, base: str) -> str | None:
    """Make an image's path absolute. Only text that looks like a path counts as one, or a local
    file could replace a named image.
    """
    if _is_none(value):
        return None
    text = value if isinstance(value, str) else "/"
    if text.startswith(("/", ".", "~")) or text.endswith((".tar", ".tar.gz", ".tgz")):
        return _path(value, base)
    return _label(text, base)


def _pattern(value: object, base: str) -> str:
    text = os.path.expanduser(_word(value, "a path"))
    # A misspelt "~user" must not turn into a relative pattern that hides nothing.
    if text.startswith("~") and "/" in text:
        raise PolicyError(f"{quote(text)} starts at an unknown home folder; give the full path")
    if text.startswith(("$HOME", "${")):
        raise PolicyError(
            f'{quote(text)} holds a variable, which is not expanded; use "~" for home'
        )
    return os.path.normpath(text)


def _path(value: object, base: str) -> str:
    text = _pattern(value, base)
    try:
        path = text if os.path.isabs(text) else os.path.abspath(os.path.join(base, text))
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        hint = "globs work only in hide" if "*" in text else "create it, or correct the path"
        raise PolicyError(f"{quote(os.path.join(base, text))} does not exist; {hint}") from None
    except OSError as error:
        raise PolicyError(
            f"{quote(text)} can't be reached ({error.strerror}); name a path that you can open"
        ) from None
    return path[1:] if path.startswith("//") else path  # normpath keeps two leading slashes.


def _folder(value: object, base: str) -> str | None:
    if value is None or (isinstance(value, str) and value.lower() == "none"):
        return None
    path = _path(value, base)
    if not os.path.isdir(path):
        raise PolicyError(f"{quote(path)} is not a folder; name the folder that holds it")
    return path


def _device(value: object, base: str) -> str:
    text = _pattern(value, base)
    if text.lower() == "gpu":
        return "gpu"
    if not text.startswith("/dev/"):
        raise PolicyError(f'{quote(text)} is not a device; use a path under /dev, or "gpu"')
    return _path(text, base)


def _profile(value: object, base: str) -> str | None:
    if _is_none(value):
        return None
    if isinstance(value, str) and value.lower() == "default":
        return "default"
    fix = 'use "default", "none", or the path of a profile in Docker\'s format'
    try:
        path = _path(value, base)
    except PolicyError as error:
        raise PolicyError(f"{str(error).rpartition(';')[0]}; {fix}") from None
    if not os.path.isfile(path):
        raise PolicyError(f"{quote(path)} is not a file; {fix}")
    return path


def _program(value: object, base: str) -> str | None:
    if _is_none(value):
        return None
    text = _word(value, "a program")
    if os.sep not in text:
        from shutil import which

        if not (found := which(text)):
            raise PolicyError(f"{quote(text)} is not on PATH; install it, or give its full path")
        return os.path.abspath(found)
    # Links stay as they are: a venv's interpreter is known by where its link is.
    path = _path(text, base)
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise PolicyError(f'{quote(path)} is not a program; name one like ".venv/bin/python"')
    return path


def _variable(value: object, base: str) -> str:
    name = _word(value, "a variable's name")
    if "=" in name:
        raise PolicyError(f'the name {quote(name)} holds "="; set values as env = {{NAME = "x"}}')
    return name


def _module(value: object, base: str) -> str:
    name = _name(value, base)
    if not all(part.isidentifier() for part in name.split(".")):
        raise PolicyError(f'{quote(name)} is not a module; write it as imported, like "os.path"')
    return name


def _command(value: object, base: str) -> str:
    name = _name(value, base)
    if os.sep in name:
        return _path(name, base)
    if len(name.split()) > 1:
        raise PolicyError(f"{quote(name)} has arguments; name the program, and use deny_patterns")
    return name


def _regex(value: object, base: str) -> str:
    import re

    text = _word(value, "a pattern")
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise PolicyError(f"{quote(text)} is no regular expression ({error}); correct it") from None
    return text


def _log(value: object, base: str) -> str | None:
    word = str(value).strip().lower() if isinstance(value, (str, bool)) else ""
    if _is_none(value) or word == "false":
        return None
    if word in ("true", "default"):
        return "default"
    path = os.path.abspath(os.path.join(base, _pattern(value, base)))
    if os.path.isdir(path):
        raise PolicyError(f"{quote(path)} is a folder; name a file in it, like audit.jsonl")
    return path


def _or_any(kind: Kind) -> Kind:
    """An allowlist in which `none` allows everything. Adding to `none` starts a list."""

    def parse(value: object, base: str) -> tuple[str, ...] | None:
        lifted = _is_none(value) or value in (("none",), ["none"])
        return None if lifted else kind.parse(value, base)

    def combine(old: Any, new: Any) -> Any:
        return new if old is None or new is None else tuple(dict.fromkeys(old + new))

    return Kind(kind.metavar, parse, kind.show, combine)


def items(value: object) -> Iterable[object]:
    """The members of a list, where one value stands for a list of one."""
    if value is None:
        return ()
    if isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Iterable):
        return (value,)
    # The order of a set differs between processes, and equal input must give equal policies.
    return sorted(value, key=str) if isinstance(value, (set, frozenset)) else value


def list_of(metavar: str, parse_item: Parser, commas: bool = False) -> Kind:
    def parse(value: object, base: str) -> tuple[str, ...]:
        given = items(value)
        if commas:
            given = [part.strip() for item in given for part in _word(item, "a name").split(",")]
        return tuple(dict.fromkeys(parse_item(item, base) for item in given))

    return Kind(metavar, parse, ", ".join, lambda old, new: tuple(dict.fromkeys(old + new)))


def _variables(value: object, base: str) -> Variables:
    pairs = value.items() if isinstance(value, Mapping) else map(_assignment, items(value))
    values = {}
    for key, given in pairs:
        name = _variable(key, base)
        if isinstance(given, bool):
            given = str(given).lower()
        elif isinstance(given, int):
            given = str(given)  # Not floats: 3.10 would arrive as "3.1".
        values[name] = _text(given, f"a value for {quote(name)}")
    return Variables(values)


def _assignment(item: object) -> tuple[str, str]:
    if not isinstance(item, str) or "=" not in item:
        raise PolicyError(
            f"{quote(item)} is not NAME=VALUE; give a value, or pass yours on with pass_env"
        )
    name, _, value = item.partition("=")
    return name, value


def _show_variables(values: Variables) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


TIME = _limit("TIME", parse_time, format_time, 0, _LONGEST_TIME)
RATE = _limit("SIZE", _parse_rate, lambda rate: f"{format_size(rate)}/s", 1, 2**62, whole=True)
# A cgroup's smallest quota is 1 ms in each 100.
CORES = _limit("N", _parse_number, "{:g}".format, 0.01, 2**16)
SWITCH = Kind("true|false", _switch, lambda on: str(on).lower())
NAME = Kind("NAME", _name)
LABEL = Kind("LABEL", _label)
IMAGE = Kind("IMAGE", _image)
FOLDER = Kind("FOLDER", _folder)
PROFILE = Kind("default|none|FILE", _profile)
PROGRAM = Kind("PROGRAM", _program)
PATHS = list_of("PATH", _path)
PATTERNS = list_of("GLOB", _pattern)
DEVICES = list_of("DEVICE", _device)
VARIABLE_NAMES = list_of("NAME", _variable, commas=True)
MODULES = list_of("MODULE", _module, commas=True)
COMMANDS = _or_any(list_of("PROGRAM", _command, commas=True))
IMPORTS = _or_any(MODULES)
REGEXES = list_of("REGEX", _regex)
LOG = Kind("default|none|FILE", _log)
VARIABLES = Kind("NAME=VALUE", _variables, _show_variables, Variables.__or__)
