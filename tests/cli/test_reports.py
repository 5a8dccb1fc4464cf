"""`ringfence policy` and `ringfence doctor`, and through the first, how flags become a policy."""

import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def cli(tmp_path):
    def cli(*arguments, cwd=tmp_path, **variables):
        return subprocess.run(
            [sys.executable, "-m", "ringfence", *arguments],
            cwd=cwd,
            env={**os.environ, "RINGFENCE_POLICY": "", **variables},
            capture_output=True,
            text=True,
            timeout=60,
        )

    return cli


@pytest.fixture
def effective(cli):
    return lambda *flags, **more: json.loads(cli("policy", "--json", *flags, **more).stdout)[
        "policy"
    ]


def test_flags_override_a_file_and_repeated_ones_add(effective, tmp_path):
    (tmp_path / "ci.toml").write_text('timeout = 5\nnoexec = true\nread_only = true\nenv = "A=1"')
    policy = effective(
        *("--policy", "ci.toml", "--timeout", "none", "--no-noexec", "--cpu_time", "2m"),
        *("--env", "B=2=3", "--hide", "a", "--hide", "b"),
    )
    assert (policy["timeout"], policy["cpu_time"]) == (None, 120)
    assert (policy["noexec"], policy["read_only"]) == (False, True)
    assert (policy["env"], policy["hide"]) == ({"A": "1", "B": "2=3"}, ["a", "b"])


def test_a_policy_file_counts_only_when_named(effective, tmp_path):
    (tmp_path / "ringfence.toml").write_text("timeout = 5")
    assert effective(RINGFENCE_POLICY="ringfence.toml")["timeout"] == 5
    assert effective()["timeout"] == 60


def test_a_file_goes_on_top_of_a_preset_unless_it_names_another(cli, effective, tmp_path):
    (tmp_path / "ci.toml").write_text("timeout = 5")
    policy = effective("--preset", "strict", "--policy", "ci.toml")
    assert (policy["timeout"], policy["processes"]) == (5, 1)
    (tmp_path / "ci.toml").write_text('preset = "dev"')
    assert "name only one" in cli("policy", "--preset", "strict", "--policy", "ci.toml").stderr


def test_the_workspace_is_the_current_folder_unless_the_policy_says(effective, tmp_path):
    assert effective()["workspace"] == str(tmp_path)
    assert effective("--workspace", "none")["workspace"] is None
    assert effective("--preset", "service")["workspace"] is None


def test_home_and_what_holds_it_are_a_workspace_only_when_named(cli, effective, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    assert effective("--workspace", ".", cwd=home, HOME=str(home))["workspace"] == str(home)
    for folder in (home, tmp_path, "/"):
        done = cli("run", "true", cwd=folder, HOME=str(home))
        assert done.returncode == 125
        assert "--workspace none" in done.stderr


def test_policy_shows_the_fields_their_mechanisms_and_the_plan(cli, tmp_path):
    report = json.loads(cli("policy", "--json").stdout)
    assert "memory" in report["enforced"]
    assert str(tmp_path) in str(report["plan"])
    text = cli("policy", "--memory", "1g").stdout
    assert "* memory 1GiB" in " ".join(text.split())
    assert f"Enforced by {report['backend']}" in text
    assert "Plan: " in text


def test_a_policy_that_cannot_be_enforced_is_still_shown(cli):
    done = cli("policy", "--backend", "native", "--isolation", "vm", "--json")
    assert done.returncode == 125
    assert json.loads(done.stdout)["policy"]["isolation"] == "vm"
    assert "isolation" in done.stderr


def test_doctor_really_runs_a_program(cli):
    done = cli("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (0, True)
    (used,) = (one for one in report["backends"] if one["name"] == report["trial"]["backend"])
    assert used["available"]
    text = cli("doctor").stdout
    assert used["findings"][0]["name"] in text
    assert "Ready" in text
