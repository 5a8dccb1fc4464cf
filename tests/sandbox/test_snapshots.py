import asyncio
import gzip
import io
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import ringfence
from ringfence import Conflict, PolicyError, Sandbox, SandboxError
from ringfence.aio import AsyncSandbox

pytestmark = pytest.mark.usefixtures("backend")

SAMPLE = Path(__file__).with_name("snapshot-1.tar.gz")
FILL = r"""
mkdir -p empty locked/in; echo a > locked/in/f; head -c 3000000 /dev/urandom > big
echo b > $'caf\xe9\n'; echo c > $(printf 'n%.0s' $(seq 200)); ln -s /etc/passwd link
printf '#!/bin/sh\necho hi\n' > tool; chmod 750 tool; chmod 500 locked
"""
SURVEY = r"find . -mindepth 1 \( -type f -printf '%T@ ' -exec cksum {} \; \) , -printf '%y %m %p %l\n' | sort"


def changes(box):
    return {change.path: change.kind for change in box.changes()}


def crafted(path, *members, version=b"1\n"):
    """`members` are the attributes of tar headers, which get no content."""
    mark = tarfile.TarInfo("ringfence-snapshot")
    mark.size = len(version)
    data = mark.tobuf() + version.ljust(512, b"\0")
    for attributes in ({"name": "workspace", "type": tarfile.DIRTYPE}, *members):
        member = tarfile.TarInfo()
        for key, value in attributes.items():
            setattr(member, key, value)
        data += member.tobuf()
    path.write_bytes(gzip.compress(data + bytes(1024)))
    return path


@pytest.fixture
def project(tmp_path):
    top = tmp_path / "project"
    for name in ("same", "edited", "dropped", "folder/f", "keys/key", ".env", ".git/config"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("old\n")
    return top


@pytest.mark.harmless
def test_a_snapshot_brings_back_the_workspace_exactly_and_nothing_else():
    with Sandbox() as box:
        box.run(FILL + "touch $TMPDIR/t ~/h").check()
        before, path = box.run(SURVEY).stdout_bytes, box.snapshot()
    assert path.stat().st_mode & 0o777 == 0o600
    with Sandbox(snapshot=path) as box:
        assert box.run(SURVEY).stdout_bytes == before
        assert box.run("./tool; ls $TMPDIR/t ~/h").stdout == "hi\n"
    with tarfile.open(path) as archive:
        assert archive.extractfile("workspace/locked/in/f").read() == b"a\n"
    path.unlink()


def test_the_first_format_is_still_read():
    result = ringfence.run("./tool; cat link; ls -d empty; stat -c %Y d/é", snapshot=SAMPLE)
    assert result.stdout == "hi\ntext\nempty\n1000\n"


def test_what_its_owner_locked_is_saved_and_stays_locked():
    with Sandbox() as box:
        box.run("mkdir d; echo a > d/f; chmod 0 d/f d; mkfifo fifo")
        with box.fork() as branch:
            look = "stat -c %a d; chmod 700 d; stat -c %a d/f; chmod 600 d/f; cat d/f"
            assert branch.run(look).stdout == box.run(look).stdout == "0\n0\na\n"


@pytest.mark.harmless
def test_restoring_onto_an_overlay_changes_only_what_differs(project, tmp_path):
    (project / "big").write_bytes(b"x" * (3 << 20))
    with Sandbox(workspace=project) as box:
        box.run(
            "echo new | tee edited added; rm -r dropped folder; echo y | dd of=big bs=1 seek=2500000 conv=notrunc"
        )
        expected, sums = changes(box), box.run("cksum big edited").stdout
        path = box.snapshot(tmp_path / "saved")
    with Sandbox(workspace=project, snapshot=path) as box:
        assert changes(box) == expected and expected["dropped"] == "deleted"
        assert box.run("cksum big edited").stdout == sums
    shutil.rmtree(project)
    assert ringfence.run("cat same edited .git/config", snapshot=path).stdout == "old\nnew\nold\n"


def test_files_that_are_the_same_take_none_of_disk(project):
    (project / "big").write_bytes(b"x" * (8 << 20))
    with Sandbox(workspace=project, disk="1MiB") as box, box.fork() as branch:
        assert branch.files.stat("big").size == 8 << 20
        with pytest.raises(PolicyError, match="raise `disk`"):
            box.fork(workspace=None)


@pytest.mark.parametrize("read_only", [False, True])
def test_hidden_paths_are_neither_saved_nor_deleted(project, tmp_path, read_only):
    hidden = {"workspace": project, "hide": [project / "keys", project / ".env"]}
    with Sandbox(**hidden) as box:
        box.run("echo new > edited")
        path = box.snapshot(tmp_path / "saved")
    assert ringfence.run("cat same .env keys/key", snapshot=path).stdout == "old\n"
    for fields in (hidden, {"workspace": project}):
        with Sandbox(snapshot=path, read_only=read_only, **fields) as box:
            assert changes(box) == {"edited": "modified"}
    with Sandbox(snapshot=crafted(tmp_path / "empty"), read_only=read_only, **hidden) as box:
        assert changes(box)["same"] == "deleted"
        assert not {".env", "keys", "keys/key"} & set(changes(box))


def test_the_names_in_a_hidden_folder_are_not_saved(project, tmp_path):
    (project / "keys/canary").mkdir()
    for hide in ([], [project / "keys"]):
        with Sandbox(workspace=project, hide=hide) as box:
            saved = gzip.decompress(box.snapshot(tmp_path / "saved").read_bytes())
        assert (b"canary" in saved) == (not hide)


def test_restoring_never_writes_the_host(project, tmp_path):
    empty = crafted(tmp_path / "empty")
    with Sandbox(workspace=project, write=[project / "folder"], snapshot=empty) as box:
        assert "same" not in box.files.list()
    with pytest.raises(PolicyError, match="overlay"):
        Sandbox(workspace=project, workspace_mode="write", snapshot=empty)
    assert (project / "folder/f").exists() and (project / "same").exists()


@pytest.mark.harmless
def test_a_fork_goes_its_own_way():
    async def main():
        async with AsyncSandbox() as box:
            await box.files.write("f", "one")
            async with await box.fork() as branch:
                await branch.run("echo two >> f")
                return await box.files.read("f"), await branch.files.read("f")

    assert asyncio.run(main()) == (b"one", b"onetwo\n")


def test_runs_and_jobs_start_from_a_snapshot(tmp_path):
    assert ringfence.run("cat d/é", snapshot=SAMPLE, read_only=True).stdout == "text\n"
    code = "print(open('link').read())"
    assert ringfence.run_code(code, snapshot=SAMPLE, files={"d/é": "new"}).stdout == "new\n"
    jobs = [{"code": code, "snapshot": path} for path in (str(SAMPLE), tmp_path / "gone", 3)]
    assert [job.reason for job in ringfence.run_many(jobs)] == ["exited", "invalid", "invalid"]


@pytest.mark.once
def test_a_snapshot_is_synced_before_it_is_named_and_its_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "saved", []
    with Sandbox() as box:
        monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
        box.snapshot(path)
    order = [(found.st_ino, is_named) for found, is_named in synced]
    assert order == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_failed_save_keeps_the_earlier_snapshot(tmp_path):
    with Sandbox(disk=None) as box:
        before = box.snapshot(tmp_path / "saved").read_bytes()
        box.run("truncate -s 100G sparse")
        with pytest.raises(OSError, match="Sparse"):
            box.snapshot(tmp_path / "saved")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


LINK = {"name": "workspace/link", "type": tarfile.SYMTYPE, "linkname": "/tmp"}


@pytest.mark.parametrize(
    ("members", "problem"),
    [
        ([{"name": "workspace/../x"}], "leads outside"),
        ([{"name": "/tmp/x"}], "leads outside"),
        ([LINK, {"name": "workspace/link/x"}], "behind a link"),
        ([{**LINK, "type": tarfile.LNKTYPE}], "no file, folder"),
        ([{"name": "workspace/x", "type": tarfile.CHRTYPE}], "no file, folder"),
        ([{"name": "workspace/x", "size": 1 << 40}], "unpacks to more"),
        ([{"name": "workspace/x", "pax_headers": {"comment": "x" * 100_000}}], "too long"),
    ],
)
@pytest.mark.once
def test_a_hostile_snapshot_is_refused(tmp_path, members, problem):
    assert ringfence.run("ls", snapshot=crafted(tmp_path / "good", LINK)).stdout == "link\n"
    with pytest.raises(PolicyError, match=problem):
        Sandbox(snapshot=crafted(tmp_path / "bad", *members))


@pytest.mark.once
def test_a_snapshot_that_cannot_be_read_says_why(tmp_path):
    good = SAMPLE.read_bytes()
    other = io.BytesIO()
    with tarfile.open(fileobj=other, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("x"))
    contents = [
        (good[:-4], "cut short"),
        (good[: len(good) // 2], "cut short"),
        (good[:-8] + bytes(4) + good[-4:], "corrupt"),
        (b"hello", "not a ringfence snapshot"),
        (other.getvalue(), "not a ringfence snapshot"),
        (crafted(tmp_path / "newer", version=b"2\n").read_bytes(), "upgrade ringfence"),
        (crafted(tmp_path / "odd", version=b"1\n[]").read_bytes(), "origin is damaged"),
    ]
    os.mkfifo(tmp_path / "fifo")
    cases = {"gone": "No such file", "fifo": "Not a regular file", ".": "Is a directory"}
    for number, (content, problem) in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
        cases[str(number)] = problem
    for name, problem in cases.items():
        with pytest.raises(PolicyError, match=problem):
            Sandbox(snapshot=tmp_path / name)


@pytest.mark.parametrize("mode", ["overlay", "write"])
def test_a_restored_snapshot_never_reverts_later_edits(project, tmp_path, mode):
    with Sandbox(workspace=project, workspace_mode=mode) as box:
        box.run("echo new > added")
        path = box.snapshot(tmp_path / "saved")
    (project / "edited").write_text("mine\n")
    (project / "later").write_text("mine\n")
    (project / "dropped").unlink()
    with Sandbox(workspace=project, snapshot=path) as box:
        for name in ("edited", "later", "dropped"):
            with pytest.raises(Conflict, match=name):
                box.commit(name)
            box.rollback()
        box.run("echo newer > added" if mode == "overlay" else "echo newer > same")
        assert box.commit("added" if mode == "overlay" else "same")
    assert (project / "edited").read_text() == "mine\n"


@pytest.mark.harmless
def test_a_fork_knows_what_its_parent_committed(project):
    with Sandbox(workspace=project) as box:
        box.run("mkdir d; echo one | tee edited added same d/f; rm dropped")
        box.commit()
        with box.fork() as branch:
            assert branch.changes() == []
            branch.run("echo two | tee edited dropped same; rm -r d")
            (project / "same").write_text("mine\n")
            with pytest.raises(Conflict, match="same"):
                branch.commit()
            assert len(branch.commit(["edited", "dropped", "d"])) == 3
    assert [(project / name).read_text() for name in ("edited", "added")] == ["two\n", "one\n"]
    assert not (project / "d").exists()


@pytest.mark.harmless
def test_a_rollback_goes_back_to_the_files_it_started_from(tmp_path):
    with Sandbox() as box:
        box.files.write("f", "one")
        path = box.snapshot(tmp_path / "saved")
        with box.fork() as branch, Sandbox(snapshot=path) as restored:
            box.close()
            path.unlink()
            for other in (branch, restored) * 2:
                other.run("echo two | tee f g")
                other.rollback()
                assert other.run("ls; cat f").stdout == "f\none"


@pytest.mark.parametrize("delay", [0, 0.002, 0.01, 0.03])
def test_closing_during_a_rollback_closes(delay):
    async def main():
        box = await AsyncSandbox.open(snapshot=SAMPLE)
        rollback = asyncio.create_task(box.rollback())
        await asyncio.sleep(delay)
        await box.close()
        (outcome,) = await asyncio.gather(rollback, return_exceptions=True)
        assert outcome is None or isinstance(outcome, SandboxError)
        with pytest.raises(SandboxError, match="closed"):
            await box.run("true")

    asyncio.run(main())
