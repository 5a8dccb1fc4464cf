"""Which Python is the user's own, for each way that the command may have been started."""

import os
import sys

import pytest

from ringfence import Policy
from ringfence.backends import fork_server
from ringfence.plan.access import resolve_access
from ringfence.plan.system import callers_python

find = callers_python.__wrapped__


def program(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def env(tmp_path, monkeypatch):
    """The environment that holds the command. The user's Python is in own/."""
    env = tmp_path / "cache/archive/env"
    monkeypatch.setattr(sys, "prefix", str(env))
    monkeypatch.setattr(sys, "argv", [program(env / "bin/ringfence")])
    monkeypatch.setattr(sys, "executable", f"{env}/bin/python")
    os.symlink(program(tmp_path / "base/python3"), sys.executable)
    program(tmp_path / "own/python3")
    monkeypatch.setenv("PATH", f"{env}/bin:{tmp_path}/own")
    return env


@pytest.mark.parametrize("mark", ["pipx_metadata.json", "uv-receipt.toml", "../../CACHEDIR.TAG"])
def test_only_the_command_of_a_tool_looks_past_its_own_environment(env, tmp_path, mark):
    assert find() == sys.executable
    (env / mark).touch()
    assert find() == f"{tmp_path}/own/python3"
    sys.argv[0] = "another-tool"
    assert find() == sys.executable


def test_an_activated_environment_is_the_users_own(env, monkeypatch):
    (env / "uv-receipt.toml").touch()
    monkeypatch.setenv("VIRTUAL_ENV", str(env))
    assert find() == sys.executable


@pytest.fixture
def linked(env, tmp_path):
    os.symlink(sys.argv[0], link := tmp_path / "ringfence")
    sys.argv[0] = str(link)


def test_the_current_folder_offers_no_python(linked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "own")
    monkeypatch.setenv("PATH", ".::../own")
    assert find() == f"{tmp_path}/base/python3"


def test_a_shim_is_asked_away_from_the_current_folder(linked, tmp_path, monkeypatch):
    program(tmp_path / "shims/python", "exit 127")
    program(tmp_path / "shims/python3", 'echo "$(pwd -P)$CHOSEN/python"')
    monkeypatch.setenv("PATH", f"{tmp_path}/shims")
    monkeypatch.setenv("CHOSEN", "3.12")
    assert find() == "/3.12/python"


def test_a_project_offers_only_its_environments_python(linked, tmp_path, monkeypatch):
    planted = program(tmp_path / "project/node_modules/.bin/python")
    meant = program(tmp_path / "project/.venv/bin/python")
    monkeypatch.setenv("PATH", ":".join(map(os.path.dirname, (planted, meant))))
    assert find() == planted
    monkeypatch.chdir(tmp_path / "project")
    assert find() == meant
    monkeypatch.setenv("HOME", str(tmp_path / "project"))
    assert find() == planted


def test_no_sandbox_can_write_the_tools_environment(linked, env, tmp_path):
    policy = Policy(workspace=tmp_path / "cache", workspace_mode="write")
    assert str(env) in resolve_access(policy).protected
    assert resolve_access(policy).protects("archive/env/lib/planted.pth")


@pytest.mark.parametrize(
    ("python", "starts"), [("/usr/bin/python3", 1), ("/p/.venv/bin/python", 0)]
)
def test_only_the_systems_python_is_lent_before_the_policy_is_read(monkeypatch, python, starts):
    monkeypatch.setattr(fork_server, "callers_python", lambda: python)
    monkeypatch.setattr(fork_server, "ForkServer", lambda *_: None)
    monkeypatch.setattr(fork_server, "_ahead", {})
    fork_server.start_ahead()
    assert len(fork_server._ahead) == starts


def test_a_python_that_is_too_old_is_passed_over(linked, tmp_path):
    os.symlink(program(tmp_path / "own/python2.7"), tmp_path / "own/python")
    assert find() == f"{tmp_path}/own/python3"
