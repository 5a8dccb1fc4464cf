"""Real sandboxes, with a log."""

import json
import logging
import subprocess
import sys

import leftovers
import pytest
from servers import Web

import ringfence
from ringfence import Denied, Gate, Sandbox, Secret, Unavailable
from ringfence.audit import replay


def test_each_kind_of_record_appears_in_a_log_that_verifies(log, tmp_path):
    (tmp_path / "project").mkdir()
    gate = Gate()

    @gate.tool()
    def login(user: str, password: str) -> str:
        return f"{user} with {password}"

    with Web() as web:
        policy = ringfence.Policy(
            audit=log.path,
            workspace=tmp_path / "project",
            allow_hosts=f"app.example.com:{web.port}",
            pin_hosts={"app.example.com": "127.0.0.1"},
            deny_patterns="^whoami",
            secrets={"KEY": Secret("app.example.com", "declared-canary")},
        )
        grant = gate.grant(["login"])
        with Sandbox(policy, grant=grant, approve=lambda asked: asked.kind != "command") as box:
            code = (
                "from ringfence_tools import login; login(user='ann', password='named' + '-canary')"
            )
            box.run_cell(code).check()
            box.run_code(
                f"import urllib.request as u; u.urlopen('http://app.example.com:{web.port}')"
            ).check()
            with pytest.raises(Denied):
                box.run("whoami")
            with box.elevate("more time", 100, timeout=100):
                box.run("touch made # declared-canary").check()
            box.run("head -c 900 /dev/zero", output=1000).check()
            box.commit()
    kinds = {
        "start",
        "run",
        "tool",
        "connection",
        "denial",
        "approval",
        "elevation",
        "commit",
        "limit.warning",
    }
    assert {record["kind"] for record in log.records()} == kinds
    assert {record["sandbox"] for record in log.records()} == {box.id}
    assert [record["fresh"] for record in log.records("run")[:2]] == [True, False]
    assert [
        text for text in ("named-canary", "declared-canary", grant.token) if text in log.text()
    ] == []
    assert log.verify().fault is None


def test_each_job_of_a_batch_has_its_record(log):
    jobs = [{"code": f"exit({index})"} for index in range(12)]
    assert len(list(ringfence.run_many(jobs, audit=log.path, workers=4))) == 12
    assert sorted(record["exit_code"] for record in log.records("run")) == list(range(12))
    assert all(record["fresh"] for record in log.records("run"))


def test_a_program_that_nobody_waits_for_is_recorded(log):
    with Sandbox(audit=log.path) as box:
        box.spawn(["sleep", "20"])
    assert [record["command"] for record in log.records("run")] == [["sleep", "20"]]


@pytest.mark.parametrize("how", ["run", "shell", "spawn", "run_code", "run_cell"])
def test_nothing_runs_once_the_log_cannot_be_written(log, tmp_path, how):
    (project := tmp_path / "project").mkdir()
    program = "open('made', 'w').close()" if "_" in how else "touch made"
    with Sandbox(audit=log.path, workspace=project, workspace_mode="write") as box:
        started = getattr(box, how)(program)
        (started.wait() if how == "spawn" else started).check()
        (project / "made").unlink()
        log.path.parent.rename(tmp_path / "moved")
        log.path.parent.touch()
        with pytest.raises(Unavailable, match="audit log"):
            getattr(box, how)(program)
        with pytest.raises(Unavailable, match="audit log"):
            ringfence.run("touch made", box.policy)
    assert list(project.iterdir()) == []


def test_a_sandbox_cannot_change_its_log(log):
    folder = log.path.parent
    folder.mkdir()
    line = "echo x > other; echo x >> audit.jsonl; rm -f audit.jsonl"
    ringfence.run(line, audit=log.path, workspace=folder, workspace_mode="write")
    assert (folder / "other").exists()
    assert (log.verify().fault, len(log.records("run"))) == (None, 1)


def test_events_outside_a_sandbox_reach_logging_redacted(log, caplog):
    with caplog.at_level(logging.INFO, "ringfence"):
        log.recorder().event("tool", {"password": "canary"})
    assert json.loads(caplog.messages[0])["data"] == {"password": "[REDACTED:by-name]"}


KILLED = """
import os, sys, threading, time, ringfence
how, program, backend, log = sys.argv[1:]
box = ringfence.Sandbox(audit=log, backend=backend, workspace=".", workspace_mode="write")
box.run("true")
threading.Thread(target=getattr(box, how), args=[program]).start()
deadline = time.monotonic() + 20
while not os.path.exists("began") and time.monotonic() < deadline:
    time.sleep(0.01)
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("how", ["run", "shell", "spawn", "run_code", "run_cell"])
def test_a_run_whose_caller_was_killed_is_shown_as_unfinished(log, tmp_path, backend, how):
    (project := tmp_path / "project").mkdir()
    program = "touch began; sleep 20 # mysql -pcanary"
    program = f"import os; os.system('{program}')" if "_" in how else program
    caller = subprocess.run(
        [sys.executable, "-c", KILLED, how, program, backend, log.path], cwd=project
    )
    assert caller.returncode == -9 and (project / "began").exists()
    leftovers.sweep(backend)
    ringfence.run("false", audit=log.path)
    assert [(record["kind"], record.get("start")) for record in log.records()] == [
        *(("start", None), ("run", 1), ("start", None), ("start", None), ("run", 4))
    ]
    assert "canary" not in log.text() and log.verify().fault is None
    show = [sys.executable, "-m", "ringfence", "audit", "show", log.path, "--kind", "run"]
    first, killed, last = subprocess.check_output(show, text=True).splitlines()
    assert first.endswith("exited 0: true") and last.endswith("exited 1: false")
    assert " unfinished: " in killed and "touch began" in killed
    assert [replay.find_run(str(log.path), number)["number"] for number in (1, 2, 3)] == [2, 2, 3]
    assert replay.plan(log.records()[2], str(log.path)).policy.workspace_mode == "write"
