"""The log that the command line keeps, and `ringfence audit`."""

import json
import subprocess
import sys

import pytest

import ringfence
from ringfence import Policy, Sandbox, Secret
from ringfence.audit import Recorder, chain, locate

CLI = [sys.executable, "-m", "ringfence"]


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """The default log, which is this test's own."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("RINGFENCE_POLICY", raising=False)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "state/ringfence/audit/audit.jsonl"


def cli(*arguments, stdin=""):
    # In a session of its own, so that no question can reach the terminal of whoever runs the tests.
    done = subprocess.run(
        [*CLI, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=60,
        start_new_session=True,
    )
    assert "Traceback" not in done.stderr
    assert "internal error" not in done.stderr
    return done


def shown(*arguments):
    return [
        json.loads(line) for line in cli("audit", "show", "--json", *arguments).stdout.splitlines()
    ]


def forge(path, **changes):
    """A log that verifies, as anyone can write one."""
    record = {"kind": "run", "how": "run", "command": ["true"], "policy": {}} | changes
    path.write_bytes(chain.append_to(json.dumps(record)[1:-1], chain.ORIGIN)[0])
    return path


def test_run_shell_batch_and_commit_keep_the_default_log(log):
    assert cli("run", "touch", "made").returncode == 0
    assert cli("commit").returncode == 0
    assert cli("shell", stdin="exit 3").returncode == 3
    assert cli("batch", "-", "-o", "results", stdin='{"code": "print(1)"}').returncode == 0
    run, commit, shell, job = (record for record in shown() if record["kind"] != "start")
    assert (run["command"], shell["exit_code"], job["code"]) == (["touch", "made"], 3, "print(1)")
    assert commit["data"]["changes"][0]["path"] == "made"
    assert cli("audit", "verify", log).returncode == 0


def test_a_flag_or_a_policy_chooses_another_log_or_none(log, tmp_path, monkeypatch):
    assert cli("run", "--audit", "none", "touch", "a").returncode == 0
    assert cli("commit", "--audit", "none").returncode == 0
    assert cli("doctor").returncode == cli("policy").returncode == 0
    (tmp_path / "policy.toml").write_text('audit = "own.jsonl"')
    monkeypatch.setenv("RINGFENCE_POLICY", str(tmp_path / "policy.toml"))
    assert cli("run", "touch", "b").returncode == cli("commit").returncode == 0
    assert [record["kind"] for record in shown()] == ["start", "run", "commit"]
    assert ((tmp_path / "own.jsonl").exists(), log.exists()) == (True, False)


@pytest.mark.parametrize("name", ["run", "batch", "commit"])
def test_nothing_is_done_if_the_log_cannot_be_written(tmp_path, name):
    direct = ["--workspace", ".", "--workspace-mode", "write"]
    rest = {"run": [*direct, "touch", "made"], "batch": [*direct, "-", "-o", "out"], "commit": []}
    if name == "commit":
        cli("run", "touch", "made")
    (tmp_path / "link").symlink_to("elsewhere")
    job, made = '{"command": "touch made"}', tmp_path / "project/made"
    done = cli(name, "--audit", tmp_path / "link", *rest[name], stdin=job)
    assert (done.returncode, made.exists()) == (125, False)
    assert "audit log" in done.stderr
    assert (cli(name, *rest[name], stdin=job).returncode, made.exists()) == (0, True)


def test_a_refused_command_is_a_clean_error_and_a_record():
    assert cli("run", "--allow-commands", "echo", "echo", "hi").stdout == "hi\n"
    done = cli("run", "--allow-commands", "ls", "--explain", "echo", "hi")
    assert (done.returncode, done.stdout) == (125, "")
    assert "\n  --allow-commands echo\n" in done.stderr
    assert len(shown("--kind", "denial")) == 1
    assert cli("run", "--allow-commands", "ls", "echo", "hi").stderr.count("allow_commands") == 1


def test_show_filters_and_escapes():
    Recorder(True, sandbox="aaa").event("tool", {"name": "\x1b[2J\u202e"})
    Recorder(True, sandbox="bbb").run({"command": "echo \x1b]0;x\x07\nfake"}, None)
    Recorder(True, sandbox="bbb").event("denial", {})

    def numbers(*filters):
        return [record["number"] for record in shown(*filters)]

    assert numbers("--kind", "tool", "--kind", "run") == [1, 2]
    assert numbers("--sandbox", "b", "--since", "1h") == [2, 3]
    assert numbers("--until", "1h") == numbers("--since", "2999-01-01") == []
    for flags in ([], ["--json"]):
        lines = cli("audit", "show", *flags).stdout.splitlines()
        assert [line.isprintable() for line in lines] == [True] * 3


def test_show_gets_past_lines_that_are_no_records(tmp_path):
    odd = b'{"kind": [], "time": "0001-01-01", "data": 1, "sandbox": {}}\n{"kind": "run", "reason": []}\n'
    (tmp_path / "odd").write_bytes(b"\xff\n[]\n" + b"[" * 100_000 + b"\n" + odd + b'{"vers')
    done = cli("audit", "show", tmp_path / "odd")
    assert (done.returncode, done.stdout.count("\n"), done.stderr.count("skipped")) == (0, 2, 4)


def test_follow_goes_on_across_rotation(monkeypatch, log):
    monkeypatch.setenv("RINGFENCE_AUDIT_SIZE", "4KiB")
    command = [*CLI, "audit", "show", "--follow", "--json", "--kind", "tool"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            for batch in (range(5), range(5, 80)):
                for index in batch:
                    Recorder(True).event("tool", {"i": index})
                seen = [json.loads(process.stdout.readline())["data"]["i"] for _ in batch]
                assert seen == list(batch)
        finally:
            process.kill()
    assert log.with_suffix(".jsonl.2").exists()


def test_verify_prints_the_head_checks_it_later_and_names_an_edit(log):
    Recorder(True).event("tool", {"name": "first"})
    Recorder(True).event("tool", {"name": "second"})
    done = cli("audit", "verify")
    assert "a cut tail or a full rewrite can't be seen" in done.stdout
    head = done.stdout.partition("head: ")[2].split()[0]
    Recorder(True).event("tool", {})
    assert cli("audit", "verify", "--head", head).returncode == 0
    first = log.read_text().splitlines(keepends=True)[0]
    log.write_text(first)
    assert (
        cli("audit", "verify").returncode,
        cli("audit", "verify", "--head", head).returncode,
    ) == (0, 1)
    log.write_text(first.replace("first", "other"))
    done = cli("audit", "verify", "--json")
    assert (done.returncode, json.loads(done.stdout)["fault"]["number"]) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show"], "there is no audit log"),
        (["verify", "."], "is a folder"),
        (["verify", "/dev/null"], "not a plain file"),
        (["verify", "--head", "abc"], "is not a head"),
        (["show", "--since", "lately"], "is not a time"),
        (["replay", "1", "2"], "one number"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    done = cli("audit", *arguments)
    assert (done.returncode, message in done.stderr) == (125, True)


def test_each_way_of_running_replays_to_the_same_outcome():
    with Sandbox(audit=True, memory="128MiB") as box:
        box.run(["echo", "a b"])
        box.run("echo $A $PWD; exit 4", env={"A": "b"}, cwd="/tmp")
        box.run_code("print(6 * 7)")
        box.shell("echo hello")
        box.run_cell("6 * 7")
        box.spawn("echo spawned", timeout=25, cpu_time=25, output=1000).wait()
        box.run("sleep 20", timeout=0.2)
    runs = shown("--kind", "run")
    assert len(runs) == 7
    for record in runs:
        done = cli("audit", "replay", record["number"])
        assert (done.returncode, "the outcome matches" in done.stdout) == (0, True), done


def test_replay_takes_the_last_run_and_says_what_differs_and_what_was_not_kept():
    ringfence.run("true", audit=True)
    given = {
        "stdin": "x",
        "files": {"a.txt": "y"},
        "secrets": {"KEY": Secret("example.com", "canary")},
    }
    assert ringfence.run("cat a.txt # canary", audit=True, **given).ok
    done = cli("audit", "replay", "--json", "--yes")
    report = json.loads(done.stdout)
    assert (done.returncode, report["differences"]["exit_code"]) == (1, {"recorded": 0, "now": 1})
    for need in ("stdin", "a.txt", "the secret KEY", "command that were redacted"):
        assert need in " ".join(report["missing"])


def test_other_output_is_another_outcome():
    ringfence.run_code("import os; print(os.urandom(16))", audit=True)
    done = cli("audit", "replay")
    assert (done.returncode, "other output" in done.stdout) == (1, True)


def test_a_wider_policy_needs_a_yes(tmp_path):
    folder = tmp_path / "project"
    log = forge(
        tmp_path / "log", command=["touch", f"{folder}/made"], policy={"write": [str(folder)]}
    )
    done = cli("audit", "replay", log, stdin="y\n")
    assert (done.returncode, (folder / "made").exists()) == (125, False)
    assert f"wider  write = {folder}" in done.stderr
    cli("audit", "replay", log, "--yes")
    assert (folder / "made").exists()


@pytest.mark.parametrize(("answer", "status"), [("y", 0), ("n", 125)])
def test_the_person_at_the_terminal_decides(pane, answer, status):
    ringfence.run("true", audit=True, timeout=None)
    pane.start("audit", "replay", locate(True))
    pane.prompts("Allow it? [y/N]")
    assert "  timeout: none" in pane.lines()
    pane.type(answer)
    pane.ends(status)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"limits": {"timeout": None}}, "wider than the default in timeout"),
        ({"policy": {"audit": "other.jsonl"}}, "wider than the default in audit"),
        ({"policy": Policy(preload="json").to_dict()}, "wider than the default in preload"),
        ({"policy": {"approve": 1}}, "unknown field"),
        ({"policy": {"env": 7}}, "NAME=VALUE"),
        ({"policy": []}, "`policy` is missing or wrong"),
        ({"how": "close"}, "`how` is missing or wrong"),
        ({"capped": ["command"]}, "was capped"),
        ({"version": 2}, "later ringfence"),
        ({"kind": "tool"}, "has no run"),
    ],
)
def test_a_log_is_not_trusted(tmp_path, log, changes, message):
    done = cli("audit", "replay", forge(tmp_path / "log", **changes))
    assert (done.returncode, message in done.stderr, log.exists()) == (125, True, False)
