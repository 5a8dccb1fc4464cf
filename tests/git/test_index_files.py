"""Skip-worktree bits are set and restored in indexes that git wrote, and git reads the result."""

import contextlib
import random
import subprocess

import pytest

from ringfence.git import index

FILES = [".env", ".env.example", "keys/a", "keys/deep/b", "keys2", "own"]
HIDDEN = [b".env", b"keys", b"own"]


def git(folder, *words):
    return subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True).stdout


@pytest.fixture(params=[("sha1", "2"), ("sha1", "4"), ("sha256", "2"), ("sha256", "4")], ids=str)
def repository(request, tmp_path):
    git(tmp_path, "init", f"--object-format={request.param[0]}")
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    git(tmp_path, "add", ".")
    git(tmp_path, "write-tree")
    git(tmp_path, "update-index", "--index-version", request.param[1])
    return tmp_path


@pytest.mark.parametrize("own_bit", [False, True])
def test_git_sees_the_bits_and_the_host_gets_its_own_back(repository, own_bit):
    if own_bit:
        git(repository, "update-index", "--skip-worktree", "own")
    host = (repository / ".git/index").read_bytes()
    assert index.names(host) == [name.encode() for name in FILES]
    assert index.skip(host, [b"key", b"absent"]) == host
    blob = bytes.fromhex(git(repository, "hash-object", "own").decode())
    assert index.staged(host, [b"own"]) == ({b"own": (blob, not own_bit)}, None)
    shown = index.skip(host, HIDDEN)
    (repository / ".git/index").write_bytes(shown)
    git(repository, "fsck")
    assert git(repository, "ls-files", "-t").split()[::2] == b"S H S S H S".split()
    assert index.unskip(shown, HIDDEN, host) == host


def test_a_damaged_index_raises_only_value_error(repository):
    host, chance = (repository / ".git/index").read_bytes(), random.Random(1)
    with pytest.raises(ValueError, match="not a git index"):
        index.skip(host[:-40], HIDDEN)
    for _ in range(500):
        data = bytearray(host)
        data[chance.randrange(len(data))] = chance.randrange(256)
        with contextlib.suppress(ValueError):
            assert index.names(index.skip(bytes(data), HIDDEN)) == index.names(bytes(data))


def test_a_hidden_file_that_git_moves_does_not_take_the_bits_along(repository):
    host = (path := repository / ".git/index").read_bytes()
    path.write_bytes(index.skip(host, [b"keys/a"]))
    git(repository, "mv", "keys", "other")
    assert b"s other/a" in git(repository, "ls-files", "-v")
    path.write_bytes(index.unskip(path.read_bytes(), [b"keys/a"], host))
    assert set(git(repository, "ls-files", "-v").split()[::2]) == {b"H"}


def test_staged_edits_are_taken_out_and_put_back(repository):
    long = "keys/" + "x" * 200
    (repository / long).write_text("new")
    git(repository, "add", ".")
    host, listed = (
        (path := repository / ".git/index").read_bytes(),
        git(repository, "ls-files", "-s"),
    )
    own = index.staged(host, [b"own"])[0][b"own"].id
    tree = dict.fromkeys((b"own", b"keys/a", b"keys/old"), (0o100644, own))
    ours, theirs = index.differences(host, [b"keys", b"own"], tree)
    assert set(ours) == set(theirs) == {b"keys/a", b"keys/deep/b", b"keys/old", long.encode()}
    path.write_bytes(index.replace(host, theirs))
    assert git(repository, "ls-files", "keys") == b"keys/a\nkeys/old\n"
    assert git(repository, "show", ":keys/a") == b"own"
    path.write_bytes(index.replace(path.read_bytes(), ours))
    assert git(repository, "ls-files", "-s") == listed
