"""What HEAD has is read as git reads it, from loose objects and from packs."""

import contextlib
import os
import random
import subprocess

import pytest

from ringfence.git.objects import Objects

PATHS = [b"keys", b"src/f7", b"absent"]


def git(folder, *words):
    words = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *words]
    return subprocess.run(words, cwd=folder, check=True, capture_output=True).stdout


def read(path, size, offset):
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        return os.pread(file.fileno(), size, offset)
    return b""


@pytest.fixture(params=[("sha1", 20), ("sha256", 32)], ids=str)
def history(request, tmp_path):
    git(tmp_path, "init", f"--object-format={request.param[0]}")
    for name in ["keys/a", "keys/deep/b", "keys2", *(f"src/f{n}" for n in range(40))]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for number in range(6):
        (tmp_path / f"src/f{number + 4}").write_text(str(number))
        git(tmp_path, "add", ".")
        git(tmp_path, "commit", "-m", str(number))
    return tmp_path, request.param[1]


@pytest.mark.parametrize("packing", [None, "true", "false"])
def test_each_commit_is_read_as_git_reads_it(history, packing):
    top, id_size = history
    if packing:
        git(top, "-c", f"repack.useDeltaBaseOffset={packing}", "gc")
    for commit in git(top, "rev-list", "HEAD").split():
        rows = map(bytes.split, git(top, "ls-tree", "-r", "HEAD", *PATHS).splitlines())
        expected = {name: (int(mode, 8), bytes.fromhex(id.decode())) for mode, _, id, name in rows}
        assert Objects(bytes(top / ".git"), id_size, read, os.listdir).at_head(PATHS) == expected
        git(top, "checkout", commit)


def test_damage_raises_only_value_error(history):
    top, id_size = history
    git(top, "gc")
    chance = random.Random(1)

    def damaged(path, size, offset):
        data = bytearray(read(path, size, offset))
        if data and chance.random() < 0.1:
            data[chance.randrange(min(len(data), 40))] = chance.randrange(256)
        return bytes(data)

    for _ in range(500):
        with contextlib.suppress(ValueError):
            Objects(bytes(top / ".git"), id_size, damaged, os.listdir).at_head(PATHS)
