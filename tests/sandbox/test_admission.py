import asyncio
import json
import logging
import subprocess
import sys

import pytest
from leftovers import require

import ringfence
from ringfence import Denied, Sandbox
from ringfence.events import Request

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.once
def test_the_approver_sees_what_a_command_is_fed():
    asked = []
    with pytest.raises(Denied):
        ringfence.run(["bash"], stdin="echo unseen", allow_commands=["ls"], approve=asked.append)
    assert "stdin: echo unseen" in str(asked[0])


@pytest.mark.once
def test_a_newline_cannot_pass_for_its_escape():
    assert str(Request("command", "a\nb")) != str(Request("command", "a\\nb"))


@pytest.mark.parametrize("name", ["BASH_ENV", "PATH", "BASH_FUNC_ls%%"])
@pytest.mark.once
def test_a_calls_own_variables_are_judged(name):
    with Sandbox(allow_commands=["ls"]) as box:
        assert box.run("ls", env={"COLUMNS": "9"}).ok
        with pytest.raises(Denied, match=name):
            box.run("ls", env={name: "."})


@pytest.mark.once
def test_runs_and_events_reach_logging(caplog):
    with caplog.at_level(logging.INFO, logger="ringfence"):
        ringfence.run("printf %90s", output=100)
    said = [record.getMessage() for record in caplog.records]
    assert said[0].startswith("limit.warning") and "status 0" in said[1]


@pytest.mark.parametrize("mode", ["write", "overlay"])
def test_a_log_in_the_workspace_is_out_of_reach(tmp_path, mode, backend):
    fields = {"workspace": tmp_path, "workspace_mode": mode, "audit": tmp_path / "log"}
    assert ringfence.run("echo >> other && flock other true && rm other", **fields).ok
    for command in ("echo >> log", "flock log true", "rm log"):
        # In a copy, a program may do as it likes with a file of that name.
        assert not ringfence.run(command, **fields).ok or (
            mode == "overlay" and backend != "native"
        )
    kinds = [record["kind"] for record in records(tmp_path / "log")]
    assert [kind for kind in kinds if kind != "denial"] == ["start", "run"] * 4
    with Sandbox(**fields) as box:
        assert box.run("cat log; rm log; echo forged > log").stdout == ""
        assert mode == "write" or box.commit() == []
    assert len(records(tmp_path / "log")) > 8


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_gates_own_log_has_calls_from_inside_once(tmp_path):
    gate = ringfence.Gate(audit=tmp_path / "gate")

    @gate.tool
    def ping() -> str:
        return "pong"

    for audit in (None, tmp_path / "gate"):
        ringfence.run("ringfence-tool ping", grant=gate.grant(["ping"]), audit=audit).check()
    assert [record["kind"] for record in records(tmp_path / "gate")] == [
        "tool",
        "start",
        "tool",
        "run",
    ]


@pytest.mark.once
@pytest.mark.timing
def test_what_is_still_running_at_the_end_is_on_record(tmp_path):
    code = f"""
import ringfence, time
gate = ringfence.Gate()
@gate.tool
def slow() -> None: time.sleep(20)
ringfence.run("ringfence-tool slow", grant=gate.grant(["slow"]), audit={str(tmp_path / "log")!r}, timeout=2)
ringfence.Sandbox(audit={str(tmp_path / "log")!r}).spawn("sleep 20")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    found = records(tmp_path / "log")
    assert any("unfinished" in record.get("data", {}).get("error", "") for record in found)
    assert "sleep 20" in [record.get("command") for record in found]


@pytest.mark.once
def test_a_refused_commands_secrets_reach_no_log(tmp_path, caplog):
    fields = {"deny_patterns": ["deploy"], "audit": tmp_path / "log", "approve": lambda _: False}
    with (
        caplog.at_level(logging.INFO, "ringfence"),
        Sandbox(**fields) as box,
        pytest.raises(Denied),
    ):
        box.run("deploy canary1 --password=canary2 -u a:canary3", env={"API_TOKEN": "canary1"})
    for text in (caplog.text, (tmp_path / "log").read_text()):
        assert "deploy" in text and "canary" not in text


def test_an_approved_line_has_the_shells_variables_and_can_be_replayed(tmp_path):
    with Sandbox(allow_commands=["ls"], approve=lambda _: True, audit=tmp_path / "log") as box:
        box.shell("cd /usr; d='a b'; f() { echo $PWD; }")
        assert box.shell('basename "/$d"; f').stdout == "a b\n/usr\n"
        box.run("basename /c")
    replay = [sys.executable, "-m", "ringfence", "audit", "replay", tmp_path / "log", "--yes"]
    assert "the outcome matches" in subprocess.run(replay, capture_output=True, text=True).stdout


def test_a_listed_programs_own_parts_run():
    require("cc", "git")
    with Sandbox(allow_commands=["cc", "git"]) as box:
        assert box.run("echo 'int main(){}' > a.c && cc a.c").ok
        commit = "git init -q -b m && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m m"
        assert box.run(commit).check().stderr == ""


@pytest.mark.once
def test_a_cancelled_request_holds_up_no_other():
    async def main():
        async def approve(request):
            await asyncio.sleep(20 if request.target == "id" else 0)
            return True

        async with ringfence.aio.AsyncSandbox(allow_commands=["ls"], approve=approve) as box:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.run("id"), 0.3)
            assert (await asyncio.wait_for(box.run("date"), 10)).ok

    asyncio.run(main())


@pytest.mark.timing
def test_usage_and_the_overlap_warning_take_in_elevations(tmp_path):
    with Sandbox(write=[tmp_path]), Sandbox(approve=lambda _: True) as box:
        with pytest.warns(UserWarning, match="two live"), box.elevate("why", 20, write=[tmp_path]):
            box.run_code("import time\nwhile time.process_time() < 0.3: pass")
        assert box.usage().cpu_time > 0.25
