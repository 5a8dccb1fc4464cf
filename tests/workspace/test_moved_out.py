"""A file that is moved to where work would be lost is not deleted from the workspace unasked."""

import pytest

from ringfence.workspace import dependents, rescue

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("native", "landlock", "bubblewrap"),
]


def commit(project, line):
    """Returns the paths that are held back."""
    with project.open(on_event=lambda event: None) as box:
        box.run(f"set -e; {line}").check()
        box.commit()
        left = box.changes()
    assert all(change.protected for change in left)
    return [change.path for change in left]


@pytest.mark.parametrize(
    "line",
    [
        "mv a.txt ../a.txt",
        "cat a.txt > ~/other; rm a.txt",
        "echo more >> a.txt; mkdir ~/old; mv a.txt ~/old",
        "mkdir ~/.archive; gzip < a.txt > ~/.archive/z; rm a.txt",
        "mv a.txt ~/old; echo new > a.txt",
        "mkdir ~/x; mv a.txt ~/x; chmod 0 ~/x/a.txt ~/x",
        "git init -q ~/x; mv a.txt ~/x",
    ],
)
def test_the_only_copy_stays(project, line):
    before = (project / "a.txt").read_text()
    assert commit(project, f"{line}; echo x > b.txt") == ["a.txt"]
    assert (project / "a.txt").read_text() == before
    assert (project / "b.txt").read_text() == "x\n"


def test_a_moved_folder_stays_until_it_is_named(project):
    with project.open(on_event=lambda event: None) as box:
        box.run("mv src ~; rm b.txt").check()
        assert [change.path for change in box.commit()] == ["b.txt"]
        box.commit("src/c.txt")
    assert project.sh("find src -type f") == "src/deep/d.txt\n"


@pytest.mark.parametrize(
    "line",
    [
        "cp a.txt /tmp/backup; sed -i s/1/x/ a.txt",
        "cp a.txt /tmp/backup; mv a.txt renamed",
        "cp -r . $(mktemp -d); rm a.txt",
        "mv a.txt $(mktemp -d)",
        "cp a.txt ~/backup; mv a.txt renamed",
        "mv a.txt /tmp/a; mv /tmp/a src/a",
        "seq 9 | gzip > /tmp/download; echo other > /tmp/a.txt; rm a.txt",
        "mkdir -p ~/.cache/x; cp a.txt ~/.cache/x; rm a.txt",
        "echo report > ~/report; rm a.txt",
    ],
)
def test_ordinary_use_of_scratch_space_holds_nothing_back(project, line):
    assert commit(project, line) == []


def test_a_worktree_in_scratch_space_holds_no_edit_back(project):
    project.sh("git init -q; git add -A; git commit -qm a")
    assert "a.txt" not in commit(project, "git worktree add -q ~/feat; echo x > a.txt")


@pytest.mark.parametrize("limit", [(rescue, "MAX_VISITS"), (dependents, "_MAX_SAMPLES")])
def test_deletions_are_held_if_scratch_space_is_too_large_to_search(project, monkeypatch, limit):
    monkeypatch.setattr(*limit, 3)
    line = "mkdir ~/x; for n in 1 2 3 4 5 6; do echo $n > ~/x/$n; done; rm b.txt"
    assert commit(project, line) == ["b.txt"]


@pytest.mark.parametrize(
    "line",
    [
        "git worktree add -q ~/feat; mv a.txt ~/feat/other",
        "git stash -q; git worktree add -q ~/feat; cd ~/feat; git stash pop -q",
    ],
)
def test_an_uncommitted_edit_that_goes_to_a_lost_worktree_stays(project, line):
    project.sh("git init -q; git add -A; git commit -qm a; echo only copy >> a.txt")
    assert "a.txt" in commit(project, line)
    assert (project / "a.txt").read_text().endswith("only copy\n")


@pytest.mark.parametrize(
    "line",
    [
        "git worktree add -q --detach /tmp/base; git rm -q a.txt",
        "cp a.txt ~/a.bak; echo more >> a.txt",
        "tar czf ~/tool.tgz src; git rm -q a.txt",
    ],
)
def test_what_git_has_is_not_held_back(project, line):
    project.sh("git init -q; git add -A; git commit -qm a")
    assert "a.txt" not in commit(project, line)


def test_the_only_copy_stays_while_the_program_still_runs(project):
    with project.open(on_event=lambda event: None) as box:
        process = box.spawn("mv a.txt ~; echo moved; sleep 25")
        next(process.output())
        assert box.commit() == []
        process.kill()
    assert (project / "a.txt").exists()
