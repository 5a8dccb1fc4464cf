"""Files that the host will execute stay read-only, or are reported."""

import subprocess

import pytest
from refusals import PINNED, READ_ONLY, UNSEEN, refused

import ringfence
from ringfence import Policy, Sandbox
from ringfence.backends.protected import is_protected

pytestmark = pytest.mark.usefixtures("backend")

GIT = "git -c user.name=a -c user.email=a@example.com"


def sh(folder, command):
    return subprocess.run(
        command, shell=True, cwd=folder, check=True, capture_output=True, text=True
    ).stdout


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    sh(folder, f"git init -q -b main; echo a > a; git add a; {GIT} commit -qm one")
    sh(
        folder,
        "mkdir -p .vscode tools .git/hooks; touch .vscode/tasks.json .envrc tools/check tools/rc",
    )
    sh(folder, "ln -s ../../tools/check .git/hooks/post-merge; ln -s tools/rc .bashrc")
    return folder


@pytest.mark.parametrize("mode", ["write", "overlay"])
@pytest.mark.parametrize(
    "path",
    [".git/config", ".git/hooks/new", ".vscode/tasks.json", ".envrc", "tools/check", "tools/rc"],
)
def test_they_are_read_only_unless_named(project, mode, path):
    command, fields = f"echo '#' >> {path}", {"workspace": project, "workspace_mode": mode}
    assert refused(ringfence.run(command, **fields), READ_ONLY)
    named = project / path.removesuffix("/new")
    assert ringfence.run(command, write=[named], **fields).ok


@pytest.mark.parametrize("command", ["mv .git old", "mv tools old", "rm .bashrc", "mv a .envrc"])
def test_they_cannot_be_moved_out_of_the_way(project, command):
    fields = {"workspace": project, "workspace_mode": "write"}
    assert ringfence.run("mv a b && mv b a", **fields).ok
    assert refused(ringfence.run(command, **fields), PINNED)


def test_the_policy_file_is_read_only(project):
    (project / "p.toml").write_text('workspace = "."\nworkspace_mode = "write"\n')
    assert ringfence.run("echo >> p.toml", workspace=project, workspace_mode="write").ok
    assert refused(ringfence.run("echo >> p.toml", Policy.load(project / "p.toml")), READ_ONLY)


def test_a_start_up_file_that_links_into_the_workspace_is_read_only(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fields = {"workspace": project, "workspace_mode": "write"}
    assert ringfence.run("echo >> a", **fields).ok
    (tmp_path / ".zshrc").symlink_to(project / "a")
    assert refused(ringfence.run("echo >> a", **fields), READ_ONLY)


def test_new_ones_are_reported_in_write_mode_and_no_placeholder_is_made(project):
    events, before = [], sh(project, "find . | sort")
    with Sandbox(workspace=project, workspace_mode="write", on_event=events.append) as box:
        assert box.run("true").denials == []
        assert sh(project, "find . | sort") == before
        [denial] = box.run("echo .. > .git/commondir").denials
        assert (denial.kind, denial.target) == ("protected", str(project / ".git/commondir"))
        assert box.run("sleep 0.02; mkdir deep; touch deep/.envrc").denials == []
    assert [event.data["target"] for event in events] == [
        denial.target,
        str(project / "deep/.envrc"),
    ]


def test_with_nobody_listening_the_check_on_close_warns(project):
    box = Sandbox(workspace=project, workspace_mode="write")
    box.run("sleep 0.02; git init -q inner")
    with pytest.warns(UserWarning, match="inner/.git/"):
        box.close()


@pytest.mark.parametrize("mode", ["write", "overlay"])
def test_git_works_in_a_linked_worktree(project, tmp_path, mode):
    sh(project, "git worktree add -q ../linked -b other")
    with Sandbox(workspace=tmp_path / "linked", workspace_mode=mode) as box:
        result = box.run(f"echo b > a; {GIT} commit -qam two; git log --format=%s")
        assert (result.stdout, result.stderr, result.denials) == ("two\none\n", "", [])
        for path in (".git", project / ".git/config", project / ".git/worktrees/linked/commondir"):
            assert refused(box.run(f"echo >> {path}"), READ_ONLY)
        assert not box.run(["cat", project / "a"]).ok
    assert ("two" in sh(project, "git log other --format=%s")) == (mode == "write")


def test_a_git_folder_that_does_not_point_back_stays_out(project, tmp_path):
    sh(project, "git worktree add -q ../linked -b other; mkdir ../fake; cp ../linked/.git ../fake")
    command = ["cat", project / ".git/HEAD"]
    assert ringfence.run(command, workspace=tmp_path / "linked").ok
    assert refused(ringfence.run(command, workspace=tmp_path / "fake"), UNSEEN)


@pytest.mark.once
def test_names_count_at_any_depth():
    yes = ".git .git/hooks/a a/.git/config .git/modules/a/b/hooks/c .GIT/Config .claude a/.envrc"
    no = ".git/HEAD .git/refs/heads/config .gitignore config hooks/a .claude/notes.md a.envrc"
    assert all(map(is_protected, yes.split()))
    assert not any(map(is_protected, no.split()))
