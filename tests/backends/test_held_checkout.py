"""Git works across held-back files: outside a subfolder, in protected folders, and from run to run."""

import os
import subprocess
import sys

import pytest

import ringfence
from ringfence import Policy, Sandbox
from ringfence.workspace import staging, store

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("native", "landlock")]

ENV = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Ada"), ("EMAIL", "a@example.com"), ("DATE", "2020-01-01T00:00Z"))
}
REPOSITORY = """
    git init -q -b main; mkdir -p app docs old/deep .vscode .claude/commands
    for f in README app/a docs/d old/deep/o swap .vscode/s .claude/commands/x; do echo 1 > $f; done
    git add -A; git commit -qm one; git switch -qc feat
    git rm -qr old swap .claude; mkdir -p new/deep swap; ln -s README link; chmod +x docs/d
    for f in README app/b docs/n new/deep/n swap/s .vscode/s; do echo 2 > $f; done
    git add -A; git commit -qm two; git switch -q main
    echo 3 > docs/m; git add -A; git commit -qm three
"""
STATE = """
    git status -sb; git log --format=%H; git stash list
    find . -name .git -prune -o -printf '%p %y %m %l\\n' -type f -exec md5sum {} ';' | sort
"""


def sh(folder, line):
    env = {**os.environ, **ENV, "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(["bash", "-ec", line], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def policy(workspace, **fields):
    fields = {"workspace_mode": "write", "whole_repository": True, "env": ENV, **fields}
    return Policy(workspace=workspace, **fields)


def run(workspace, line, **fields):
    return ringfence.run(["bash", "-ec", line], policy(workspace, **fields))


def pending(top):
    sets = [store.load(s) for s in store.summaries() if f"{s.workspace}/".startswith(f"{top}/")]
    return [sorted(edit.path for edit in kept.edits if edit.kind) for kept in sets]


def commit(top, *paths):
    sh(top, " ".join([sys.executable, "-m ringfence commit", *paths]))


@pytest.fixture
def top(tmp_path):
    (tmp_path / "repo").mkdir()
    sh(tmp_path / "repo", REPOSITORY)
    return tmp_path / "repo"


@pytest.mark.parametrize("runs", ["one", "many"])
@pytest.mark.parametrize("place", ["app", "."])
@pytest.mark.parametrize(
    "steps",
    [
        "git switch -q feat; git commit -qam more --allow-empty",
        "git switch -q feat; git rebase -q main; git add -A; git commit -qm more --allow-empty",
        "git switch -q feat; git switch -q main",
        "git merge -q feat -m merged; git reset -q --hard HEAD~; git cherry-pick feat",
        "git stash -qu; git switch -q feat; git switch -q -; git stash pop -q",
        "cd $T && git mv old/deep moved; cd $T && git mv docs app; cd $T && git mv app/a new",
    ],
)
def test_git_gives_what_it_gives_outside(top, tmp_path, steps, place, runs):
    sh(
        top,
        "mkdir -p notes/deep; echo u > notes/deep/u; echo mine >> old/deep/o" * ("stash" in steps),
    )
    sh(tmp_path, "cp -a repo plain")
    look = "git status -s; ls -AR $T -I .git | grep -v :"
    lines = [f"{step}; cd $W; {look}" for step in steps.split("; ")]
    for line in lines if runs == "many" else ["; ".join(lines)]:
        outside = sh(tmp_path / "plain" / place, f"T={tmp_path}/plain W=$PWD; {line}")
        assert run(top / place, f"T={top} W=$PWD; {line}").check().stdout == outside
        assert len(pending(top)) <= 1
    if steps.endswith(("switch -q main", "pop -q")):
        assert pending(top) == []
    for paths in pending(top):
        commit(top, *paths)
    assert pending(top) == []
    assert sh(top, STATE) == sh(tmp_path / "plain", STATE)


def test_the_rest_of_the_checkout_changes_only_when_it_is_named(top):
    before = sh(top, "cat README; ls -A . docs")
    result = run(top / "app", "git checkout feat -- ../README ../docs", explain=True).check()
    held = [d for d in result.denials if d.kind != "read"]
    assert [d.target for d in held] == [f"{top}/{p}" for p in ("README", "docs/d", "docs/n")]
    assert all("ringfence commit PATH" in d.fix and str(top) in d.fix for d in held)
    for line in ("echo x > ../README", "echo x > ../docs/m", "touch ../fresh", "rm ../docs/n"):
        assert not run(top / "app", line).ok
    commit(top)
    assert sh(top, "cat README; ls -A . docs") == before
    commit(top, ".")
    assert sh(top, "cat README docs/n") == "2\n2\n"


def test_naming_a_folder_there_takes_no_file_that_the_host_may_execute(top):
    sh(
        top,
        "git config core.hooksPath tools/hooks; git switch -qc more; mkdir -p pkg tools/hooks;"
        "touch pkg/.envrc tools/hooks/pre-push docs/plain; git add -A; git commit -qm m;"
        "git switch -q main",
    )
    run(top / "app", "git switch -q more").check()
    commit(top, ". pkg tools docs")
    assert pending(top) == [["pkg/.envrc", "tools/hooks/pre-push"]]


def test_a_hidden_file_there_stays_hidden_and_in_place(top):
    line = "git mv ../docs ../moved || true; cat ../docs/d ../moved/d ../moved/m || true"
    assert run(top / "app", line, hide=[top / "docs/d"]).stdout == "3\n"
    assert (top / "docs/d").read_text() == "1\n"


def test_a_folder_with_many_held_files_is_listed_whole(top):
    sh(top, "git switch -qc more; touch docs/$(printf %090d 0){1..700}; git add -A")
    outside = sh(top, "git commit -qm m; ls docs; git switch -q main")
    assert run(top / "app", "git switch -q more; ls ../docs").check().stdout == outside


def test_a_folder_around_a_protected_one_can_be_removed_and_made_again(top):
    with Sandbox(policy(top), on_event=lambda _: None) as box:
        assert box.run("mkdir .claude/sub && touch .claude/sub/.envrc").ok
        assert box.run("rm -r .claude && ! ls -d .claude").ok
        assert (top / ".claude/commands/x").exists()
        assert box.run("mkdir .claude && echo n > .claude/n && ls -A .claude").stdout == "n\n"
        assert (top / ".claude/n").exists()
        assert box.run("rm -r .claude").ok
        box.commit([".claude/commands"])
    assert not (top / ".claude").exists()


def test_a_run_that_changes_no_held_file_leaves_the_set_as_it_is(top):
    assert run(top, "echo 2 > .vscode/s").denials
    before = store.summaries(str(top))
    result = run(top, "cat .vscode/s")
    assert (result.stdout, result.denials) == ("2\n", [])
    assert store.summaries(str(top)) == before
    assert [d.target for d in run(top, "echo e > .envrc").denials] == [f"{top}/.envrc"]
    assert pending(top) == [[".envrc", ".vscode/s"]]
    assert (top / ".vscode/s").read_text() == "1\n"


def test_held_files_pass_between_a_subfolder_and_the_top(top):
    run(top / "app", "git switch -q feat").check()
    assert run(top, "git status -s; git switch -q main; git status -s").check().stdout == ""
    assert pending(top) == []
    run(top, "mkdir app/.idea; echo i > app/.idea/i; echo 2 > .vscode/s").check()
    assert run(top / "app", "cat .idea/i ../.vscode/s; rm -r .idea").check().stdout == "i\n2\n"
    assert pending(top) == [[".vscode/s"]]


@pytest.mark.parametrize("when", ["before", "while open"])
def test_the_users_own_edit_wins_and_the_held_one_stays_pending(top, when):
    run(top, "echo held | tee .vscode/s .envrc").check()
    sh(top, "echo mine > .vscode/s" * (when == "before"))
    with Sandbox(policy(top), on_event=lambda _: None) as box:
        sh(top, "echo mine > .vscode/s")
        assert box.run("cat .vscode/s .envrc; rm .envrc").stdout == "mine\nheld\n"
    assert pending(top) == [[".vscode/s"]]


def test_a_switch_on_the_host_leaves_no_stray_files_inside(top):
    run(top / "app", "git switch -q feat").check()
    sh(top, "git switch -qf main")
    assert run(top / "app", "git status -s").check().stdout == ""
    assert len(pending(top)) == 1


def test_a_full_store_is_reported_and_costs_no_earlier_change(top, monkeypatch):
    run(top, "echo 2 > .vscode/s").check()
    monkeypatch.setattr(staging.Stager, "_take_new", lambda *_: staging.NO_ROOM)
    denials = run(top, "echo e > .envrc").denials
    assert f"{top}/.envrc" in [d.target for d in denials if "no room" in d.fix]
    assert pending(top) == [[".vscode/s"]]


def test_held_files_follow_a_project_that_is_moved(top, tmp_path):
    run(top / "app", "git switch -q feat").check()
    moved = top.rename(tmp_path / "moved")
    assert run(moved / "app", "git status -s").check().stdout == ""


def test_a_linked_worktrees_subfolder_works_too(top, tmp_path):
    sh(top, "git worktree add -q --detach ../linked")
    for line in ("git switch -q feat", "git rebase -q main"):
        assert run(tmp_path / "linked/app", f"{line}; git status -s").check().stdout == ""
    commit(tmp_path / "linked", *pending(tmp_path)[0])
    assert sh(tmp_path / "linked", "git status -s") == ""


def test_what_a_later_run_stages_keeps_its_held_file(top):
    for line in ("echo 2 > .vscode/s", "git commit -qam held", "git reset -q HEAD~"):
        run(top, line).check()
    assert run(top, "cat .vscode/s").stdout == "2\n"


@pytest.mark.parametrize("field", ["hide", "read", "write"])
@pytest.mark.parametrize("path", [".vscode", ".vscode/s"])
def test_a_path_that_the_later_policy_names_is_the_hosts(top, field, path):
    run(top, "echo held > .vscode/s").check()
    assert run(top, "cat .vscode/s").stdout == "held\n"
    result = run(top, "echo e > .envrc; cat .vscode/s", **{field: [top / path]})
    assert result.stdout == ("" if field == "hide" else "1\n")
    assert sorted(pending(top)) == [[".envrc"], [".vscode/s"]]


def test_neither_an_overlays_changes_nor_gits_settings_are_handed_on(top):
    sh(top, f"{sys.executable} -m ringfence run -- sh -c 'echo overlay > .vscode/s'")
    run(top, "git config alias.x '!echo ran'; echo hook > .git/hooks/pre-push").check()
    line = "cat .vscode/s; git x || cat .git/hooks/pre-push"
    assert run(top, line).stdout == "1\n"
    assert len(pending(top)) == 2


def test_a_missing_folder_in_a_written_place_is_no_denial(top, tmp_path):
    (tmp_path / "outside").mkdir()
    line = (
        f"echo 2 > a; git stash -q; git stash pop -q; git commit -qam a; touch {tmp_path}/outside/x"
    )
    result = run(top / "app", line, explain=True)
    assert [d.target for d in result.denials if d.kind == "write"] == [f"{tmp_path}/outside/x"]
