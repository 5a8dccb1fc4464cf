import asyncio
import errno
import os
import stat
import tracemalloc

import pytest
from refusals import READ_ONLY, UNSEEN, errors

from ringfence import PolicyError, Sandbox, SandboxError
from ringfence.aio import AsyncSandbox
from ringfence.guest.files import records
from ringfence.guest.files.records import Record
from ringfence.guest.wire import ProtocolError
from ringfence.workspace.record_check import RecordChecker

pytestmark = pytest.mark.usefixtures("backend")

ODD = os.fsdecode(b"caf\xe9 \n-x")
ON_TMPFS = {"disk": "8MiB"}
ON_DISK = {"disk": "40MiB", "memory": "64MiB"}


def picture(top):
    """Everything beneath `top`, following no link."""
    found = {}
    for path in top.iterdir():
        mode = stat.S_IMODE(path.lstat().st_mode)
        if path.is_symlink():
            found[path.name] = os.readlink(path)
        else:
            found[path.name] = mode, picture(path) if path.is_dir() else path.read_bytes()
    return found


@pytest.fixture
def box():
    with Sandbox() as box:
        yield box


def temp(box):
    return box.run("printf %s $TMPDIR").stdout


@pytest.mark.harmless
def test_what_is_written_is_what_programs_see_and_read_gives_back(box):
    box.files.write(f"a/b/{ODD}", bytes(range(256)))
    box.files.write("run", "#!/bin/sh\necho é\r\n", mode=0o755)
    box.files.write("run", "#!/bin/sh\necho é\n")
    assert box.run("./run | tee $TMPDIR/out").stdout == "é\n"
    assert box.files.read_text(f"{temp(box)}/out") == "é\n"
    assert box.files.read(f"{box.cwd}/a/b/{ODD}") == bytes(range(256))
    assert (box.files.list(), box.files.list("a/b")) == (["a", "run"], [ODD])


@pytest.mark.once
def test_a_bad_mode_or_text_is_named_and_writes_nothing(box):
    for mode in (-1, "755"):
        with pytest.raises(PolicyError, match=r"^mode: .* 0o644"):
            box.files.write("a", "x", mode)
    with pytest.raises(PolicyError, match=r"^data: half a surrogate"):
        box.files.write("a", "\ud800")
    assert box.files.list() == []


@pytest.mark.harmless
def test_stat_describes_files_folders_and_links(box):
    box.run("printf abc > f; chmod 640 f; touch -d @1000 f; ln -s f link; ln -s gone broken")
    file, link, broken = map(box.files.stat, ["f", "link", "broken"])
    assert (file.size, file.mode, file.mtime) == (3, 0o640, 1000)
    assert (file.st_size, file.st_mode, file.st_mtime) == (3, 0o100640, 1000)
    assert file.is_file and not file.is_symlink and box.files.stat(".").is_dir
    assert link.is_symlink and link.is_file and broken.is_symlink and not broken.is_file


@pytest.mark.parametrize(
    ("operation", "arguments", "number"),
    [
        ("read", ["gone"], errno.ENOENT),
        ("read", ["d"], errno.EISDIR),
        ("read", ["fifo"], errno.EINVAL),
        ("read", ["/dev/zero"], errno.EINVAL),
        ("write", ["fifo", "x"], errno.EINVAL),
        ("write", ["f/x", "x"], errno.ENOTDIR),
        ("list", ["f"], errno.ENOTDIR),
        ("stat", ["x" * 5000], errno.ENAMETOOLONG),
        ("mkdir", ["f"], errno.EEXIST),
        ("move", ["gone", "x"], errno.ENOENT),
        ("remove", ["gone"], errno.ENOENT),
        ("remove", ["."], errno.EBUSY),
    ],
)
def test_a_failure_is_the_usual_error_with_the_name(box, operation, arguments, number):
    # A virtual machine can have a FIFO only in /tmp.
    box.run("mkdir d; touch f; mkfifo fifo || { mkfifo /tmp/fifo; ln -s /tmp/fifo fifo; }")
    with pytest.raises(OSError) as caught:
        getattr(box.files, operation)(*arguments)
    assert (caught.value.errno, caught.value.filename) == (number, arguments[0])
    assert box.files.list() == ["d", "f", "fifo"]


def test_only_what_the_sandbox_sees_can_be_read(tmp_path):
    (canary := tmp_path / "canary").write_text("secret")
    with Sandbox(read=[tmp_path]) as box:
        assert box.files.read(canary) == b"secret"
    with Sandbox() as box:
        box.run(["ln", "-s", str(canary), "link"])
        with pytest.raises(OSError) as caught:
            box.files.read("link")
        assert caught.value.errno in errors(box.backend, UNSEEN)


def test_only_what_the_sandbox_may_write_can_be_written(tmp_path):
    with Sandbox(read=[tmp_path]) as box, pytest.raises(OSError) as caught:
        box.files.write(name := str(tmp_path / "x"), "x")
    assert caught.value.errno in errors(box.backend, READ_ONLY) and caught.value.filename == name
    with Sandbox(write=[tmp_path]) as box:
        box.files.write(name, "x")


def test_files_in_proc_are_read_whole(box, tmp_path):
    box.files.download("/proc/version", tmp_path / "version")
    expected = box.run("cat /proc/version").stdout_bytes
    assert box.files.read("/proc/version") == (tmp_path / "version").read_bytes() == expected != b""


@pytest.mark.once
def test_a_closed_sandbox_says_so(box, tmp_path):
    files = box.files
    box.close()
    for call in (files.list, lambda: files.write("a", ""), lambda: files.download(".", tmp_path)):
        with pytest.raises(SandboxError, match="closed"):
            call()


def test_remove_takes_a_locked_folder_but_not_what_a_link_leads_to(box):
    box.files.mkdir("kept/inner")
    box.files.mkdir("kept/inner")
    box.run("mkdir -p d/e; touch d/e/f; ln -s ../kept d/link; ln -s kept link; chmod 0 d/e")
    box.files.remove("d")
    box.files.remove("link/")
    assert (box.files.list(), box.files.list("kept")) == (["kept"], ["inner"])


@pytest.mark.harmless
def test_move_takes_a_folder_of_the_overlay_and_crosses_mounts(tmp_path):
    (tmp_path / "old/deep").mkdir(parents=True)
    (tmp_path / "old/deep/f").write_text("x")
    (tmp_path / "old/deep/f").chmod(0o751)
    (tmp_path / "old/link").symlink_to("deep/f")
    with Sandbox(workspace=tmp_path) as box:
        box.files.move("old", "a/new")
        assert (box.files.list(), box.files.list("a")) == (["a"], ["new"])
        assert box.files.stat("a/new/link").mode == 0o751
        box.files.move("a/new/deep/f", f"{temp(box)}/f")
        assert box.run("cat $TMPDIR/f; ls a/new/deep").stdout == "x"
    assert os.listdir(tmp_path) == ["old"]


@pytest.mark.harmless
def test_a_folder_goes_up_and_comes_down_exactly(box, tmp_path):
    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    (source / "locked").mkdir()
    (source / "locked" / ODD).write_bytes(os.urandom(3 << 20) + bytes(2 << 20))
    (source / "tool").touch()
    (source / "outside").symlink_to("/etc/passwd")
    for name, mode in {"tool": 0o777, "empty": 0o770, "locked": 0o555}.items():
        (source / name).chmod(mode)
    box.files.upload(source, "in/here")
    box.run("mkfifo in/here/fifo")
    box.files.download("in/here", tmp_path / "new/copy", links="outside")
    box.files.download("in/here/locked", tmp_path / "locked")
    assert picture(tmp_path / "new/copy") == picture(source)
    assert picture(tmp_path)["locked"] == picture(source)["locked"]
    assert sorted(os.listdir(tmp_path)) == ["locked", "new", "source"]


def test_download_replaces_links_in_the_destination_and_never_follows_them(box, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    (outside / "f").write_text("mine")
    box.run(
        f"mkdir a; ln -s {outside} a/d; ln -s {outside}/f a/f; ln -s {outside}/f a/g; ln -s {outside} a/e"
    )
    box.run("mkdir -p b/d; echo theirs | tee b/d/f b/f")
    box.files.download("a", target, links=list("defg"))
    assert (target / "d/f").read_text() == "mine"
    box.files.download("b", target)
    box.files.download("b/f", target / "g")
    with pytest.raises(OSError, match="is a link"):
        box.files.download("b", target / "e")
    assert {(target / name).read_text() for name in ("d/f", "f", "g")} == {"theirs\n"}
    assert [path.read_text() for path in outside.iterdir()] == ["mine"]


def test_download_drops_setuid_bits(tmp_path):
    (tool := tmp_path / "tool").touch()
    tool.chmod(0o6755)
    with Sandbox(workspace=tmp_path, workspace_mode="write") as box:
        assert box.files.stat("tool").mode == 0o6755
        box.files.download("tool", tmp_path / "copy")
    assert stat.S_IMODE((tmp_path / "copy").stat().st_mode) == 0o755


@pytest.mark.parametrize(
    ("spoil", "path", "problem"),
    [
        ("rm -r m; touch m", ".", "Is a directory"),
        ("truncate -s 100G z", ".", "Sparse"),
        ("mkdir -p $(printf 'z/%.0s' $(seq 200))", ".", "nested more than"),
        ("touch z; chmod 0 z", ".", "Permission denied"),
        ("mkfifo z", "z", "Not a regular file"),
        ("ln -s /dev/zero z", "z", "Not a regular file"),
    ],
)
def test_a_failed_download_leaves_the_host_as_it_was(tmp_path, spoil, path, problem):
    with Sandbox(disk=None) as box:
        box.run("mkdir m; for n in a b c m/f x y; do echo old > $n; done")
        box.files.download(".", tmp_path)
        before = picture(tmp_path)
        assert len(before) == 6
        box.run(f"mkdir d; for n in a b c d/f e x y; do echo new > $n; done; {spoil}").check()
        with pytest.raises(OSError, match=problem):
            box.files.download(path, tmp_path)
    assert picture(tmp_path) == before


@pytest.mark.parametrize("name", ["../x", "/x", "d/../../x", "link/x", "gone/x", "", "d//x", "a\0"])
@pytest.mark.once
def test_a_name_that_leads_outside_is_refused(name):
    def check(name):
        entries = [Record(records.FOLDER, ""), Record(records.LINK, "link", link="/")]
        entries += [Record(records.FOLDER, "d"), Record(records.FILE, name)]
        return list(RecordChecker(100, ".").feed(b"".join(entry.pack() for entry in entries)))

    assert len(check("d/x")) == 4
    with pytest.raises(ProtocolError):
        check(name)


@pytest.mark.once
def test_a_big_file_is_refused_by_read_and_streamed_by_download_and_upload(tmp_path):
    with Sandbox(disk="1GiB") as box:
        box.run("yes | head -c 300M > big").check()
        with pytest.raises(OSError, match="download"):
            box.files.read("big")
        tracemalloc.start()
        try:
            box.files.download("big", tmp_path / "big")
            box.files.upload(tmp_path / "big", "again")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            (tmp_path / "big").unlink()
        assert box.run("cmp big again").ok
        assert peak < 32 << 20


@pytest.mark.parametrize(("limits", "size"), [(ON_TMPFS, 3 << 20), (ON_DISK, 15 << 20)])
def test_writes_stay_within_disk_and_get_back_what_is_freed(limits, size):
    with Sandbox(**limits) as box:
        for name in ("a", "b", "b", "b"):
            box.files.write(name, b"x" * size)
        with pytest.raises(OSError, match="raise `disk`"):
            box.files.write("c", b"x" * size)
        box.files.remove("a")
        box.files.write("c", b"x" * size)
        assert box.run("ls").stdout == "b\nc\n"


def test_writes_at_once_share_the_room(tmp_path):
    (tmp_path / "f").write_bytes(b"x" * (3 << 20))

    async def main():
        async with AsyncSandbox(**ON_DISK) as box:
            uploads = [box.files.upload(tmp_path / "f", str(n)) for n in range(20)]
            outcomes = await asyncio.gather(*uploads, return_exceptions=True)
            await box.files.download(".", tmp_path / "out")
            return outcomes

    assert asyncio.run(main()).count(None) == len(os.listdir(tmp_path / "out")) == 13
