import asyncio
import contextvars
import json
import logging
import subprocess
import sys
import threading

import pytest

from ringfence import Denied, Gate, PolicyError, Unavailable
from ringfence.gate.call import MAX_OVERRUNS


def test_sync_and_async_tools_answer_and_stay_callable(gate, call):
    @gate.tool(name="twice")
    async def double(number: int) -> int:
        await asyncio.sleep(0)
        return 2 * number

    token = gate.grant().token
    assert call(gate, token, "search", {"query": "a", "limit": 2}) == ["a", "a"]
    assert call(gate, token, "twice", {"number": 2}) == asyncio.run(double(2)) == 4


@pytest.mark.parametrize("error", [KeyError("k"), TimeoutError(), SystemExit(3)])
@pytest.mark.parametrize("name", ["fail", "fail_later"])
def test_a_tools_exception_reaches_the_host_as_it_is(gate, call, error, name):
    @gate.tool
    def fail():
        raise error

    @gate.tool
    async def fail_later():
        raise error

    with pytest.raises(type(error)) as caught:
        call(gate, gate.grant().token, name)
    assert caught.value is error


def test_a_tool_that_overruns_is_given_up_on(gate, call, release):
    @gate.tool(timeout="500ms")
    def wait(hang: bool):
        return hang and release.wait(30)

    token = gate.grant().token
    assert call(gate, token, "wait", {"hang": False}) is False
    with pytest.raises(Denied, match="timed out after 500ms"):
        call(gate, token, "wait", {"hang": True})


@pytest.mark.timing
def test_an_async_tool_that_overruns_is_cancelled(gate, call):
    cancelled = threading.Event()

    @gate.tool(timeout=0.5)
    async def wait():
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    with pytest.raises(Denied, match="timed out"):
        call(gate, gate.grant().token, "wait")
    assert cancelled.wait(10)


def test_a_tool_that_hangs_cannot_take_threads_without_end(gate, release):
    gate.tool(name="hang", timeout=0.001)(lambda: release.wait(30))
    token = gate.grant().token
    for _ in range(MAX_OVERRUNS):
        with pytest.raises(Denied, match="timed out after"):
            gate.call(token, "hang")
    with pytest.raises(Denied, match="still running"):
        gate.call(token, "hang")
    assert gate.call(token, "store", {"value": 1}) == 1


def test_calls_share_a_thread_and_keep_the_callers_context(gate):
    user = contextvars.ContextVar("user")
    user.set("me")
    gate.tool(name="where")(lambda: (threading.get_native_id(), user.get()))
    gate.tool(name="here", timeout=None)(lambda: threading.get_native_id())
    token = gate.grant().token
    [(_, seen)] = {gate.call(token, "where") for _ in range(50)}
    assert seen == "me"
    assert gate.call(token, "here") == threading.get_native_id()


def test_an_async_tool_can_call_the_gate(gate):
    token = gate.grant().token

    @gate.tool
    async def inner():
        return 1

    @gate.tool
    async def outer():
        return gate.call(token, "inner") + await gate.acall(token, "inner")

    assert gate.call(token, "outer") == 2


def test_cancelling_a_call_cancels_the_tool_and_is_on_record(gate, events):
    async def main():
        started = asyncio.Event()

        @gate.tool
        async def wait():
            started.set()
            await asyncio.sleep(30)

        task = asyncio.create_task(gate.acall(gate.grant().token, "wait"))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert events[0].data["error"].startswith("CancelledError")


def test_a_result_over_the_limit_is_withheld_and_the_use_stays_spent(gate, events):
    gate.tool(name="pad", max_result="1KiB")(lambda count: "x" * count)
    token = gate.grant(uses=2).token
    assert len(gate.call(token, "pad", {"count": 1022})) == 1022
    with pytest.raises(Denied, match=r"too large.*1KiB"):
        gate.call(token, "pad", {"count": 1023})
    assert "result" not in events[1].data
    with pytest.raises(Denied, match="spent"):
        gate.call(token, "pad", {"count": 1})


def test_events_tell_of_calls_and_denials(gate, events, caplog):
    caplog.set_level(logging.INFO, "ringfence")
    token = gate.grant(["search"]).token
    gate.call(token, "search", {"query": "private", "limit": 1})
    with pytest.raises(Denied):
        gate.call(token, "store")
    assert events[0].data.pop("seconds") >= 0
    assert [(event.kind, event.data) for event in events] == [
        ("tool", {"name": "search", "arguments": {"query": "private", "limit": 1}, "result": ["private"]}),
        ("denial", {"kind": "tool", "target": "store", "fix": 'name "store" in the grant'}),
    ]  # fmt: skip
    assert [message.split()[0] for message in caplog.messages] == ["tool", "denial"]
    assert "private" not in caplog.text


def test_the_audit_log_records_host_calls_without_the_token(tmp_path):
    gate = Gate(audit=tmp_path / "log")
    gate.tool(name="echo")(lambda text: text)
    token = gate.grant().token
    assert gate.call(token, "echo", {"text": token}) == token
    with pytest.raises(Denied):
        gate.call("forged", "echo")
    text = (tmp_path / "log").read_text()
    assert [json.loads(line)["kind"] for line in text.splitlines()] == ["tool", "denial"]
    assert token not in text


def test_no_tool_runs_if_the_audit_log_cannot_be_written(tmp_path, calls):
    (tmp_path / "file").touch()
    gate = Gate(audit=tmp_path / "file" / "log")
    gate.tool(name="note")(lambda: calls.append(1))
    with pytest.raises(Unavailable, match="audit log"):
        gate.call(gate.grant().token, "note")
    assert calls == []


def test_schemas_come_in_each_apis_form(gate):
    schema = {
        "type": "object",
        "properties": {"query": {"type": "string"}, "limit": {"type": "integer", "default": 5}},
        "required": ["query"],
        "additionalProperties": False,
    }
    head = {"name": "search", "description": "Search the notes."}
    forms = {
        "openai": {"type": "function", "function": {**head, "parameters": schema}},
        "openai-responses": {"type": "function", **head, "parameters": schema, "strict": False},
        "anthropic": {**head, "input_schema": schema},
        "mcp": {**head, "inputSchema": schema, "annotations": {"readOnlyHint": True}},
    }
    grant = gate.grant(["search"])
    assert {name: gate.schemas(name, grant)[0] for name in forms} == forms
    assert (len(gate.schemas()), len(gate.schemas(grant=grant))) == (2, 1)
    with pytest.raises(PolicyError, match='did you mean "anthropic"'):
        gate.schemas("antropic")
    with pytest.raises(PolicyError, match="this gate"):
        Gate().schemas(grant=grant)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"name": "search"}, "already a tool"),
        ({"name": "a b"}, "not a tool name"),
        ({"rate": "often"}, "not a rate"),
        ({"rate": "0/minute"}, "not a rate"),
        ({"timeout": float("nan")}, "not a time"),
        ({"max_result": "big"}, "not a size"),
        ({"read_only": "no"}, "not True or False"),
        ({"check": "x"}, "not a function"),
    ],
)
def test_a_wrong_option_is_an_error_at_once(gate, options, problem):
    with pytest.raises(PolicyError, match=problem):
        gate.tool(**{"name": "new"} | options)(lambda: None)


def test_tools_work_after_a_fork_and_a_hung_one_does_not_hold_up_exit():
    code = """
import os, sys, time
from ringfence import Denied, Gate
gate = Gate()
assert not {"pydantic", "asyncio"} & set(sys.modules)
gate.tool(name="one", timeout=10)(lambda: 1)
gate.tool(name="hang", timeout=0.01)(lambda: time.sleep(29))
token = gate.grant().token
gate.call(token, "one")
if not os.fork():
    os._exit(gate.call(token, "one") + 6)
try:
    gate.call(token, "hang")
except Denied:
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=25) == b"7\n"
