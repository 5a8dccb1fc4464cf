import asyncio
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence import Gate
from ringfence.gate import MAX_REQUEST, Binding


def bind(grant, mode="all", heard=None, **options):
    heard = [] if heard is None else heard
    return Binding(grant, mode, lambda kind, /, **data: heard.append((kind, data)), **options)


def ask(binding, request):
    line = binding.answer(request if isinstance(request, bytes) else json.dumps(request).encode())
    assert line.index(b"\n") == len(line) - 1
    return json.loads(line)


def test_arguments_go_by_name_or_position_and_the_call_is_reported(gate):
    heard = []
    request = {"tool": "search", "positional": ["a\nb"], "arguments": {"limit": 1}}
    assert ask(bind(gate.grant(), heard=heard), request) == {"result": ["a\nb"]}
    [(kind, data)] = heard
    assert (kind, data["arguments"]) == ("tool", {"query": "a\nb", "limit": 1})


@pytest.mark.parametrize(
    ("mode", "names", "expected"),
    [
        ("all", None, ["search", "store"]),
        ("all", ["store"], ["store"]),
        ("approved", None, []),
        ("approved", ["store"], ["store"]),
        ("read_only", None, ["search"]),
        ("read_only", ["store"], []),
    ],
)
def test_the_policy_narrows_what_is_listed_and_what_runs(gate, mode, names, expected):
    heard = []
    binding = bind(gate.grant(names).narrow(), mode, heard)
    assert [tool["name"] for tool in ask(binding, {"list": True})["result"]] == expected
    answers = {
        name: ask(binding, {"tool": name, "positional": ["a"]}) for name in ("search", "store")
    }
    assert [name for name in answers if "result" in answers[name]] == expected
    refused = [data["target"] for kind, data in heard if kind == "denial" and data["fix"]]
    assert refused == [name for name in answers if name not in expected]


def test_a_revoked_grant_neither_runs_nor_lists(gate):
    grant = gate.grant()
    binding = bind(grant)
    assert ask(binding, {"tool": "store"}) == {"result": None}
    grant.revoke()
    for request in ({"tool": "store"}, {"list": True}):
        assert "revoked" in ask(binding, request)["denied"]


def test_a_failure_crosses_without_a_traceback(gate):
    gate.tool(name="divide")(lambda: 1 / 0)
    gate.tool(name="opaque")(lambda: object())
    gate.tool(name="endless")(lambda: itertools.count())
    binding = bind(gate.grant())
    assert ask(binding, {"tool": "divide"}) == {"failed": "ZeroDivisionError: division by zero"}
    for name in ("opaque", "endless"):
        assert ask(binding, {"tool": name})["failed"].endswith("is not JSON")


@pytest.mark.parametrize(
    "request_",
    [
        b"", b"\xff", b"null", b"[]", b"{}", b"[" * 100_000, b'{"list": 1}', b'{"tool": ["store"]}',
        b'{"tool": "store", "token": "x"}', b'{"tool": "store", "arguments": "{}"}', b'{"tool": "\\ud800"}',
        b'{"tool": "store", "positional": "a"}', b'{"tool": "store", "positional": [1, 2]}',
        b'{"tool": "store", "positional": [1], "arguments": {"value": 2}}', b'{"tool": "store", "positional": [NaN]}',
        b'{"tool": "store", "positional": [%b]}' % (b"9" * 100_000), b'{"tool": "store"}' + b" " * MAX_REQUEST,
        b'{"tool": "%b"}' % (b"\\u001b" * 100_000),
    ],
    ids=lambda request: repr(request[:50]),
)  # fmt: skip
def test_a_malformed_request_is_denied_briefly(gate, calls, request_):
    binding = bind(gate.grant())
    assert ask(binding, {"tool": "store", "positional": [1]}) == {"result": 1}
    message = ask(binding, request_)["denied"]
    assert message.isprintable() and len(message) < 500
    assert calls == [1]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)  # fmt: skip


@given(JSON, st.binary())
def test_json_crosses_unchanged_and_noise_is_denied(value, noise):
    gate = Gate()
    gate.tool(name="echo")(lambda value: value)
    binding = bind(gate.grant())
    assert ask(binding, {"tool": "echo", "positional": [value]}) == {"result": value}
    assert list(ask(binding, noise)) == ["denied"]


def test_async_tools_run_on_the_bindings_loop_while_it_can_run_them(gate):
    @gate.tool
    async def where():
        return id(asyncio.get_running_loop())

    request = {"tool": "where"}

    async def main():
        binding, here = bind(gate.grant()), {"result": id(asyncio.get_running_loop())}
        assert await asyncio.to_thread(ask, binding, request) == here
        own = ask(binding, request)
        assert "result" in own and own != here
        assert await asyncio.to_thread(ask, bind(gate.grant(), blocking=True), request) == own
        return binding, own

    binding, own = asyncio.run(main())
    assert ask(binding, request) == own
