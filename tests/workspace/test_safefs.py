"""The basic calls of `safefs` follow no link, and cope with any depth and mode."""

import errno
import os

import pytest

from ringfence import safefs


@pytest.fixture
def top(tmp_path):
    """A descriptor on a folder whose link `tree/out` leads to a canary."""
    (tmp_path / "outside").mkdir(mode=0o755)
    (tmp_path / "outside/canary").write_text("alive")
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/out").symlink_to(tmp_path / "outside")
    with safefs.Closing(safefs.open_folder(str(tmp_path))) as fd:
        yield fd
    assert (tmp_path / "outside/canary").read_text() == "alive"


def nest(top, depth, mode=0o700):
    fd = safefs.open_folder("tree", top)
    for _ in range(depth):
        with safefs.Closing(fd) as parent:
            os.mkdir("deeper", dir_fd=parent)
            fd = safefs.open_folder("deeper", parent)
            os.fchmod(parent, mode)
    os.close(fd)


@pytest.mark.parametrize("mode", [0o700, 0o500, 0o400, 0])
def test_a_tree_deeper_than_path_max_is_removed_whatever_its_modes(top, mode):
    nest(top, 700, mode)
    safefs.remove("tree", top)
    assert os.listdir(top) == ["outside"]


def test_removing_a_link_leaves_its_target(top, tmp_path):
    safefs.remove(f"{tmp_path}/tree/out")
    assert os.listdir(tmp_path / "tree") == []


@pytest.mark.parametrize("path", ["tree/out", "tree/out/.", "tree/../outside"])
def test_a_path_leads_neither_through_a_link_nor_upwards(top, path):
    with pytest.raises(OSError) as caught:
        safefs.folder_at(top, path)
    assert caught.value.errno in (errno.ENOTDIR, errno.ELOOP, errno.EXDEV)


def test_missing_folders_are_made_on_request(top, tmp_path):
    with safefs.folder_at(top, "tree/a/b", make=lambda name, fd: os.mkdir(name, dir_fd=fd)) as fd:
        assert os.path.samestat(os.fstat(fd), os.stat(tmp_path / "tree/a/b"))


def test_opening_a_fifo_does_not_block(top, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    os.close(safefs.open_file("fifo", top))


def test_a_walk_enters_no_link_and_refuses_too_deep_a_tree(top):
    assert [name for _, name, _ in safefs.walk("tree", top)] == ["tree", "out"]
    nest(top, safefs.MAX_DEPTH + 1)
    with pytest.raises(OSError, match="nested"):
        list(safefs.walk("tree", top))
