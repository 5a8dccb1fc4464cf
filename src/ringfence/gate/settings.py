"""Reads the times and counts that tools and grants are given."""

import math
from collections.abc import Callable

from ringfence.errors import PolicyError
from ringfence.policy.values import parse_size, parse_time, quote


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
