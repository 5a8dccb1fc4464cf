"""The JSON that goes in and out of a tool, bounded in size and depth before it is validated."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ringfence.gate.refusal import Refusal, without_tokens
from ringfence.policy.kinds import MIB, format_size

MAX_SIZE = MIB
MAX_DEPTH = 32
MAX_VALUES = 100_000

_TOO_LARGE = f"are larger than {format_size(MAX_SIZE)} of JSON; send less"
_ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=dict
)


def invalid(problem: str) -> Refusal:
    return Refusal(f"The arguments {problem}.", "correct the arguments")


def parse(text: str | bytes) -> Any:
    # Unlike `json`, this parser has a depth limit that doesn't depend on the caller's stack.
    from pydantic_core import from_json

    if len(text) > MAX_SIZE:
        raise invalid(_TOO_LARGE)
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise invalid(f"are not valid JSON: {error}") from None


def encode_arguments(arguments: Mapping[str, Any]) -> bytes:
    _measure(arguments)
    try:
        text = _ENCODER.encode(arguments).encode()
    except ValueError as error:
        raise invalid(f"are not valid JSON: {error}") from None
    if len(text) > MAX_SIZE:
        raise invalid(_TOO_LARGE)
    return text


def encode_result(value: object) -> bytes:
    from pydantic_core import to_json

    if isinstance(value, Iterator):  # Encoding would use it up, and it may never end.
        raise TypeError("an iterator is not JSON; return a list")
    return to_json(value, inf_nan_mode="null", bytes_mode="base64")


def encode_values(values: dict[str, Any]) -> bytes:
    """Validated arguments, whose defaults may be anything."""
    from pydantic_core import to_json

    try:
        return to_json(values, fallback=repr)
    except ValueError:
        return to_json({name: ascii(value) for name, value in values.items()})


def for_events(text: bytes) -> Any:
    return json.loads(without_tokens(text.decode()))


def _measure(arguments: object) -> None:
    """Check the limits a level at a time, so that cycles and shared parts reach one too."""
    level, values, characters = [arguments], 0, 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, list | tuple):
                below += value
            elif isinstance(value, Mapping):
                if not all(isinstance(key, str) for key in value):
                    raise invalid("have a key that is not a string")
                characters += sum(map(len, value))
                below += value.values()
            elif value is not None and not isinstance(value, int | float):
                raise invalid(f"hold a {type(value).__name__}, which is not JSON")
            if characters > MAX_SIZE:
                raise invalid(_TOO_LARGE)
            if values + len(below) > MAX_VALUES:
                raise invalid(f"hold more than {MAX_VALUES} values; send fewer")
        if not below:
            return
        level, values = below, values + len(below)
    raise invalid(f"are nested more than {MAX_DEPTH} deep; flatten them")
