"""Parses the time, size, count and rate limits of tools and grants, and keeps the rates."""

import math
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ringfence.errors import PolicyError
from ringfence.policy.kinds import parse_size, parse_time, quote

SLICES = 64


def seconds(name: str, value: float | str | None) -> float:
    """Infinite for None."""
    return _amount(name, value, parse_time, (int, float), 'a time; write it like 30 or "2m"')


def size(name: str, value: int | str | None) -> float:
    return _amount(name, value, parse_size, (int,), 'a size; write it like "256KiB"')


def count(name: str, value: int | None) -> float:
    return _amount(name, value, int, (int,), "a count; write it like 20")


def _amount(
    name: str,
    value: float | str | None,
    parse: Callable[[str], float],
    types: tuple[type, ...],
    expected: str,
) -> float:
    if value is None:
        return math.inf
    try:
        amount = parse(value) if isinstance(value, str) else value
    except ValueError:
        amount = -1
    if type(amount) not in types or not amount >= 0:
        raise PolicyError(f"{name}: {quote(value)} is not {expected}")
    return amount


@dataclass(slots=True)
class _Slice:
    first: float
    last: float
    calls: int


class Rate:
    """At most so many calls in any one period. The caller holds the lock.

    Calls that are close together share a slice and leave the window with the last of them, so the
    limit is never passed and a call waits at most 1/64 of the period too long.
    """

    __slots__ = ("_calls", "_limit", "_period", "_slices", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self._limit, self._period = _parse_rate(text)
        self._slices: deque[_Slice] = deque()
        self._calls = 0

    def wait(self, now: float) -> float:
        """The seconds until a call would be allowed."""
        slices = self._slices
        while slices and slices[0].last + self._period <= now:
            self._calls -= slices.popleft().calls
        return 0 if self._calls < self._limit else slices[0].last + self._period - now

    def spend(self, now: float) -> None:
        """Count a call for which `wait` gave 0."""
        if not self._slices or now - self._slices[-1].first >= self._period / SLICES:
            self._slices.append(_Slice(now, now, 0))
        self._slices[-1].last = now
        self._slices[-1].calls += 1
        self._calls += 1


def _parse_rate(text: object) -> tuple[int, float]:
    pattern = r"\s*([0-9]{1,18})\s*(?:/|per)\s*(\S.*)"
    if isinstance(text, str) and (match := re.fullmatch(pattern, text)):
        try:
            period = parse_time("1" + match[2] if match[2][0].isalpha() else match[2])
        except PolicyError:
            period = 0
        if int(match[1]) and period:
            return int(match[1]), period
    raise PolicyError(f'rate: {quote(text)} is not a rate; write it like "10/minute" or "5/30s"')
