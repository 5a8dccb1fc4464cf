"""The two presets that wrap other people's programs: a coding agent, and a stdio server."""

import json
import os
import shutil
import subprocess
import sys
from subprocess import PIPE

import leftovers
import pytest

RUN = [sys.executable, "-m", "ringfence", "run"]
AGENT = """#!/usr/bin/env node
const fs = require("fs"), home = require("os").homedir(), login = `${home}/.agent/login.json`;
const runs = JSON.parse(fs.readFileSync(login)).runs + 1;
fs.writeFileSync(`${login}.tmp`, JSON.stringify({runs}));
fs.renameSync(`${login}.tmp`, login);
fs.writeFileSync("edited.txt", require("words"));
console.log(JSON.stringify({node: process.execPath, diary: fs.existsSync(`${home}/diary`)}));
"""


@pytest.fixture(autouse=True)
def no_policy_file(monkeypatch):
    monkeypatch.delenv("RINGFENCE_POLICY", raising=False)


def test_an_agent_under_nvm_edits_the_project_and_keeps_its_login(tmp_path):
    leftovers.require("node")
    home = tmp_path / "home"
    prefix = home / ".nvm/versions/node/v20.0.0"
    for name, text in {
        prefix / "lib/node_modules/agent/cli.js": AGENT,
        prefix / "lib/node_modules/agent/node_modules/words/index.js": "module.exports = 'hi'",
        home / ".agent/login.json": '{"runs": 0}',
        home / "project/README": "",
        home / "diary": "canary",
    }.items():
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text(text)
    (prefix / "bin").mkdir()
    shutil.copy(shutil.which("node", path="/usr/local/bin:/usr/bin"), prefix / "bin")
    (prefix / "bin/agent").symlink_to("../lib/node_modules/agent/cli.js")
    (prefix / "bin/agent").chmod(0o755)
    path = f"{prefix}/bin:/usr/bin:/bin"
    env = {**os.environ, "HOME": str(home), "NVM_DIR": f"{home}/.nvm", "PATH": path}
    for _ in range(2):
        command = [*RUN, "--preset", "dev", "--write", f"{home}/.agent", "--", "agent"]
        done = subprocess.run(
            command, input=b"", capture_output=True, cwd=home / "project", env=env, timeout=60
        )
        assert (done.returncode, done.stderr) == (0, b"")
        assert json.loads(done.stdout) == {"node": f"{prefix}/bin/node", "diary": False}
    login = home / ".agent/login.json"
    assert (json.loads(login.read_text()), login.stat().st_uid) == ({"runs": 2}, os.getuid())
    assert (home / "project/edited.txt").read_text() == "hi"


def test_a_service_answers_each_line_before_the_next_is_sent(tmp_path):
    (tmp_path / "private").touch()
    server = "import os, sys\nfor line in sys.stdin: print(line.strip().upper(), os.listdir())"
    command = [*RUN, "--preset", "service", "--", sys.executable, "-c", server]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0, cwd=tmp_path) as process:
        for number in range(100):
            process.stdin.write(b"call %d\n" % number)
            assert process.stdout.readline() == b"CALL %d []\n" % number
        process.stdin.close()
        assert process.wait(20) == 0


def test_a_new_file_that_the_host_would_execute_is_reported_with_its_name_escaped(tmp_path):
    project = tmp_path / "odd\x1b[2Jname"
    project.mkdir()
    line = "mkdir -p .git/hooks; touch .git/hooks/pre-commit"
    command = [*RUN, "--preset", "dev", "sh", "-c", line]
    done = subprocess.run(command, input=b"", capture_output=True, cwd=project, timeout=60)
    assert (done.returncode, done.stdout) == (0, b"")
    assert done.stderr.startswith(b"ringfence: protected: ")
    assert b".git" in done.stderr
    assert b"\x1b" not in done.stderr


def test_one_that_is_found_only_on_close_is_reported_too(tmp_path):
    line = "mkdir -p deep/.git/hooks; touch deep/.git/hooks/pre-commit"
    command = [*RUN, "--preset", "dev", "--json", "sh", "-c", line]
    done = subprocess.run(command, input=b"", capture_output=True, cwd=tmp_path, timeout=60)
    denial = json.loads(done.stdout)["denials"][0]
    assert denial["kind"] == "protected"
    assert denial["target"].startswith(f"{tmp_path}/deep/.git")
