"""Under `dev`, a workspace in a subfolder brings the rest of its repository along."""

import os
import subprocess

import pytest

import ringfence
from ringfence import Policy
from ringfence.plan.access import resolve_access

IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Ada"), ("EMAIL", "ada@example.com"))
}


def sh(folder, line):
    env = {**os.environ, **IDENTITY, "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(["bash", "-ec", line], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def opened(workspace):
    access = resolve_access(Policy(workspace=workspace, whole_repository=True))
    return {path: mode for path, mode in access.grants if path != str(workspace)}


@pytest.fixture
def top(tmp_path):
    line = "mkdir -p repo/app/src; cd repo; echo top > README; echo a > app/src/a; git init -q"
    sh(tmp_path, f"{line}; git add -A; git commit -qm first; echo canary > .env")
    return tmp_path / "repo"


@pytest.mark.parametrize("kind", ["clone", "worktree"])
def test_the_rest_can_be_read_and_git_works(top, kind, backend):
    hook = top / ".git/hooks/pre-push"
    if kind == "worktree":
        sh(top, "git worktree add -q ../linked; cp .env ../linked")
        top = top.parent / "linked"
    dev = Policy.preset("dev").merge(env=IDENTITY)
    assert not ringfence.run("cat ../README", workspace=top / "app").ok
    work = "cat ../README; echo b > b; git add -A; git commit -qm second; git status --porcelain"
    result = ringfence.run(["bash", "-ec", work], dev, workspace=top / "app")
    assert result.check().stdout == "top\n"
    assert sh(top, "git log --format=%s -1; git ls-files") == "second\nREADME\napp/b\napp/src/a\n"
    reach = f"cat ../.env; echo x > ../README; echo x > {hook}"
    assert ringfence.run(reach, dev, workspace=top / "app").stdout == ""
    assert (top / "README").read_text() == "top\n"
    assert not hook.exists()


def test_it_holds_however_the_preset_is_named(top):
    (top / "policy.toml").write_text('preset = "dev"\nworkspace = "app"')
    dev = Policy.preset("dev").replace(workspace=top / "app")
    for policy in (dev, Policy.load(top / "policy.toml"), Policy(**dev.to_dict())):
        access = resolve_access(policy)
        assert (access.repository, access.git_folder) == (str(top), str(top / ".git"))
    assert resolve_access(dev.replace(whole_repository=False)).git_folder is None


def test_hide_holds_in_the_rest_too(top):
    policy = Policy(workspace=top / "app/src", whole_repository=True, hide=["README", "app"])
    assert resolve_access(policy).hidden == [str(top / "README")]


def test_a_submodules_checkout_gets_its_own_git_folder(top):
    sh(top, "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib")
    git_folder = {str(top / ".git/modules/lib"): "overlay"}
    assert opened(top / "lib") == git_folder
    assert opened(top / "lib/app") == {str(top / "lib"): "read", **git_folder}


@pytest.mark.parametrize("home", [".", "app", "app/src"])
def test_a_repository_that_holds_the_home_folder_stays_closed(top, home, monkeypatch):
    assert opened(top / "app/src") == {str(top): "read", str(top / ".git"): "overlay"}
    monkeypatch.setenv("HOME", str(top / home))
    assert opened(top / "app/src") == {}


@pytest.mark.parametrize(
    "plant",
    [
        "echo gitdir: ../repo/.git > .git",
        "echo gitdir: ../repo/.git/worktrees/linked > .git",
        "ln -s ../repo/.git .git",
        "git init -q; chmod 1777 .",
    ],
)
def test_a_planted_git_entry_opens_nothing(top, plant):
    sh(top, f"git worktree add -q ../linked; mkdir -p ../other/sub; cd ../other; {plant}")
    assert opened(top.parent / "other") == opened(top.parent / "other/sub") == {}
