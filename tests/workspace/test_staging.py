"""A file that can't be brought out costs only itself, and never the user's data."""

import errno
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ringfence import Conflict, SandboxError, state
from ringfence.waiting import block
from ringfence.workspace import apply, selection, store
from ringfence.workspace.edits import listed

pytestmark = pytest.mark.usefixtures("backend")

BIG = "head -c 300000 /dev/urandom"
DEEP = "/".join("d" * 130)


@pytest.fixture
def room(monkeypatch):
    """Call it to bound the store. Like a disk that allocates late, it refuses at `fsync`."""

    def bound(size):
        top, fsync = Path(state.state_folder("changes")), os.fsync

        def checked(fd):
            path = Path(os.readlink(f"/proc/self/fd/{fd}"))
            used = sum(each.stat().st_size for each in top.rglob("*") if each.is_file())
            if path.is_relative_to(top) and path.is_file() and used > size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(fd)

        monkeypatch.setattr(os, "fsync", checked)

    return bound


def keep_and_commit(project, line):
    """What `ringfence run` and then `ringfence commit` do. Returns the set as it was kept."""
    with project.open() as box:
        box.run(f"set -e; {line}").check()
        kept, left_out = block(box._wrapped._keep_changes())
    with store.locked(kept.summary.workspace):
        loaded = store.load(kept.summary)
        assert loaded.left_out == left_out
        apply.commit(loaded, selection.choose(loaded.edits, None, []), keep=True)
    return kept


def test_what_fits_is_kept_and_the_rest_is_named(project, room, listing):
    room(400_000)
    line = f"{BIG} > 1; head -c 500000 /dev/urandom > 0; echo x > a.txt; echo z > z; rm b.txt"
    kept = keep_and_commit(project, line)
    assert kept.left_out == {"0": "the state folder has no room for it"}
    assert listing(listed(kept.edits)) == {
        "1": "added",
        "a.txt": "modified",
        "b.txt": "deleted",
        "z": "added",
    }
    assert project.sh("cat a.txt z; wc -c < 1; test ! -e b.txt") == "x\nz\n300000\n"


@pytest.mark.once
def test_a_file_gives_way_to_the_manifest(project, room):
    room(300_010)
    assert list(keep_and_commit(project, f"{BIG} > big; echo z > z").left_out) == ["big"]
    assert (project / "z").exists()


@pytest.mark.parametrize(
    "line",
    [
        "mv data moved",
        "mv data moved; echo more >> moved",
        "mv data moved; echo new > data",
        "mv data moved; mkdir data; echo new > data/new",
        "gzip data",
        "tar cf all.tar data; rm data",
        "cat a.txt data > joined; rm a.txt data",
    ],
)
def test_a_file_is_not_deleted_when_its_new_place_is_left_out(project, room, line):
    project.sh(f"{BIG} > data")
    data = (project / "data").read_bytes()
    room(100_000)
    kept = keep_and_commit(project, f"{line}; echo x > b.txt")
    assert "only by name" in kept.left_out["data"]
    assert ((project / "data").read_bytes(), (project / "b.txt").read_text()) == (data, "x\n")


def test_a_file_moved_too_deep_is_not_deleted(project, listing):
    events = []
    with project.open(on_event=events.append) as box:
        box.run(f"mkdir -p {DEEP}; mv a.txt {DEEP}/moved; rm b.txt").check()
        assert listing(box.commit()) == {"b.txt": "deleted"}
        named = {e.data["target"]: e.data["fix"] for e in events if e.kind == "denial"}
        assert "only by name" in named.pop("a.txt")
        assert list(named.values()) == ["it is more than 128 folders deep"]
        assert listing(box.commit("a.txt")) == {"a.txt": "deleted"}


@pytest.mark.parametrize(
    "line",
    [
        "git add -A; git commit -qm second; git checkout -q HEAD^",
        "git add -A; git stash -q",
        "git add -A; git commit -qm second; git gc -q; git checkout -q HEAD^",
    ],
)
def test_git_stays_whole_and_no_edit_is_reverted_when_an_object_is_left_out(project, room, line):
    project.sh("git init -q; git add .; git commit -qm first; echo mine > b.txt")
    room(200_000)
    kept = keep_and_commit(project, f"{BIG} > big; {line}; echo z > z")
    assert ".git" in kept.left_out
    state = "git fsck; git log --all --format=%s; git status -s; cat b.txt"
    assert project.sh(state) == "first\n M b.txt\n?? z\nmine\n"


def test_a_commit_names_what_it_left_out_even_with_no_callback(project, listing):
    with project.open(disk="64MiB") as box:
        box.run("truncate -s 60M a b c; echo x > b.txt").check()
        with pytest.warns(UserWarning, match="left out 'a': it is a sparse file"):
            assert listing(box.commit()) == {"b.txt": "modified"}
        with pytest.raises(SandboxError, match="could not commit 'c': it is a sparse file"):
            box.commit("c")


@pytest.mark.parametrize("size", [0, 100_000])
def test_a_commit_needs_no_room_in_the_state_folder(project, room, listing, size):
    room(size)
    with project.open() as box:
        inside = box.run(f"{BIG} > big; mv b.txt src/moved; cksum big").check().stdout
        assert listing(box.commit()) == {"big": "added", "b.txt": "deleted", "src/moved": "added"}
        assert box.changes() == []
    assert project.sh("cksum big; find . -name '.ringfence*'") == inside
    assert store.summaries() == []


@pytest.mark.once
def test_with_no_room_at_all_the_error_names_the_changes(project, room):
    room(0)
    with project.open() as box:
        box.run("echo x > a.txt; rm b.txt").check()
        with pytest.raises(SandboxError, match=r"no room for the changes to 'a\.txt', 'b\.txt'"):
            block(box._wrapped._keep_changes())


# Commits with no room for copies, and dies by SIGKILL at the Nth such call in the workspace.
DOOMED = """
import errno, os, sys
from ringfence import Sandbox
from ringfence.workspace import staging
def full(*_):
    raise OSError(errno.ENOSPC, "full")
def countdown(event, _):
    if event == sys.argv[1] and next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
staging.copy, calls = full, iter(range(99))
with Sandbox(workspace=".") as box:
    box.run("mv a.txt moved; echo x > b.txt; echo x > src/c.txt").check()
    sys.addaudithook(countdown)
    box.commit()
"""


def interrupt(project, event, step):
    command = [sys.executable, "-c", DOOMED, event, str(step)]
    assert subprocess.run(command, cwd=project.path, timeout=60).returncode == -signal.SIGKILL
    (summary,) = store.summaries()
    return summary.workspace


@pytest.mark.once
def test_a_commit_without_copies_is_completed_from_its_temporary_files(project):
    root = interrupt(project, "os.rename", 2)
    project.sh("echo mine > src/c.txt")
    with store.locked(root), pytest.raises(Conflict, match=r"except for 'src/c\.txt'"):
        apply.complete(root)
    found = "wc -l < moved; cat b.txt src/c.txt src/.ringfence-*; test ! -e a.txt"
    assert (project.sh(found), store.summaries()) == ("30\nx\nmine\nx\n", [])


@pytest.mark.once
def test_a_commit_without_copies_that_died_early_changes_nothing(project):
    before = project.tree()
    root = interrupt(project, "os.chmod", 1)
    with store.locked(root), pytest.raises(SandboxError, match="was dropped"):
        apply.complete(root)
    assert (project.tree(), store.summaries()) == (before, [])


@pytest.mark.only("native", "landlock")
@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small file system")
@pytest.mark.parametrize("then", ["", "--commit"])
def test_a_run_that_fills_the_state_folders_disk_loses_only_the_filler(project, tmp_path, then):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")
    (small := tmp_path / "small").mkdir()
    ringfence = f"XDG_STATE_HOME={small} {sys.executable} -m ringfence"
    work = "echo x > a.txt; head -c 9M /dev/urandom > filler; true"
    line = (
        f"mount -t tmpfs -o size=4M none {small};"
        f"{ringfence} run --workspace . --disk 2GiB {then} -- sh -c '{work}' 2>&1;"
        f"{'' if then else f'{ringfence} commit'}"
    )
    said = project.sh(f"unshare -m sh -ec {shlex.quote(line)}")
    assert (project / "a.txt").read_text() == "x\n"
    assert (project / "filler").exists() or (not then and "filler" in said)
