"""Values as users write them: spellings, sizes, times and environment variables."""

from __future__ import annotations

import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping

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
