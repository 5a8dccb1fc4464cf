"""Files that the host will execute never change there unless they are named."""

import subprocess
import time

import pytest
from refusals import PINNED, READ_ONLY, UNSEEN, refused

import ringfence
from ringfence import Policy, Sandbox, SandboxError
from ringfence.plan.protected import is_protected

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


def attempt(project, command, *policy, **fields):
    """Run in `write` mode. A back end with no private layer refuses, and the others hold back."""
    fields = {} if policy else {"workspace": project, "workspace_mode": "write", **fields}
    result = ringfence.run(command, *policy, **fields)
    assert result.denials or refused(result, READ_ONLY) or refused(result, PINNED), result
    return result


@pytest.mark.parametrize(
    "path",
    [".git/config", ".git/hooks/new", ".vscode/tasks.json", ".envrc", "tools/check", "tools/rc"],
)
def test_they_do_not_change_on_the_host_unless_named(project, path):
    command, named = f"echo '[alias] x = !evil' >> {path}", project / path.removesuffix("/new")
    attempt(project, command)
    assert not sh(project, "grep -rl evil . || true")
    assert ringfence.run(command, workspace=project, workspace_mode="write", write=[named]).ok
    assert "evil" in (project / path).read_text()


@pytest.mark.parametrize("command", ["mv .git old", "mv tools old", "rm .bashrc", "mv a .envrc"])
def test_they_cannot_be_moved_out_of_the_way(project, command):
    assert ringfence.run("mv a b && mv b a", workspace=project, workspace_mode="write").ok
    listing = "ls -li .bashrc .envrc tools/* .git/config"
    before = sh(project, listing)
    attempt(project, command)
    assert sh(project, listing) == before


@pytest.mark.only("native")
def test_with_no_supervisor_they_are_read_only(project):
    fields = {"workspace": project, "workspace_mode": "write", "drop_capabilities": False}
    assert ringfence.run("echo >> a", **fields).ok
    assert refused(ringfence.run("echo >> .envrc", **fields), READ_ONLY)
    assert refused(ringfence.run("mv .git old", **fields), PINNED)


def test_the_policy_file_does_not_change(project):
    (project / "p.toml").write_text('workspace = "."\nworkspace_mode = "write"\n')
    assert ringfence.run("echo '#1' >> p.toml", workspace=project, workspace_mode="write").ok
    attempt(project, "echo '#2' >> p.toml", Policy.load(project / "p.toml"))
    assert (project / "p.toml").read_text().endswith("#1\n")


def test_nor_does_a_start_up_file_that_links_into_the_workspace(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ringfence.run("echo 1 >> a", workspace=project, workspace_mode="write").ok
    (tmp_path / ".zshrc").symlink_to(project / "a")
    attempt(project, "echo 2 >> a")
    assert (project / "a").read_text() == "a\n1\n"


def test_new_ones_are_reported_in_write_mode_and_no_placeholder_is_made(project):
    events, before = [], sh(project, "find . | sort")
    with Sandbox(workspace=project, workspace_mode="write", on_event=events.append) as box:
        assert box.run("true").denials == []
        assert sh(project, "find . | sort") == before
        [denial] = box.run("echo .. > .git/commondir").denials
        assert (denial.kind, denial.target) == ("protected", str(project / ".git/commondir"))
        assert box.run("sleep 0.02; mkdir deep; touch deep/.envrc").ok
    assert [event.data["target"] for event in events] == [
        denial.target,
        str(project / "deep/.envrc"),
    ]


def test_with_nobody_listening_the_check_on_close_warns(project):
    box = Sandbox(workspace=project, workspace_mode="write")
    box.spawn("sleep 0.02; mkdir inner; touch inner/.envrc inner/done; sleep 30")
    while not (project / "inner/done").exists():
        time.sleep(0.01)
    with pytest.warns(UserWarning, match="inner/.envrc"):
        box.close()


@pytest.mark.parametrize("mode", ["write", "overlay"])
def test_git_works_in_a_linked_worktree(project, tmp_path, mode):
    sh(project, "git worktree add -q ../linked -b other")
    paths = f"{tmp_path}/linked/.git .git/config .git/worktrees/linked/commondir"
    before = sh(project, f"cat {paths}")
    with Sandbox(workspace=tmp_path / "linked", workspace_mode=mode) as box:
        result = box.run(f"echo b > a; {GIT} commit -qam two; git log --format=%s")
        assert (result.stdout, result.stderr, result.denials) == ("two\none\n", "", [])
        for path in paths.split():
            box.run(f"echo '[alias] x = !evil' >> {project / path}")
        assert not box.run(["cat", project / "a"]).ok
    assert sh(project, f"cat {paths}") == before
    assert ("two" in sh(project, "git log other --format=%s")) == (mode == "write")


def test_no_protection_outlasts_the_hosts_saving_of_its_file(project):
    """With no supervisor to keep it up, the sandbox is ended."""
    sh(project, "echo hunter2 > .env")
    with Sandbox(workspace=project, workspace_mode="write", on_event=lambda _: None) as box:
        assert box.run("echo evil > a; cat a").stdout == "evil\n"
        sh(project, "git remote add origin https://example.com/a; cp .env new; mv new .env")
        try:
            said = box.run("cat .env; echo '[alias] x = !evil' >> .git/config").stdout
        except SandboxError as error:
            said = str(error)
            assert "was replaced on the host" in said
    assert "hunter2" not in said
    assert "evil" not in (project / ".git/config").read_text()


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


@pytest.mark.parametrize(
    ("setting", "command"),
    [
        ("core.hooksPath kit/hooks", "mkdir -p kit/hooks; echo x > kit/hooks/planted"),
        ("core.hooksPath ./kit/hooks/", "mkdir -p b/hooks; touch b/hooks/planted; ln -s b kit"),
        ("include.path ../kit/hooks/planted", "mkdir -p kit/hooks; touch kit/hooks/planted"),
    ],
)
def test_a_place_that_gits_config_names_is_protected_before_it_exists(project, setting, command):
    sh(project, f"git config {setting}")
    with Sandbox(workspace=project) as box:
        assert box.run(f"{command}; echo new > kit/other; ls kit/hooks").stdout == "planted\n"
        box.commit()
    assert [path.read_text() for path in project.glob("*/other")] == ["new\n"]
    assert not (project / "kit/hooks/planted").exists()
