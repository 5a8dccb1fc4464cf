import json
import os
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from ringfence import Policy, PolicyError
from ringfence.policy import resolve, run_limits
from ringfence.policy.fields import FIELDS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "note.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_the_default_policy_limits_everything_and_grants_nothing():
    policy = Policy()
    assert (policy.timeout, policy.cpu_time, policy.output) == (60, 30, 2**20)
    assert (policy.memory, policy.disk, policy.processes) == (256 * 2**20, 100 * 2**20, 64)
    assert (policy.workspace, policy.read, policy.write, policy.env) == (None, (), (), {})
    assert policy == Policy.preset("default")


@pytest.mark.parametrize(
    ("name", "given", "parsed"),
    [
        ("memory", "1g", 2**30),
        ("memory", 1e9, 10**9),
        ("memory", "None", None),
        ("timeout", 5, 5.0),
        ("timeout", timedelta(minutes=1), 60.0),
        ("timeout", float("inf"), None),
        ("processes", "12", 12),
        ("cpus", "0.5", 0.5),
        ("disk_rate", "10MiB/s", 10 * 2**20),
        ("noexec", "false", False),
        ("workspace", "none", None),
        ("seccomp", "none", None),
        ("hide", ["./.env", "**/*.pem", ".env"], (".env", "**/*.pem")),
        ("devices", ["GPU", "/dev/null"], ("gpu", "/dev/null")),
        ("preload", "json, os.path", ("json", "os.path")),
        ("pass_env", {"B", "A"}, ("A", "B")),
    ],
)
def test_values_are_held_in_one_form(name, given, parsed):
    value = getattr(Policy(**{name: given}), name)
    assert (value, type(value)) == (parsed, type(parsed))


def test_paths_become_absolute_and_links_stay_links(folder):
    (folder / "link").symlink_to("data")
    policy = Policy(workspace=Path("link"), read="~/note.txt", hide="~/gone")
    assert policy.workspace == str(folder / "link")
    assert policy.read == (str(folder / "note.txt"),)
    assert policy.hide == (str(folder / "gone"),)


def test_a_bare_interpreter_is_found_on_path_and_its_link_is_kept(folder, monkeypatch):
    (folder / "data/snake").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(folder / "data"))
    assert Policy(python="snake").python == str(folder / "data/snake")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timout": 1}, 'unknown field "timout"; did you mean "timeout"'),
        ({"self": 1}, 'unknown field "self"'),
        ({"preset": "dev"}, r"Policy\.preset"),
        ({"memory": "256 potatoes"}, 'memory: "256 potatoes" is not a size'),
        ({"memory": 256}, "memory: .*counts bytes.*at least 6MiB"),
        ({"memory": True}, "memory: True is not a limit"),
        ({"memory": 10**5000}, "memory: .*too large"),
        ({"open_files": 15}, "open_files: .*at least 16"),
        ({"stack": "64k"}, "stack: .*at least 128KiB"),
        ({"timeout": 0}, 'timeout: .*above zero.*"none"'),
        ({"timeout": "-5s"}, "timeout: .*above zero"),
        ({"cpu_time": float("nan")}, "cpu_time: .*above zero"),
        ({"processes": 1.5}, "processes: .*whole number"),
        ({"overflow": "truncat"}, 'overflow: .*did you mean "truncate"'),
        ({"noexec": "maybe"}, "noexec: .*neither true nor false"),
        ({"read": "gone"}, "read: .*does not exist"),
        ({"read": ""}, "read: an empty string"),
        ({"write": [3]}, "write: 3 is not a path"),
        ({"hide": "$HOME/.ssh"}, "hide: .*not expanded"),
        ({"hide": "~no-such-user/.ssh"}, "hide: .*unknown home"),
        ({"workspace": "note.txt"}, "workspace: .*not a folder"),
        ({"devices": "/dev/../etc"}, "devices: .*under /dev"),
        ({"seccomp": "gone.json"}, 'seccomp: .*does not exist; use "default"'),
        ({"python": "no-such-python"}, "python: .*not on PATH"),
        ({"python": "./note.txt"}, "python: .*not a program"),
        ({"preload": "a-b"}, "preload: .*not a module"),
        ({"env": {"A=B": "c"}}, 'env: .*holds "="'),
        ({"env": {"A": "\0"}}, "env: .*NUL"),
        ({"env": {"A": 3.10}}, "env: .*as a string"),
        ({"env": "TOKEN"}, "env: .*pass_env"),
        ({"pass_env": "A\0"}, "pass_env: .*NUL"),
        ({"read_only": True, "write": "data"}, "read_only contradicts write"),
        ({"read_only": True, "workspace_mode": "write"}, "read_only contradicts workspace_mode"),
        ({"read": "data", "write": "./data/"}, "both read and write"),
        ({"workspace": ".", "workspace_mode": "read", "write": "."}, "write names the workspace"),
        ({"workspace": "data", "hide": "~"}, "would hide the workspace"),
        ({"workspace": "data", "hide": "~/d*"}, "would hide the workspace"),
        ({"workspace": "data", "hide": "."}, "would hide the workspace"),
    ],
)
def test_a_wrong_policy_is_refused_with_its_field_and_the_fix(fields, message):
    with pytest.raises(PolicyError, match=message):
        Policy(**fields)


def test_a_change_is_checked_against_the_fields_already_set():
    policy = Policy(write="data")
    with pytest.raises(PolicyError, match="read_only contradicts"):
        policy.replace(read_only=True)


def test_a_policy_and_its_variables_cannot_change():
    variables = {"A": "1"}
    policy = Policy(env=variables)
    variables["A"] = "2"
    with pytest.raises(AttributeError, match="replace"):
        policy.memory = 1
    with pytest.raises(TypeError):
        policy.env["A"] = "3"
    assert policy.env == {"A": "1"}


def test_equality_is_by_value_however_it_was_written():
    one = Policy(memory="256m", env={"A": 1, "B": True})
    other = Policy(env=["B=true", "A=1"])
    assert len({one, other}) == 1
    assert (one.named, other.named) == ({"memory", "env"}, {"env"})
    changed = one.replace(timeout=1)
    assert changed != one
    assert hash(changed) == hash(other.replace(timeout="1s"))


def test_a_pickled_policy_is_equal_in_a_process_that_hashes_differently():
    policy = Policy(hide=".env", env={"A": "1"})
    hash(policy)
    check = (
        "import pickle, sys, ringfence; got = pickle.load(sys.stdin.buffer);"
        "print(got in {ringfence.Policy(hide='.env', env={'A': '1'})}, sorted(got.named))"
    )
    shown = subprocess.check_output(
        [sys.executable, "-c", check],
        input=pickle.dumps(policy),
        env={**os.environ, "PYTHONHASHSEED": "1"},
    )
    assert shown == b"True ['env', 'hide']\n"


def test_the_dictionary_form_survives_json():
    policy = Policy(workspace="data", hide="*.pem", env={"A": "1"}, memory=None, seccomp=None)
    document = json.loads(json.dumps(policy.to_dict()))
    assert list(document) == list(FIELDS)
    assert Policy(**document) == policy


def test_replace_overrides_merge_adds_and_keywords_keep_protections():
    base = Policy(hide="a", preload="json", env={"A": "1", "B": "1"})
    change = {"hide": "b", "preload": "re", "env": {"B": "2"}}
    assert base.replace(**change) == Policy(**change)
    assert base.merge(**change) == Policy(
        hide=["a", "b"], preload=["json", "re"], env={"A": "1", "B": "2"}
    )
    assert resolve(base, change) == Policy(hide=["a", "b"], preload="re", env={"B": "2"})
    assert resolve(base, {"hide": None}).hide == ("a",)


def test_no_keywords_cost_no_copy():
    policy = Policy(timeout=1)
    assert resolve(policy, {}) is policy
    assert resolve(None, {}) is resolve(None, {})


def test_something_else_in_the_policys_place_is_explained():
    with pytest.raises(PolicyError, match=r'"strict" is not a Policy.*Policy\.preset'):
        resolve("strict", {})


def test_one_run_can_change_only_the_limits_per_run():
    policy = Policy(cpu_time=7)
    assert run_limits(policy, {"timeout": None, "output": "1k"}) == (None, 7, 1024, "kill")
    with pytest.raises(PolicyError, match="memory is fixed when the sandbox starts"):
        run_limits(policy, {"memory": "1g"})
    with pytest.raises(PolicyError, match='did you mean "timeout"'):
        run_limits(policy, {"timout": 1})


def test_making_a_policy_imports_nothing_heavy():
    check = (
        "import sys; before = set(sys.modules); import ringfence; ringfence.Policy(memory='1g');"
        "print(*set(sys.modules) - before)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", check], text=True).split())
    assert "ringfence.policy" in loaded
    assert not loaded & {"json", "tomllib", "difflib", "dataclasses", "subprocess", "shutil"}
