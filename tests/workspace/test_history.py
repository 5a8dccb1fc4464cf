import contextlib
import json
import subprocess
import sys

import pytest

from ringfence import Conflict
from ringfence.cli.changes import settle
from ringfence.workspace import apply, history, selection, store

pytestmark = pytest.mark.usefixtures("backend")

START = (
    "git init -qb main; git add .; git commit -qm first;"
    "git switch -qc x; echo x > x; git add x; git commit -qm unpushed; git switch -q main"
)
ERASE = "git branch -qD x; git reflog expire --expire=now --all; git gc -q --prune=now"


@pytest.fixture
def repository(project):
    project.sh(START)
    yield project
    for summary in store.summaries(str(project.path)):
        store.discard(summary)
    store.sweep()


def cli(project, *arguments):
    command = [sys.executable, "-m", "ringfence", *arguments]
    done = subprocess.run(command, cwd=project.path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done


def objects(project):
    files = project.tree(as_git=True).items()
    return {k: v for k, v in files if "objects/" in k and not k.endswith("info/packs")}


def commit(project, line):
    """Run and commit. Returns the refs that the review gave, and what is held back."""
    before = objects(project)
    with project.open() as box:
        box.run(line).check()
        refs = [(ref.name, ref.kind, ref.old) for ref in box.ref_changes()]
        box.commit()
        held = [change.path for change in box.changes()]
    assert before.items() <= objects(project).items()
    return refs, held


def id_of(project, name):
    return project.sh(f"git rev-parse {name}").strip()


@pytest.mark.parametrize(
    "packing", ["true", "git gc -q; git repack -qadb; git multi-pack-index write"]
)
def test_a_pruned_branch_is_named_and_can_be_restored(repository, packing):
    repository.sh(packing)
    old = id_of(repository, "x")
    line = f"echo y > b.txt; git add b.txt; {ERASE}; git commit-graph write --reachable --split"
    assert commit(repository, line) == ([("refs/heads/x", "deleted", old)], [])
    assert repository.sh(f"git branch x {old}; git show x:x; git fsck --full 2>&1 >&-") == "x\n"


def test_a_linked_worktree_keeps_the_shared_objects(repository):
    repository.sh("git worktree add -q ../linked")
    linked, before = type(repository)(repository.path.parent / "linked"), objects(repository)
    old = id_of(repository, "x")
    assert commit(linked, ERASE) == ([("refs/heads/x", "deleted", old)], [])
    assert before.items() <= objects(repository).items()
    assert repository.sh(f"git branch x {old}; git fsck >&2; git show x:x") == "x\n"


def test_packing_refs_moves_nothing(repository):
    repository.sh("git tag -am one v1; echo y > b.txt; git stash -q")
    assert commit(repository, "git gc -q") == ([], [])
    assert repository.sh("git fsck; ls .git/refs/heads; git branch") == "* main\n  x\n"


def test_objects_stay_in_every_kind_of_repository(repository):
    repository.sh(
        "git clone -q --no-hardlinks . nested; git clone -q --no-hardlinks --bare . bare;"
        "git clone -q --shared . borrower;"
        'git -c protocol.file.allow=always submodule -q add "file://$PWD" sub;'
        "mkdir -p .git/lfs/objects/ab objects; echo large | tee .git/lfs/objects/ab/cd objects/a"
    )
    line = (
        "find .git/objects -type f | while read f; do rm -f $f; echo junk > $f; done;"
        "rm -rf .git/lfs .git/modules/sub/objects/* {nested,borrower}/.git/objects bare/objects;"
        "ln -s ../src bare/objects"
    )
    assert commit(repository, ["bash", "-ec", line]) == ([], [])
    repository.sh("for each in . nested bare borrower sub; do git -C $each fsck; done")
    with repository.open() as box:  # A folder of that name outside a repository is ordinary.
        box.run("rm -r objects").check()
        assert [change.path for change in box.commit()] == ["objects/a"]


@pytest.mark.parametrize(
    ("folder", "line"),
    [
        (".git", "rm -rf .git; true"),  # Some back ends refuse to remove its protected files.
        ("nested/.git", "rm -rf nested; echo x > nested"),
        ("nested/.git", "mv nested moved"),
        ("bare", "rm -rf bare"),
    ],
)
def test_removing_a_repository_leaves_it_whole(repository, folder, line):
    repository.sh("git clone -q --no-hardlinks --bare . bare; git init -q nested")
    repository.sh("git -C nested fetch -q .. x:x")
    refs, held = commit(repository, f"rm b.txt; {line}")
    assert ("refs/heads/x", "deleted", id_of(repository, "x")) in refs and f"{folder}/HEAD" in held
    assert repository.sh(f"export GIT_DIR={folder}; git fsck >&2; git show x:x") == "x\n"
    assert not (repository / "b.txt").exists()


def test_moved_tags_and_dropped_stashes_are_named(repository):
    repository.sh("git tag v1 x; for n in 1 2; do echo $n > b.txt; git stash -q; done; git gc -q")
    old, stash = id_of(repository, "x"), id_of(repository, "stash@{1}")
    line = "git branch -f x main; git tag -d v1; git stash drop 'stash@{1}'; git branch new"
    assert commit(repository, line)[0] == [
        ("refs/heads/x", "moved", old),
        ("refs/stash", "deleted", stash),
        ("refs/tags/v1", "deleted", old),
        ("refs/heads/new", "added", None),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "printf '\\033[2J' > .git/refs/heads/x",
        ": > .git/refs/heads/x",
        "truncate -s 1M .git/refs/heads/x",
        "echo 'ref: refs/heads/main' > .git/refs/heads/x",
        "echo junk >> .git/packed-refs",
        "(head -1 .git/packed-refs; tail -n +2 .git/packed-refs | tac) > p; mv p .git/packed-refs",
        "rm .git/packed-refs; mkfifo .git/packed-refs",
    ],
)
@pytest.mark.once
def test_a_ref_that_git_would_misread_is_named_with_its_old_id(repository, line):
    repository.sh("git pack-refs --all")
    with repository.open() as box:
        box.run(line).check()
        told = [str(ref) for ref in box.ref_changes() if ref.name == "refs/heads/x"]
    assert len(told) == 1 and id_of(repository, "x") in told[0] and told[0].isprintable()


@pytest.mark.once
def test_what_would_let_a_later_gc_prune_is_held_back(repository):
    line = (
        "git rev-parse x > .git/info/grafts; rm -r .git/refs/tags; ln -s ../../src .git/refs/tags"
    )
    assert commit(repository, line)[1] == [".git/info/grafts", ".git/refs/tags"]


@pytest.mark.parametrize(
    ("depth", "line", "commits"),
    [
        ("", "git fetch -q --depth 1", 3),
        ("", "git fetch -q --depth 1 origin main far:far", 3),
        ("--depth 1", "git fetch -q --unshallow", 3),
        ("--depth 1", "git fetch -q --deepen 1", 2),
        ("--depth 1", "rm .git/shallow", 1),
    ],
)
@pytest.mark.once
def test_a_clone_gets_deeper_and_never_shallower(project, depth, line, commits):
    project.sh(
        "git init -qb main ../up; for n in 1 2 3; do git -C ../up commit -qm $n --allow-empty; done;"
        f'rm -r ./*; git clone -q {depth} "file://$PWD/../up" .; mv ../up up;'
        "git remote set-url origin ./up; cd up; git switch -qc far;"
        "for n in 4 5; do git commit -qm $n --allow-empty; done"
    )
    assert commit(project, line)[1] == []
    assert (
        project.sh("git fsck; git log --all >/dev/null; git rev-list --count main")
        == f"{commits}\n"
    )


@pytest.mark.once
def test_each_review_names_the_branch_and_the_patch_still_applies(repository, capsys):
    told = f"branch x was deleted; it was at {id_of(repository, 'x')}"
    with repository.open() as box:
        box.run(f"echo y > b.txt; {ERASE}").check()
        patch = box.diff()
        assert settle(box, commit=False, quiet=False)["refs"][0]["message"] == told
    listing = capsys.readouterr().err
    assert told in listing and "git's own" in listing and "objects" not in listing
    assert told in patch and cli(repository, "diff").stdout == patch
    assert repository.copy().sh("git apply; cat b.txt", patch.encode()) == "y\n"
    assert told in cli(repository, "diff", "--stat").stdout
    assert json.loads(cli(repository, "diff", "--json").stdout)["refs"][0]["message"] == told
    assert "branch x" not in cli(repository, "commit", "b.txt").stderr
    assert told in cli(repository, "commit").stderr


@pytest.mark.once
def test_a_commit_at_the_end_of_a_run_names_the_branch(repository, capsys):
    old = id_of(repository, "x")
    with repository.open() as box:
        box.run(ERASE).check()
        assert settle(box, commit=True, quiet=False)["id"] is None
    assert f"branch x was deleted; it was at {old}" in capsys.readouterr().err


@pytest.mark.once
def test_a_set_that_was_kept_with_deletions_of_objects_spares_them(repository, monkeypatch):
    before = objects(repository)
    with repository.open() as box, monkeypatch.context() as patch:
        patch.setattr(history, "spare", lambda edits, *_, **__: edits)
        box.run(ERASE).check()
        pending = settle(box, commit=False, quiet=True)["pending"]
    assert any(each["kind"] == "deleted" and each["path"] in before for each in pending)
    cli(repository, "commit")
    assert before.items() <= objects(repository).items()


@pytest.mark.parametrize("is_kept", [False, True], ids=["live", "pending"])
@pytest.mark.parametrize("user_commits", [False, True])
def test_the_users_gc_is_no_conflict_but_a_commit_that_it_packed_is(
    repository, is_kept, user_commits
):
    # The objects of `near` and `new` share a folder, which gc removes.
    repository.sh("git switch -qc topic/a; echo 234 > near; git add near; git commit -qm near")
    tidy = "git commit -q --allow-empty -m user;" * user_commits + "git gc -q --prune=now"
    with repository.open() as box:
        box.run("echo 419 > new; git add .; git commit -qm inside").check()
        if is_kept:
            settle(box, commit=False, quiet=True)
        repository.sh(tidy)
        with pytest.raises(Conflict) if user_commits else contextlib.nullcontext():
            apply_kept(repository) if is_kept else box.commit()
    newest = repository.sh("git fsck --full >&2; git log -1 --format=%s")
    assert newest == ("user\n" if user_commits else "inside\n")


def apply_kept(project):
    with store.locked(str(project.path)):
        kept = store.load(store.summaries(str(project.path))[0])
        apply.commit(kept, selection.choose(kept.edits, None, []), keep=True)


@pytest.mark.only("native", "landlock")
def test_a_setting_held_in_a_linked_worktree_is_reviewed_from_there(repository, backend):
    repository.sh("git worktree add -q ../linked")
    linked = type(repository)(repository.path.parent / "linked")
    with linked.open(backend=backend, workspace_mode="write") as box:
        box.run("git config core.pager cat").check()
    assert "pager = cat" in cli(linked, "diff").stdout
    cli(linked, "commit", "config")
    assert repository.sh("git config core.pager") == "cat\n"


@pytest.mark.parametrize("step", ["break", "exec false\\nexec true"], ids=["plain", "held"])
@pytest.mark.once
def test_a_rebase_in_progress_is_one_line_beside_what_is_held_back(repository, capsys, step):
    with repository.open() as box:
        editor = {"GIT_SEQUENCE_EDITOR": f"printf '{step}\\n' >"}
        box.run("git rebase -i HEAD; test -d .git/rebase-merge", env=editor).check()
        settle(box, commit=False, quiet=False)
    *held, line = (each for each in capsys.readouterr().err.split("\n") if "rebase-" in each)
    assert line.endswith("files, git's record of a rebase in progress)")
    assert [each.partition("[protected] ")[2] for each in held] == (
        [".git/rebase-merge/git-rebase-todo"] * (step != "break")
    )
