"""The guest runs on the policy's Python, which may be as old as 3.9."""

import shutil
import subprocess

import leftovers
import pytest

import ringfence

GIT = "git -c user.name=a -c user.email=a@example.com"


@pytest.fixture
def oldest():
    leftovers.require("python3.9", "git")
    return shutil.which("python3.9", path=leftovers.SYSTEM_PATH)


@pytest.mark.only("native", "landlock")
def test_the_supervisor_guards_a_repository_on_python_3_9(backend, oldest, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".env").write_text("TOKEN=canary\n")
    (tmp_path / "a").write_text("a\n")
    with ringfence.Sandbox(python=oldest, workspace=tmp_path, workspace_mode="write") as box:
        assert box.run_code("import sys; print(sys.version_info[:2])").stdout == "(3, 9)\n"
        box.run(f"git config push.default current && git add a && {GIT} commit -qm one").check()
        assert box.run("cat a").stdout == "a\n"
        assert "canary" not in box.run("cat .env").stdout
    assert "default = current" in (tmp_path / ".git/config").read_text()
