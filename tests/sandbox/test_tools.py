"""Calling the host's tools from inside."""

import asyncio
import json
import threading

import pytest

import ringfence
from ringfence import Gate, Policy, PolicyError, Sandbox, aio
from ringfence.gate import MAX_REQUEST

pytestmark = pytest.mark.usefixtures("backend")

CALL = "from ringfence_tools import {0}; print({0}('x'))"


@pytest.fixture
def gate():
    gate = Gate()
    gate.calls = []

    @gate.tool(read_only=True)
    def search(query: str, limit: int = 2) -> list[str]:
        """Finds things."""
        gate.calls.append(query)
        return [query] * limit

    @gate.tool
    def send(text: str) -> str:
        gate.calls.append(text)
        if text == "fail":
            raise KeyError("no such mailbox")
        return "sent"

    return gate


@pytest.mark.parametrize("fields", [{}, {"host_network": True}, {"env": {"PYTHONPATH": "/x"}}])
@pytest.mark.harmless
def test_a_tool_can_be_called_from_every_kind_of_run(gate, fields):
    with Sandbox(grant=gate.grant(["search"]), **fields) as box:
        cell = box.run_cell(
            "from ringfence_tools import search; search(query='é', limit=1), search.__doc__"
        )
        assert cell.value == "(['é'], 'Finds things.')"
        assert box.run_code(CALL.format("search")).stdout == "['x', 'x']\n"
        assert box.run(["python", "-c", CALL.format("search")]).stdout == "['x', 'x']\n"
        assert json.loads(box.shell("ringfence-tool search query=7 limit=1").stdout) == ["7"]
        assert json.loads(box.run("""ringfence-tool search '{"query": "j"}'""").stdout) == [
            "j",
            "j",
        ]
        assert "search(query, limit)  Finds things." in box.run("ringfence-tool").stdout


@pytest.mark.harmless
def test_a_refusal_is_an_exception_inside_and_a_denial_outside(gate):
    grant = gate.grant(["search"])
    with Sandbox(grant=grant) as box:
        assert box.run_code(CALL.format("search")).ok
        refused = box.run_code(CALL.format("send"))
        assert "ringfence_tools.Denied" in refused.stderr and refused.denials[0].kind == "tool"
        assert box.run("ringfence-tool search limit=x").exit_code == 1
        grant.revoke()
        assert "Denied" in box.run_code(CALL.format("search")).stderr
    assert gate.calls == ["x"]


@pytest.mark.once
def test_a_tools_failure_comes_in_without_a_traceback(gate):
    result = ringfence.run_code(
        "import ringfence_tools as t; t.send('fail')", grant=gate.grant(["send"])
    )
    assert "ToolError: KeyError" in result.stderr and "test_tools" not in result.stderr


@pytest.mark.parametrize(
    ("tools", "names", "usable"),
    [
        ("all", None, ["search", "send"]),
        ("approved", None, []),
        ("approved", ["send"], ["send"]),
        ("read_only", ["search", "send"], ["search"]),
    ],
)
@pytest.mark.once
def test_the_policy_narrows_the_grant(gate, tools, names, usable):
    with Sandbox(grant=gate.grant(names), tools=tools) as box:
        assert [name for name in ("search", "send") if box.run_code(CALL.format(name)).ok] == usable


@pytest.mark.harmless
def test_the_token_stays_outside_and_without_a_grant_there_is_nothing(gate):
    grant = gate.grant(["search"])
    own = """$(python -c 'import ringfence_tools as t; print(t.__file__)' | xargs dirname)"""
    look = f"env; grep -rh '' /.ringfence {own} $(which ringfence-tool) /proc/self/environ"
    seen = ringfence.run(look, grant=grant).stdout
    assert "ringfence_tools" in seen and grant.token not in seen
    assert "ModuleNotFoundError" in ringfence.run_code("import ringfence_tools").stderr
    with pytest.raises(PolicyError, match="not its token"):
        Sandbox(grant=grant.token)


def test_nonsense_and_floods_are_refused_and_bounded(gate):
    code = """
import socket, ringfence_tools as t
def connect():
    s = socket.socket(socket.AF_UNIX); s.connect(t.SOCKET); return s
for data in (b"\\xff", b"[" * 100000, b"{}"):
    s = connect(); s.sendall(data); s.shutdown(1); print(b"denied" in s.recv(9999))
try: t.search("x" * (30 << 20))
except t.Denied: print(True)
idle = [connect() for _ in range(100)]
"""
    before = threading.active_count()
    with Sandbox(grant=gate.grant(["search"])) as box:
        assert box.run_cell(code).stdout == "True\n" * 4
        assert box.run_cell("t._MAX_REQUEST").value == str(MAX_REQUEST)
        assert threading.active_count() <= before + 20
        assert box.run_cell("idle.clear(); t.search('x', 1)").value == "['x']"
    assert gate.calls == ["x"]


def test_an_async_tool_runs_on_the_callers_loop():
    async def main():
        gate, loop = Gate(), asyncio.get_running_loop()

        @gate.tool
        async def where(name: str) -> bool:
            return asyncio.get_running_loop() is loop

        assert (
            await aio.run_code(CALL.format("where"), grant=gate.grant(["where"]))
        ).stdout == "True\n"

    asyncio.run(main())


@pytest.mark.usefixtures("unmasked_sockets")
def test_tiers_set_files_and_tools_together_and_run_side_by_side(gate, tmp_path, monkeypatch):
    (tmp_path / "home/.aws").mkdir(parents=True)
    for name in ("home/notes", "home/.aws/credentials", "elsewhere"):
        (tmp_path / name).write_text(f"{name} ")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    look = f"cat ~/notes ~/.aws/credentials {tmp_path}/elsewhere; ringfence-tool | cut -d'(' -f1 | sed 1d"
    grant = gate.grant(["search", "send"])
    with (
        Sandbox(Policy.preset("trust-low"), grant=grant) as low,
        Sandbox(Policy.preset("trust-medium"), grant=grant) as medium,
    ):
        assert low.run(look).stdout.split() == ["search"]
        assert medium.run(look).stdout.split() == ["home/notes", "search", "send"]
        assert low.run("touch $TMPDIR/mine").ok and not medium.run("ls $TMPDIR/mine").ok
        assert "network" in low.enforced and "network" in medium.enforced
    with Sandbox(Policy.preset("trust-high"), grant=gate.grant()) as high:
        assert high.run(look).stdout.split() == ["home/notes", "elsewhere", "search", "send"]
        assert high.run(["touch", tmp_path / "new"]).ok and "network" not in high.enforced


def test_two_live_sandboxes_that_write_the_same_place_warn(tmp_path, recwarn):
    (tmp_path / "inner").mkdir()
    with Sandbox(write=[tmp_path]), Sandbox(workspace=tmp_path):
        assert not recwarn
        with pytest.warns(UserWarning, match="two live sandboxes"):
            Sandbox(write=[tmp_path / "inner"]).close()
    Sandbox(write=[tmp_path]).close()
    assert not recwarn


def test_an_async_tool_works_from_a_blocking_call_inside_an_event_loop():
    async def main():
        gate = Gate()

        @gate.tool(timeout=20)
        async def echo(text: str) -> str:
            return text

        return ringfence.run_code(CALL.format("echo"), grant=gate.grant(["echo"])).stdout

    assert asyncio.run(main()) == "x\n"
