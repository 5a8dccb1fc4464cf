"""Layers are applied as engines apply them, and a hostile one reaches nothing."""

import contextlib
import gzip
import os
import random
import shutil
import subprocess
from pathlib import Path
from tarfile import BLKTYPE, CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest
import sample_images
from sample_images import entry, tar, write_oci, write_saved

from ringfence import PolicyError, images
from ringfence.images import limits


def link(name, aim, kind=SYMTYPE):
    return entry(name, kind=kind, linkname=str(aim))


def files(image):
    root = Path(image.root)
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.fixture
def load(store, tmp_path):
    return lambda *layers, **how: images.resolve(write_oci(tmp_path / "i.tar", *layers, **how))


@pytest.fixture
def outside(tmp_path):
    """A folder with a canary, which must be as it was afterwards."""
    (folder := tmp_path / "outside").mkdir()
    (canary := folder / "canary").write_text("safe")
    before = os.stat(canary).st_ctime_ns, os.stat(folder).st_ctime_ns
    yield folder
    assert (os.stat(canary).st_ctime_ns, os.stat(folder).st_ctime_ns) == before


def test_later_layers_replace_and_white_out(load):
    first = tar(*(entry(name, b"1") for name in ("a", "b", "c/old", "d/e/old", "d/old", "f/g")))
    second = tar(
        *(entry("a", b"2"), entry(".wh.b"), entry(".wh.c"), entry("f", b"2")),
        *(entry("d/e/new"), entry("d/.wh..wh..opq"), entry("same"), entry(".wh.same")),
    )
    image = load(first, second)
    assert files(image) == ["a", "d", "d/e", "d/e/new", "f", "same"]
    assert Path(image.root, "a").read_text() == "2"


def test_links_are_followed_inside_the_image(load):
    first = tar(entry("usr/lib/x", b"x"), link("lib", "usr/lib"), link("abs", "/usr/lib"))
    image = load(first, tar(entry("lib/y"), entry("abs/z"), link("hard", "/lib/x", LNKTYPE)))
    assert sorted(os.listdir(f"{image.root}/usr/lib")) == ["x", "y", "z"]
    assert os.path.samefile(f"{image.root}/hard", f"{image.root}/usr/lib/x")


def test_replacing_a_hard_link_leaves_its_twin(load):
    image = load(tar(entry("a", b"1"), link("b", "a", LNKTYPE)), tar(entry("b", b"2")))
    assert Path(image.root, "a").read_text() == "1"


def test_setuid_bits_and_the_usual_devices_are_dropped(load):
    image = load(
        tar(
            entry("su", mode=0o6755, uid=12, mtime=1000),
            entry("shut", kind=DIRTYPE, mode=0),
            entry("shut/secret", mode=0),
            entry("dev/null", kind=CHRTYPE, devmajor=1, devminor=3),
            entry("pipe", kind=FIFOTYPE),
        )
    )
    found = os.stat(f"{image.root}/su")
    assert (found.st_mode & 0o7777, found.st_uid, found.st_mtime) == (0o755, os.geteuid(), 1000)
    assert files(image) == ["shut", "shut/secret", "su"]


UP = "../" * 20
HOSTILE = {
    "dots": (lambda out: [entry(f"{UP}{out}/canary", b"x")], '".."'),
    "dots in the middle": (lambda out: [entry(f"a/{UP}{out}/new")], '".."'),
    "relative link": (lambda out: [link("a", f"{UP}{out}")], "link aimed outside"),
    "through a link": (lambda out: [link("a", out), entry("a/canary", b"x")], "aimed outside"),
    "whiteout through a link": (lambda out: [link("a", out), entry("a/.wh.canary")], "outside"),
    "opaque through a link": (lambda out: [link("a", out), entry("a/.wh..wh..opq")], "outside"),
    "whiteout of the parent": (lambda out: [entry(".wh...")], "whiteout aimed outside"),
    "hard link": (lambda out: [link("a", out / "canary", LNKTYPE)], "hard link aimed outside"),
    "hard link with dots": (lambda out: [link("a", f"{UP}{out}/canary", LNKTYPE)], "hard link"),
    "hard link through a link": (
        lambda out: [link("a", out), link("b", "a/canary", LNKTYPE)],
        "hard link aimed outside",
    ),
    "disk": (lambda out: [entry("dev/null", kind=BLKTYPE, devmajor=8)], "device"),
    "memory": (lambda out: [entry("dev/mem", kind=CHRTYPE, devmajor=1, devminor=1)], "device"),
    "circle": (lambda out: [link("a", "b"), link("b", "a"), entry("a/c")], "symbolic links"),
    "beneath a file": (lambda out: [entry("a"), entry("a/b")], "Not a directory"),
    "depth": (lambda out: [entry("a/" * 200 + "b")], "100 folders deep"),
    "long name": (lambda out: [entry("a" * 300)], "too long"),
    "long header": (lambda out: [entry("a", pax_headers={"x": "y" * 2**20})], "header is longer"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_layer_is_refused(load, store, outside, case):
    make, problem = HOSTILE[case]
    with pytest.raises(PolicyError, match=f"^image: .*layer 1 of 1.*{problem}"):
        load(tar(*make(outside)))
    assert not list(store.glob("roots/*"))


def test_an_entry_replaces_a_link_and_not_its_aim(load, outside):
    links = tar(link("file", outside / "canary"), link("folder", outside), link("gone", outside))
    over = tar(entry("file", b"x"), entry("folder", kind=DIRTYPE, mode=0o777), entry(".wh.gone"))
    image = load(links, over, tar(entry(f"{outside}/canary", b"inside")))
    assert Path(f"{image.root}{outside}/canary").read_text() == "inside"


def test_no_mix_of_entries_gets_out(load, outside):
    chance = random.Random(7)
    names = ["a", "b", "a/b", "b/a", "a/canary", "a/b/canary", "a/.wh.canary", "b/.wh..wh..opq"]
    aims = [outside, outside / "canary", outside.parent, "a", "b", ".", "/", "a/..", "b/../.."]
    for _ in range(80):
        kinds = chance.choices([SYMTYPE, SYMTYPE, LNKTYPE, DIRTYPE, b"0"], k=4)
        made = [link(chance.choice(names), chance.choice(aims), kind) for kind in kinds]
        with contextlib.suppress(PolicyError):
            load(tar(*made[:2]), tar(*made[2:]), tar(entry("a/../refused")))


@pytest.mark.parametrize("where", ["a file", "the padding", "the archive"])
def test_a_bomb_is_refused(load, tmp_path, monkeypatch, where):
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED", 1 << 20)
    zeros = bytes(8 << 20)
    layer = tar(entry("a")) + zeros if where == "the padding" else tar(entry("a", zeros))
    plain = Path(write_oci(tmp_path / "plain.tar", layer))
    images.resolve(str(plain))
    with pytest.raises(PolicyError, match="decompression bomb; the limit is 100 times"):
        if where == "the archive":
            plain.write_bytes(gzip.compress(plain.read_bytes()))
            images.resolve(str(plain))
        load(layer, compress=gzip.compress)


def test_a_sparse_bomb_is_refused_before_it_is_written(load):
    holes = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(900 << 20)}
    with pytest.raises(PolicyError, match="bomb"):
        load(tar(entry("a", pax_headers=holes)))


def test_too_many_files_are_refused(load, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 10)
    with pytest.raises(PolicyError, match="more than 10 files"):
        load(tar(*(entry(f"{number}") for number in range(11))))


@pytest.mark.parametrize("write", [write_oci, write_saved])
@pytest.mark.parametrize("part", [b"the layer's text", b"GREETING=hello"])
def test_a_wrong_digest_is_refused_even_if_the_true_image_is_known(store, tmp_path, write, part):
    path = Path(write(tmp_path / "i.tar", tar(entry("a", b"the layer's text"))))
    image = images.resolve(str(path))
    (forged := tmp_path / "forged.tar").write_bytes(
        path.read_bytes().replace(part, part.swapcase())
    )
    with pytest.raises(PolicyError, match="wrong digest"):
        images.resolve(str(forged))
    assert Path(image.root, "a").read_text() == "the layer's text"


def test_another_architecture_is_refused(load):
    with pytest.raises(
        PolicyError, match="another architecture, 'linux/s390x'; use one for linux/"
    ):
        load(tar(entry("a")), architecture="s390x")


def test_an_index_gives_the_image_for_this_machine(store, tmp_path):
    listed, contents = [], {}
    for name in ("s390x", sample_images.ARCHITECTURE):
        manifest, blobs = sample_images.blobs([tar(entry(name))], architecture=name)
        platform = {"platform": {"os": "linux", "architecture": name}}
        listed.append(sample_images.describe(manifest, "manifest.v1+json") | platform)
        contents |= blobs
    both = sample_images.write_layout(tmp_path / "both.tar", listed, contents)
    assert files(images.resolve(both)) == [sample_images.ARCHITECTURE]
    with pytest.raises(PolicyError, match="another architecture"):
        images.resolve(sample_images.write_layout(tmp_path / "one.tar", listed[:1], contents))


@pytest.mark.skipif(not shutil.which("zstd"), reason="zstd is not installed")
def test_zstd_layers_are_read(load):
    def compress(data):
        return subprocess.run(["zstd"], input=data, capture_output=True, check=True).stdout

    assert files(load(tar(entry("a")), compress=compress)) == ["a"]


@pytest.mark.parametrize("write", [write_oci, write_saved])
def test_damage_anywhere_is_a_clear_error(store, tmp_path, write):
    how = {"compress": gzip.compress} if write is write_oci else {}
    whole = Path(write(tmp_path / "i.tar", tar(entry("a/b", b"c" * 600)), **how)).read_bytes()
    chance, used = random.Random(1), [place for place, byte in enumerate(whole) if byte]
    for number in range(60):
        place = chance.choice(used)
        rest = chance.randbytes(1) + whole[place + 1 :] if number % 3 else b""
        (path := tmp_path / f"{number}.tar").write_bytes(whole[:place] + rest)
        with contextlib.suppress(PolicyError):
            assert files(images.resolve(str(path))) == ["a", "a/b"]
