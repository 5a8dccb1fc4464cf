import datetime
import enum
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from ringfence import Denied, PolicyError


class Colour(enum.Enum):
    RED = "red"


class Page(BaseModel):
    number: int


@dataclass
class Point:
    x: int


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("hint", "good", "arrives", "bad"),
    [
        (int, 5, 5, "5"),
        (int, 1, 1, True),
        (int, 1, 1, 1.5),
        (float, 1, 1.0, "nan"),
        (bool, True, True, 1),
        (str, "a", "a", None),
        (list[int], [1], [1], [1, "2"]),
        (Iterable[int], [1], [1], [1, "2"]),
        (tuple[int, str], [1, "a"], (1, "a"), [1]),
        (Literal["a", "b"], "b", "b", "c"),
        (Annotated[int, Field(ge=1, le=10)], 10, 10, 11),
        (Annotated[str, Field(pattern="^[a-z]+$")], "abc", "abc", "abc\n"),
        (Path, "a/b", Path("a/b"), 1),
        (datetime.date, "2020-01-02", datetime.date(2020, 1, 2), "soon"),
        (Colour, "red", Colour.RED, "blue"),
        (Page, {"number": 1}, Page(number=1), {"number": "1"}),
        (Point, {"x": 1}, Point(1), {"x": 1, "y": 2}),
    ],
)
def test_only_a_value_that_fits_the_hint_arrives(gate, calls, hint, good, arrives, bad):
    @gate.tool
    def take(value: hint):
        calls.append(value)

    token = gate.grant().token
    gate.call(token, "take", {"value": good})
    with pytest.raises(Denied, match=r"arguments of take are wrong: (value|1)"):
        gate.call(token, "take", {"value": bad})
    assert calls == [arrives]


def test_any_parameter_name_or_kind_works(gate):
    @gate.tool
    def odd(schema: int, /, _hidden: int, *, model_config: int = Field(3, le=3)):
        return [schema, _hidden, model_config]

    token = gate.grant().token
    assert gate.call(token, "odd", {"schema": 1, "_hidden": 2}) == [1, 2, 3]
    with pytest.raises(Denied, match=r"model_config: .* less than or equal to 3"):
        gate.call(token, "odd", {"schema": 1, "_hidden": 2, "model_config": 4})


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [({}, "query: Field required"), ({"query": "a", "p1": 1}, '"p1" is unknown')],
)
def test_a_refusal_says_what_is_wrong_and_what_the_tool_takes(gate, calls, arguments, problem):
    token = gate.grant().token
    assert gate.call(token, "search", '{"query": "a", "limit": 1}') == ["a"]
    with pytest.raises(Denied, match=f"{problem}. It takes query, limit"):
        gate.call(token, "search", arguments)
    assert calls == ["a"]


def cycle():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: {"value": "x" * 2**20}, "larger than 1MiB"),
        (lambda: {"value": "é" * 600_000}, "larger than 1MiB"),
        (lambda: {"value": ["x" * 2**19] * 50_000}, "larger than 1MiB"),
        (lambda: {"value": [0] * 100_000}, "more than 100000 values"),
        (lambda: {"value": nested(32)}, "nested more than 32"),
        (lambda: {"value": nested(5000)}, "nested more than 32"),
        (lambda: {"value": cycle()}, "more than 100000 values"),
        (lambda: {"value": float("nan")}, "not valid JSON"),
        (lambda: {"value": 10**5000}, "not valid JSON"),
        (lambda: {"value": "\ud800"}, "not valid JSON"),
        (lambda: {"value": object()}, "not JSON"),
        (lambda: {1: 2}, "key that is not a string"),
        (lambda: [1], "must be a JSON object"),
        (lambda: '{"value": ', "not valid JSON"),
        (lambda: '{"value": "\ud800"}', "not valid JSON"),
        (lambda: '{"value": 1e999}', "not valid JSON"),
        (lambda: "[" * 100_000, "not valid JSON"),
    ],
)
def test_huge_deep_or_broken_arguments_never_reach_the_tool(gate, calls, make, problem):
    token = gate.grant().token
    gate.call(token, "store", {"value": nested(31)})
    with pytest.raises(Denied, match=problem):
        gate.call(token, "store", make())
    assert calls == [nested(31)]


def test_a_function_whose_arguments_cannot_be_validated_is_no_tool(gate):
    class Opaque:
        pass

    def opaque(value: Opaque): ...
    def loose(**anything): ...
    def lazy():
        yield

    for function in (opaque, loose, lazy):
        with pytest.raises(PolicyError, match="can't be a tool"):
            gate.tool(function)
