import os

import pytest

from ringfence import Conflict, PolicyError
from ringfence.safefs import listing as host_listing

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["listed", "unlisted"])
def any_size(request, monkeypatch):
    """Run once more as in a workspace so large that only the top is listed at the start."""
    if request.param == "unlisted":
        monkeypatch.setattr(host_listing, "MAX_FOLDERS", 1)


@pytest.mark.parametrize("look_first", [False, True])
@pytest.mark.parametrize(
    ("inside", "user", "named"),
    [
        ("echo x > b.txt", "echo y > b.txt", "b.txt"),
        ("echo x > b.txt", "chmod +x b.txt", "b.txt"),
        ("echo x > b.txt", "rm b.txt", "b.txt"),
        ("rm b.txt", "echo y > b.txt", "b.txt"),
        ("echo x > new", "echo y > new", "new"),
        ("rm -r src", "echo y > src/deep/mine", "src/deep/mine"),
        ("echo x > src/c.txt", "rm -r src", "src/c.txt"),
        ("echo x > src/new", "mv src ../out; ln -s ../out src", "src"),
    ],
)
@pytest.mark.harmless
def test_the_users_edit_is_a_conflict_and_nothing_is_applied(
    project, any_size, look_first, inside, user, named
):
    with project.open() as box:
        box.run(f"{inside}; echo x > other").check()
        if look_first:
            box.changes()
        project.sh(user)
        before = project.tree()
        with pytest.raises(Conflict, match=f"'{named}'"):
            box.commit()
        assert project.tree() == before
        assert [change.path for change in box.commit("other")] == ["other"]


def test_a_file_saved_by_rename_and_deleted_by_the_user_is_a_conflict(project):
    with project.open() as box:
        box.run("sed -i s/c/x/ src/c.txt").check()
        project.sh("rm src/c.txt")
        with pytest.raises(Conflict, match=r"c\.txt"):
            box.commit()


def test_a_folder_that_the_user_swapped_in_is_not_overwritten(project, any_size):
    project.sh("mkdir mine; echo mine > mine/c.txt")
    with project.open() as box:
        box.run("echo x > src/c.txt").check()
        project.sh("mv src old; mv mine src")
        with pytest.raises(Conflict, match=r"c\.txt"):
            box.commit()


def test_edits_to_other_files_and_equal_edits_are_no_conflict(project, listing):
    with project.open() as box:
        box.run("mv b.txt moved; echo x > src/new; echo same > blob").check()
        project.sh("echo y > a.txt; echo y > mine; rm src/c.txt; echo same > blob")
        assert listing(box.commit()) == {"b.txt": "deleted", "moved": "added", "src/new": "added"}
    assert (project / "a.txt").read_text() == "y\n"


@pytest.mark.harmless
def test_the_sandbox_lives_on_after_a_commit(project, any_size, listing):
    with project.open() as box:
        box.run("echo 1 > a.txt; rm b.txt; mkdir new; echo 1 > new/x; rm -r src; mkdir src").check()
        assert listing(box.commit(["new", project / "a.txt"])) == {
            "a.txt": "modified",
            "new/x": "added",
        }
        assert set(listing(box.commit())) == {"b.txt", "src/c.txt", "src/deep/d.txt"}
        box.run("echo 2 > a.txt; rm new/x").check()
        assert listing(box.commit()) == {"a.txt": "modified", "new/x": "deleted"}
        project.sh("echo mine | tee a.txt b.txt src/mine new/x")
        assert box.changes() == []
        box.run("echo 3 > a.txt").check()
        with pytest.raises(Conflict, match=r"a\.txt"):
            box.commit()


@pytest.mark.parametrize(
    ("path", "message"),
    [("b.txt", "no change"), ("../x", "outside"), ("/etc/passwd", "outside"), ("", "empty")],
)
def test_naming_a_wrong_path_applies_nothing(project, path, message):
    with project.open() as box:
        box.run("echo x > new").check()
        with pytest.raises(PolicyError, match=message):
            box.commit(["new", path])
        assert box.commit([]) == []
    assert not (project / "new").exists()


@pytest.mark.parametrize(
    ("line", "path", "key", "too_wide"),
    [
        ("echo x > src/.envrc", "src/.envrc", "src/.envrc", "src"),
        ("mkdir x; echo > x/tasks.json; mv x .vscode", ".vscode/tasks.json", ".vscode", "."),
        ("ln -s src .vscode", ".vscode", ".vscode", "."),
        ("ln -s src .git", ".git", ".git", "."),
        ("mkdir -p .git/hooks; echo > .git/hooks/h", ".git/hooks/h", ".git/hooks", ".git"),
        ("mkdir -p .git/modules/m; echo > .git/modules/m/config", ".git/modules/m/config", ".git/modules/m/config", ".git/modules"),
    ],
)  # fmt: skip
def test_what_the_host_will_execute_is_committed_only_by_name(project, line, path, key, too_wide):
    before = project.tree()
    with project.open() as box:
        box.run(line).check()
        assert [(change.path, change.protected) for change in box.changes()] == [(path, True)]
        assert box.commit() == box.commit(too_wide) == []
        assert project.tree() == before
        assert [change.path for change in box.commit(key)] == [path]
    assert os.path.lexists(project / path)


def test_files_come_out_as_the_folders_owners(project):
    if os.geteuid() == 0:
        project.sh("chown -R 4242:4243 .")
    with project.open() as box:
        box.run("mkdir d; echo x > d/x; ln -s x d/l; echo x > a.txt").check()
        box.commit()
    assert len(set(project.sh("find . -printf '%U:%G\\n'").split())) == 1


@pytest.fixture
def repository(project):
    project.sh("git init -q; git add .; git commit -qm first")
    return project


@pytest.mark.harmless
def test_a_git_commit_made_inside_comes_through(repository):
    with repository.open() as box:
        box.run("echo x > b.txt; git commit -qam second").check()
        assert ".git" not in box.diff()
        box.commit()
    assert repository.sh("git fsck; git status -s; git log --format=%s") == "second\nfirst\n"


@pytest.mark.parametrize("version", [2, 4])
def test_the_index_is_a_change_only_when_something_is_staged(repository, listing, version):
    repository.sh(f"git update-index --index-version {version}")
    with repository.open() as box:
        box.run("touch -d yesterday a.txt; git status; git diff").check()
        assert box.run("cat .git/index").stdout_bytes != (repository / ".git/index").read_bytes()
        assert box.changes() == []
        box.run("git rm -q --cached b.txt").check()
        assert listing(box.commit()) == {".git/index": "modified"}


def test_git_status_outside_does_not_clash_with_staging_inside(repository, listing):
    with repository.open() as box:
        box.run("git rm -q --cached b.txt").check()
        before = (repository / ".git/index").read_bytes()
        repository.sh("touch -d yesterday a.txt; git status")
        assert (repository / ".git/index").read_bytes() != before
        assert listing(box.commit()) == {".git/index": "modified"}


def test_staging_on_both_sides_is_a_conflict(repository):
    with repository.open() as box:
        box.run("echo x > a.txt; git commit -qam second").check()
        repository.sh("echo y > b.txt; git add b.txt")
        with pytest.raises(Conflict, match="index"):
            box.commit()


def test_git_status_inside_does_not_clash_with_git_add_outside(repository, listing):
    with repository.open() as box:
        box.run("touch -d yesterday a.txt; git status; echo x > new").check()
        repository.sh("echo y > b.txt; git add b.txt")
        assert listing(box.commit()) == {"new": "added"}
