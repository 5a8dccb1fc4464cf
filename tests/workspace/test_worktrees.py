"""Workspaces whose git folder is elsewhere: linked worktrees, submodules and subfolders."""

import json
import subprocess
import sys

import pytest

from ringfence import Conflict, Policy
from ringfence.waiting import block
from ringfence.workspace import apply, selection, store

pytestmark = pytest.mark.usefixtures("backend")

FILES = "git -c protocol.file.allow=always"
LAYOUTS = {
    "linked": ("git worktree add -q ../linked", "../linked"),
    "bare": ("git clone -q --bare . ../r.git; git -C ../r.git worktree add -q in", "../r.git/in"),
    "submodule": (
        f"git init -q ../top; cd ../top; {FILES} submodule add -q ../project part",
        "../top/part",
    ),
}
STATE = "git fsck --no-dangling; git status -s; git log --all --format='%s%d'; git stash list"


def checkout(project, layout="linked"):
    line, path = LAYOUTS[layout]
    project.sh(f"git init -q -b main; git add .; git commit -qm first; {line}")
    return type(project)((project.path / path).resolve())


def cli(folder, *arguments, status=0):
    command = [sys.executable, "-m", "ringfence", *arguments]
    done = subprocess.run(command, cwd=folder.path, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stderr
    return done


def keep(folder, line):
    with folder.open() as box:
        box.run(line).check()
        return block(box._wrapped._keep_changes())[0]


def commit_kept(kept, named=None):
    with store.locked(kept.summary.workspace):
        loaded = store.load(kept.summary)
        chosen = selection.choose(loaded.edits, named, loaded.protected_folders)
        apply.commit(loaded, chosen, keep=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_git_writes_comes_through(project, layout):
    work = checkout(project, layout)
    work.sh("echo mine > b.txt")
    before = work.sh(STATE)
    with work.open() as box:
        box.run(
            "git stash -q && git switch -qc topic && echo x > a.txt && git commit -qam second &&"
            "echo y > new && git add new && git pack-refs --all"
        ).check()
        inside = box.run(STATE).check().stdout
        assert work.sh(STATE) == before
        assert ".git" not in box.diff()
        box.commit()
        assert work.sh(STATE) == inside
        assert box.changes() == []
        box.run("git commit -qm third").check()
        box.commit()
    assert work.sh("git stash pop -q; cat b.txt; git log --format=%s") == (
        "mine\nthird\nsecond\nfirst\n"
    )


@pytest.mark.parametrize("later", [False, True])
def test_settings_come_through_and_secrets_stay_on_the_host(project, later):
    work, url = checkout(project), "https://me:s3cret@example.com/r.git"
    work.sh(f"git remote add origin {url}")
    line = (
        "git config user.name Bo && git config alias.x '!evil' && git branch -m topic &&"
        "echo x > a.txt && git add -A && git commit -qm second && ! git config -l | grep s3cret"
    )
    with work.open(hide=["b.txt"]) as box:
        box.run(line).check()
        commit_kept(block(box._wrapped._keep_changes())[0]) if later else box.commit()
    found = "git config user.name; git config remote.origin.url; git config alias.x || echo none"
    assert work.sh(found) == f"Bo\n{url}\nnone\n"
    assert work.sh("git status -sb; git ls-files -v b.txt; git show --format= --name-only") == (
        "## topic\nH b.txt\na.txt\n"
    )


def test_a_stash_made_by_run_commit_holds_the_users_edit(project):
    work = checkout(project)
    work.sh("echo mine > b.txt")
    cli(work, "run", "--workspace", ".", "--commit", "--", "git", "stash")
    assert work.sh("cat b.txt; git stash pop -q; cat b.txt") == "b\nmine\n"


def test_a_run_that_changes_only_git_leaves_a_pending_set(project):
    work = checkout(project)
    assert "kept as" in cli(work, "run", "--workspace", ".", "--", "git", "branch", "topic").stderr
    assert "topic" not in project.sh("git branch")
    outcome = json.loads(cli(work, "commit", "--json").stdout)
    assert ".git/refs/heads/topic" in [change["path"] for change in outcome["committed"]]
    assert "topic" in project.sh("git branch")


@pytest.mark.parametrize("later", [False, True])
def test_the_users_own_commit_is_a_conflict_and_no_file_is_applied(project, later):
    work, line = checkout(project), "echo x > a.txt; git commit -qam theirs"
    with work.open() as box:
        kept = keep(work, line) if later else box.run(line).check()
        work.sh("git commit -q --allow-empty -m mine")
        before = work.tree(), project.tree()
        with pytest.raises(Conflict, match="refs/heads/linked"):
            commit_kept(kept) if later else box.commit()
    assert (work.tree(), project.tree()) == before


def test_work_in_the_main_worktree_is_no_conflict(project):
    work = checkout(project)
    with work.open() as box:
        box.run("echo x > a.txt; git commit -qam theirs").check()
        project.sh("echo y > b.txt; git commit -qam mine")
        box.commit()
    assert project.sh("git fsck; git log -1 --format=%s; git log -1 --format=%s linked") == (
        "mine\ntheirs\n"
    )


@pytest.mark.parametrize(
    "move",
    [
        "mv project moved",
        "mv project moved; ln -s moved project",
        "git clone -q project other; echo gitdir: $PWD/other/.git > linked/.git",
    ],
)
@pytest.mark.once
def test_a_set_is_not_applied_to_a_repository_that_the_workspace_has_left(project, move):
    work, everything = checkout(project), type(project)(project.path.parent)
    kept = keep(work, "echo x > a.txt; git commit -qam second")
    everything.sh(move)
    before = everything.tree()
    with pytest.raises(Conflict, match="no longer belongs"):
        commit_kept(kept)
    assert everything.tree() == before
    commit_kept(kept, {"a.txt"})
    assert (work / "a.txt").read_text() == "x\n"


def test_what_the_host_would_execute_in_the_shared_folder_is_held_back(project):
    work = checkout(project)
    with work.open() as box:
        box.run(
            'cd "$(git rev-parse --git-common-dir)"; echo x > note; ln -s ../a.txt out;'
            "echo x > worktrees/linked/config.worktree"
        ).check()
        assert {change.path: change.protected for change in box.changes()} == {
            ".git/note": False,
            ".git/out": True,
            ".git/worktrees/linked/config.worktree": True,
        }
        assert [change.path for change in box.commit()] == [".git/note"]


@pytest.mark.parametrize("layout", ["linked", "submodule"])
def test_what_the_repositorys_settings_name_is_held_back_too(project, layout):
    work, shared = checkout(project, layout), '"$(git rev-parse --git-common-dir)"'
    work.sh(
        f"mkdir tools; touch {shared}/more; git config core.hooksPath tools;"
        "git config include.path more"
    )
    with work.open() as box:
        box.run(f"echo x > new; echo x > tools/pre-commit; echo '[a] b' > {shared}/more")
        assert [change.path for change in box.commit()] == ["new"]


def test_a_fork_has_the_commits_and_a_rollback_goes_back_to_them(project):
    work, log = checkout(project), "git log --format=%s; git status -s; git branch --list gone"
    work.sh("git branch gone")
    with work.open() as box:
        box.run("echo x > a.txt; git commit -qam second; git branch -qD gone").check()
        with box.fork() as branch:
            branch.run("git commit -q --allow-empty -m third").check()
            assert branch.run(log).stdout == "third\nsecond\nfirst\n"
            branch.rollback()
            box.rollback()
            assert (box.run(log).stdout, box.changes()) == ("first\n  gone\n", [])
            branch.commit()
    assert work.sh(f"git fsck; {log}") == "second\nfirst\n"


@pytest.mark.parametrize("start", ["main", "linked"])
def test_a_worktree_added_inside_the_workspace_works_on_the_host(project, start):
    work = checkout(project)
    work = work if start == "linked" else project
    with work.open() as box:
        box.run("git worktree add -q sub; cd sub; echo x > a.txt; git commit -qam second").check()
        box.commit()
        assert box.changes() == []
    assert work.sh("cd sub; git status -sb; git log --format=%s") == "## sub\nsecond\nfirst\n"


@pytest.mark.parametrize(
    ("user", "inside"),
    [
        ("true", "echo ../../../sub/evil > .git/worktrees/sub/commondir"),
        ("true", "echo gitdir: evil > sub/.git"),
        ("git config core.hooksPath tools", "true"),
    ],
)
@pytest.mark.once
def test_a_worktree_that_could_run_the_sandboxs_code_is_held_back(project, user, inside):
    checkout(project)
    project.sh(user)
    with project.open() as box:
        box.run(f"git worktree add -q sub; {inside}").check()
        box.commit()
        assert {"sub/.git", ".git/worktrees/sub/commondir"} <= {c.path for c in box.changes()}
    assert not (project / "sub/.git").exists()


def test_pruning_inside_spares_the_worktrees_that_the_sandbox_cannot_see(project):
    work = checkout(project)
    work.sh("echo staged > b.txt; git add b.txt")
    with project.open() as box:
        box.run("rm -rf .git/worktrees/linked; test ! -e .git/worktrees/linked/HEAD").check()
        box.commit()
    assert work.sh("git status -s") == "M  b.txt\n"


def open_subfolder(project):
    project.sh("git init -q -b main; git add .; git commit -qm first")
    policy = Policy.preset("dev")
    return type(project)(project / "src").open(policy=policy, workspace_mode="overlay")


def test_a_git_commit_in_a_subfolder_comes_through(project):
    with open_subfolder(project) as box:
        box.run("echo x > c.txt; git commit -qam second").check()
        box.commit()
    assert project.sh("git fsck; git status -s; git log --format=%s") == "second\nfirst\n"
    assert not (project / "src/.git").exists()


@pytest.mark.harmless
def test_git_in_a_subfolder_never_takes_the_other_files_for_deleted(project):
    with open_subfolder(project) as box:
        box.run("echo x > c.txt; git commit -qam second")
        box.commit()
    assert project.sh("cat src/c.txt; git ls-tree --name-only HEAD a.txt") == "x\na.txt\n"


def test_a_repository_started_in_a_subfolder_comes_through(project):
    with open_subfolder(project) as box:
        box.run("git status; git init -q && git add . && git commit -qm own").check()
        box.commit()
    assert project.sh("git log --format=%s; git -C src log --format=%s") == "first\nown\n"
