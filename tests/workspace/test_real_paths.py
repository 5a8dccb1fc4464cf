"""Host code that goes by real paths reads nothing behind a link that replaces a folder midway."""

import errno
import os

import pytest

from ringfence.images import folders
from ringfence.linux import calls
from ringfence.safefs import real_paths
from ringfence.sandbox.files import transfer

AT_A_LINK = (errno.ELOOP, errno.ENOTDIR)
SECRET = b"canary"


@pytest.fixture(autouse=True, params=["openat2", "a name at a time"])
def kernel(request, monkeypatch):
    def missing(*_):
        raise OSError(errno.ENOSYS, "")

    if request.param != "openat2":
        monkeypatch.setattr(calls, "locate", missing)


@pytest.fixture
def tree(tmp_path):
    """`tree/a/b` has a file and a link, and so has `outside/b`."""
    for top, data in ("tree/a", b"honest"), ("outside", SECRET):
        (folder := tmp_path / top / "b").mkdir(parents=True)
        (folder / "file").write_bytes(data)
        (folder / "link").symlink_to(os.fsdecode(data))
    return tmp_path.resolve() / "tree"


def swap(tree):
    (tree / "a").rename(tree.parent / "moved")
    (tree / "a").symlink_to(tree.parent / "outside")


def names(path):
    with real_paths.scandir(path) as entries:
        return sorted(entry.name for entry in entries)


def read(path):
    with open(real_paths.open_file(path), "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (names, "a"),
        (names, "a/"),
        (names, "a/b"),
        (read, "a/b/file"),
        (real_paths.lstat, "a/b/file"),
        (real_paths.readlink, "a/b/link"),
    ],
)
def test_a_link_in_any_part_of_a_path_is_refused(tree, call, name):
    path = f"{tree}/{name}"
    assert call(path)
    swap(tree)
    with pytest.raises(OSError) as caught:
        call(path)
    assert caught.value.errno in AT_A_LINK and caught.value.filename == path


def test_a_path_longer_than_the_kernel_takes_is_refused(tree):
    with pytest.raises(OSError) as caught:
        names(f"{tree}{'/.' * 2048}")
    assert caught.value.errno == errno.ENAMETOOLONG


@pytest.mark.parametrize("records_before", [2, 3])
def test_an_upload_reads_nothing_behind_a_link_swapped_in(tree, monkeypatch, records_before):
    monkeypatch.setattr(transfer, "gather", iter)  # so that the walk pauses after each record
    pieces = transfer.pack({"tree": tree})
    sent = [next(pieces) for _ in range(records_before)]
    swap(tree)
    with pytest.raises(OSError) as caught:
        sent += pieces
    assert caught.value.errno in AT_A_LINK and SECRET not in b"".join(sent)


@pytest.mark.parametrize("last_seen", ["a", "a/b", "a/b/file", "a/b/link"])
def test_an_image_packs_nothing_behind_a_link_swapped_in(tree, monkeypatch, last_seen):
    def interrupted(folder, walk=folders.walk):
        for name, found in walk(folder):
            if name == last_seen:
                swap(tree)
            yield name, found

    monkeypatch.setattr(folders, "walk", interrupted)
    with pytest.raises(OSError) as caught:
        folders.pack(str(tree), str(layer := tree.parent / "layer.tar"))
    assert caught.value.errno in AT_A_LINK and SECRET not in layer.read_bytes()
