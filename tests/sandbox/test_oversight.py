import logging

import pytest

import ringfence
from ringfence import Denied, Sandbox
from ringfence.events import Request


def test_the_approver_sees_what_a_command_is_fed():
    asked = []
    with pytest.raises(Denied):
        ringfence.run(["bash"], stdin="echo unseen", allow_commands=["ls"], approve=asked.append)
    assert "stdin: echo unseen" in str(asked[0])


def test_a_newline_cannot_pass_for_its_escape():
    assert str(Request("command", "a\nb")) != str(Request("command", "a\\nb"))


@pytest.mark.parametrize("name", ["BASH_ENV", "PATH", "BASH_FUNC_ls%%"])
def test_a_calls_own_variables_are_judged(name):
    with Sandbox(allow_commands=["ls"]) as box:
        assert box.run("ls", env={"COLUMNS": "9"}).ok
        with pytest.raises(Denied, match=name):
            box.run("ls", env={name: "."})


def test_runs_and_events_reach_logging(caplog):
    with caplog.at_level(logging.INFO, logger="ringfence"):
        ringfence.run("printf %90s", output=100)
    said = [record.getMessage() for record in caplog.records]
    assert said[0].startswith("limit.warning") and "status 0" in said[1]


@pytest.mark.parametrize("mode", ["write", "overlay"])
def test_a_log_in_the_workspace_is_out_of_reach(tmp_path, mode):
    fields = {"workspace": tmp_path, "workspace_mode": mode, "audit": tmp_path / "log"}
    assert ringfence.run("echo >> other && flock other true && rm other", **fields).ok
    for command in ("echo >> log", "flock log true", "rm -f log"):
        assert not ringfence.run(command, **fields).ok
    assert len((tmp_path / "log").read_text().splitlines()) == 4
