"""The sandbox's half of the smolagents executor, and the encoding of values in both directions.

The host sends this file's text, so it imports nothing of ours. A value is JSON in which every
object is `{kind: data}`. Only `_received`, which runs inside, knows the kind `pickle`.
"""

from __future__ import annotations

import base64
import dataclasses
import datetime
import decimal
import io
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

ANSWER = "text/x-ringfence-final-answer"
MAX_COLLISIONS = 64
_TEXTUAL: dict[type, Callable[[str], object]] = {
    float: float,
    complex: complex,
    decimal.Decimal: decimal.Decimal,
    datetime.datetime: datetime.datetime.fromisoformat,  # before `date`, its base
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
}
_PARSERS = {kind.__name__: parse for kind, parse in _TEXTUAL.items()}


def encode(value: Any, other: Callable[[Any], Any]) -> Any:
    """`other` encodes what is not plain data."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list):
        return [encode(item, other) for item in value]
    if isinstance(value, dict):
        return {"dict": [[encode(part, other) for part in pair] for pair in value.items()]}
    if isinstance(value, (bytes, bytearray)):
        return binary("bytes", value)
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return {kind.__name__: [encode(item, other) for item in value]}
    for textual in _TEXTUAL:
        if isinstance(value, textual):
            return {textual.__name__: str(value)}
    return other(value)


def binary(kind: str, data: bytes | bytearray) -> dict[str, str]:
    return {kind: base64.b64encode(data).decode()}


def decode(tree: Any, readers: Mapping[str, Callable[[bytes], object]]) -> Any:
    """`readers` has the binary kinds that are accepted besides `bytes`."""
    if isinstance(tree, list):
        return [decode(item, readers) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, data),) = tree.items()
    if kind in _PARSERS:
        return _PARSERS[kind](data)
    if kind == "bytes" or kind in readers:
        return readers.get(kind, bytes)(base64.b64decode(data))
    if kind not in ("tuple", "dict", "set", "frozenset"):
        raise ValueError(f"{kind[:40]!r} is not a kind of value that is accepted")
    items = decode(data, readers)
    if kind == "tuple":
        return tuple(items)
    keys = [key for key, _ in items] if kind == "dict" else items
    # Numbers can be chosen to share a hash, and a table of those takes quadratic time to fill.
    if max(Counter(map(hash, keys)).values(), default=0) > MAX_COLLISIONS:
        raise ValueError("too many keys have the same hash")
    return {"dict": dict, "set": set, "frozenset": frozenset}[kind](items)


def _nearest(value: Any) -> Any:
    """The plain data or the picture that stands for an object on its way out."""
    kind, picture = type(value), io.BytesIO()
    if hasattr(kind, "savefig"):
        value.savefig(picture, format="png")
    elif hasattr(kind, "getbands"):
        (value.convert("RGB") if value.mode == "CMYK" else value).save(picture, format="PNG")
    elif hasattr(kind, "tolist"):
        return encode(value.tolist(), _nearest)
    elif dataclasses.is_dataclass(kind):
        return encode(dataclasses.asdict(value), _nearest)
    else:
        return str(value)
    return binary("png", picture.getvalue())


def _received(tree: Any) -> Any:
    import pickle

    return decode(tree, {"pickle": pickle.loads})


class FinalAnswer(BaseException):
    """Ends the step, past any `except Exception`. Displaying it takes its arguments to the host."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {ANSWER: self.args[0]}

    def __repr__(self) -> str:
        return "the final answer"

    __str__ = __repr__


def _stand_in(name: str) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> Any:
        arguments = encode([args, kwargs], _nearest)
        if name != "final_answer":
            return _received(getattr(import_module("ringfence_tools"), name)(arguments))
        answer = FinalAnswer(json.dumps(arguments))
        vars(sys.modules["builtins"])["display"](answer)
        raise answer

    call.__name__ = call.__qualname__ = name
    return call


def install(text: str) -> None:
    """Give the cells their tools and variables."""
    tools, variables = json.loads(text)
    names = vars(sys.modules["__main__"])
    names.update({name: _stand_in(name) for name in tools})
    for name, tree in variables.items():
        try:
            names[name] = _received(tree)
        except Exception as error:
            raise ValueError(f"the variable {name!r} can't be loaded there: {error}") from None
