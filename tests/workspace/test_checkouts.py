"""A commit never changes a branch under a worktree that the sandbox didn't know to be on it."""

import json

import pytest

from ringfence import Conflict
from ringfence.waiting import block
from ringfence.workspace import apply, selection, store

pytestmark = pytest.mark.usefixtures("backend")

DELETE, COMMIT = "git branch -qD x", "echo x >> a.txt; git commit -qam inside"
STOPPED = "GIT_SEQUENCE_EDITOR='echo break >' git rebase -qi HEAD"


@pytest.fixture
def repository(project):
    project.sh(
        "git init -qb main; git add .; git commit -qm first; git branch x;"
        "git commit -q --allow-empty -m second"
    )
    yield project
    for summary in store.summaries():
        store.discard(summary)


def keep(box):
    return block(box._wrapped._keep_changes())[0]


def commit_kept(kept):
    with store.locked(kept.summary.workspace):
        loaded = store.load(kept.summary)
        apply.commit(loaded, selection.choose(loaded.edits, None, []), keep=True)


@pytest.mark.parametrize("later", [False, True], ids=["live", "pending"])
@pytest.mark.parametrize(
    ("before", "inside", "user", "undo"),
    [
        ("true", DELETE, "git switch -q x", "git switch -q main"),
        ("git pack-refs --all", DELETE, "git switch -q x", "git switch -q main"),
        ("true", "git branch -m x y", "git switch -q x", "git switch -q main"),
        ("true", "git branch -f x main", "git switch -q x", "git switch -q main"),
        ("true", DELETE, "git worktree add -q ../w x", "git worktree remove ../w"),
        (
            "git worktree add -q ../w",
            "git branch -f x main",
            "git -C ../w switch -q x",
            "git -C ../w switch -q w",
        ),
        ("true", DELETE, f"git switch -q x; {STOPPED}", "git rebase --quit"),
        (
            "git worktree add -q ../w x",
            f"rm -r .git/worktrees; {DELETE}",
            "true",
            "git worktree remove ../w",
        ),
    ],
    ids=["loose", "packed", "renamed", "moved", "new-tree", "other-tree", "rebase", "pruned"],
)
def test_a_branch_that_was_checked_out_since_is_a_conflict(
    repository, later, before, inside, user, undo
):
    repository.sh(before)
    with repository.open() as box:
        box.run(f"echo x > new; {inside}").check()
        kept = later and keep(box)
        repository.sh(user)
        files = repository.tree()
        with pytest.raises(Conflict, match="branch 'x'"):
            commit_kept(kept) if later else box.commit()
        assert repository.tree() == files
        if "worktrees" not in inside:
            repository.sh(undo)
            commit_kept(kept) if later else box.commit()
            assert repository.sh("git branch --points-at main~ --list x; cat new") == "x\n"


def test_a_switch_before_the_set_is_kept_is_a_conflict_too(repository):
    with repository.open() as box:
        box.run(DELETE).check()
        repository.sh("git switch -q x")
        kept = keep(box)
    with pytest.raises(Conflict, match="branch 'x'"):
        commit_kept(kept)


def test_a_switch_to_a_branch_that_stays_is_no_conflict(repository):
    repository.sh("git branch y")
    with repository.open() as box:
        box.run(f"{DELETE}; git pack-refs --all").check()
        repository.sh("git switch -q y")
        box.commit()
    assert repository.sh("git branch") == "  main\n* y\n"


def test_work_on_the_sandboxs_own_branch_is_no_conflict(repository):
    repository.sh("git config core.logAllRefUpdates false; rm -r .git/logs")
    with repository.open() as box:
        for line in (COMMIT, "git switch -qc topic", COMMIT, "git branch -m other", COMMIT):
            box.run(line).check()
            box.commit()
        box.run("git reset -q --soft HEAD~").check()
        commit_kept(keep(box))
    assert repository.sh("git status -sb") == "## other\nM  a.txt\n"


@pytest.mark.parametrize(
    ("before", "inside"),
    [
        pytest.param(
            "git worktree add -q in x",
            "git worktree remove in",
            # Git's record of a worktree names its real path, which a copy elsewhere doesn't have.
            marks=pytest.mark.only("native", "landlock", "bubblewrap"),
        ),
        ("git worktree add -q ../w x; rm -r ../w", "git worktree prune"),
    ],
)
def test_a_branch_can_go_with_its_worktree(repository, before, inside):
    repository.sh(before)
    with repository.open() as box:
        box.run(f"{inside} && {DELETE}").check()
        box.commit()
    assert repository.sh("git branch") == "* main\n"


@pytest.mark.parametrize("inside", [DELETE, COMMIT])
@pytest.mark.once
def test_a_set_with_no_record_of_the_branches_goes_by_its_time(repository, inside):
    with repository.open() as box:
        box.run(inside).check()
        kept = keep(box)
    with open(f"{kept.folder}/manifest", "r+") as file:
        summary, body = map(json.loads, file)
        del summary["identity"], summary["git_identity"], body["heads"], body["unlocked"]
        file.truncate(file.seek(0))
        file.write(f"{json.dumps(summary)}\n{json.dumps(body)}\n")
    if inside == COMMIT:
        return commit_kept(kept)
    repository.sh("git switch -q x")
    with pytest.raises(Conflict, match="branch 'x'"):
        commit_kept(kept)
