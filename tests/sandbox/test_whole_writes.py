"""`write` and `upload` leave a file's old or new contents, never a fragment or a draft."""

import asyncio
import errno
import os
import subprocess
import sys

import leftovers
import pytest

from ringfence import Sandbox, SandboxError
from ringfence.aio import AsyncSandbox
from ringfence.guest.files import replacing
from ringfence.sandbox.files import transfer

SIZE = 24 << 20
KILLED = f"""
import os, sys, ringfence
from ringfence.sandbox.files import transfer
whole = transfer.pack
def half(*arguments):
    for number, piece in enumerate(whole(*arguments)):
        yield piece if number < 12 else os.kill(os.getpid(), 9)
transfer.pack = half
box = ringfence.Sandbox(workspace=".", workspace_mode="write", backend=sys.argv[1])
box.files.write("file", bytes({SIZE}))
"""


@pytest.fixture
def project(tmp_path, backend):
    (project := tmp_path / "project").mkdir()
    (project / "file").write_text("old")
    return project


def contents(folder):
    return {path.name: path.read_bytes()[:9] for path in folder.iterdir()}


def half_way(monkeypatch, action):
    """Call `action` once more of a write has gone in than the channel's window holds."""
    whole = transfer.pack

    def pack(*arguments):
        for number, piece in enumerate(whole(*arguments)):
            if number == 12:
                action()
            yield piece

    monkeypatch.setattr(transfer, "pack", pack)


@pytest.mark.parametrize("mode", ["overlay", "write"])
def test_a_cancelled_write_or_upload_changes_nothing(project, tmp_path, monkeypatch, mode):
    (source := tmp_path / "source").write_bytes(bytes(SIZE))

    async def main():
        loop = asyncio.get_running_loop()
        task = None
        half_way(monkeypatch, lambda: loop.call_soon_threadsafe(task.cancel))
        async with AsyncSandbox(workspace=project, workspace_mode=mode) as box:
            for name in ("file", "new"):
                for call in (box.files.write(name, bytes(SIZE)), box.files.upload(source, name)):
                    task = asyncio.ensure_future(call)
                    with pytest.raises(asyncio.CancelledError):
                        await task
            assert (await box.files.list(), await box.files.read("file")) == (["file"], b"old")
            assert mode == "write" or await box.changes() == []

    asyncio.run(main())
    assert contents(project) == {"file": b"old"}


def test_an_interrupted_write_leaves_a_granted_or_hard_linked_file_whole(project, monkeypatch):
    (single := project.parent / "single").write_text("old")
    os.link(project / "file", project / "twin")
    with Sandbox(workspace=project, workspace_mode="write", write=[single]) as box:
        for name in ("file", single):
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                half_way(patch, lambda: 1 / 0)
                box.files.write(name, bytes(SIZE))
            assert box.files.read(name) == b"old"
            box.files.write(name, "longer")
            box.files.write(name, "new")
    assert (contents(project), single.read_text()) == ({"file": b"new", "twin": b"new"}, "new")


def test_a_sandbox_that_is_ended_half_way_leaves_the_old_file(project, monkeypatch):
    with Sandbox(workspace=project, workspace_mode="write") as box:
        half_way(monkeypatch, box.close)
        with pytest.raises(SandboxError):
            box.files.write("file", bytes(SIZE))
    assert contents(project) == {"file": b"old"}


def test_a_caller_that_is_killed_half_way_leaves_the_old_file(project, backend):
    assert subprocess.run([sys.executable, "-c", KILLED, backend], cwd=project).returncode == -9
    leftovers.sweep(backend)
    assert contents(project) == {"file": b"old"}


def test_a_file_keeps_its_mode_and_the_links_to_it(project):
    (project / "file").chmod(0o750)
    (project / "link").symlink_to("file")
    (project / "broken").symlink_to("made")
    with Sandbox(workspace=project, workspace_mode="write") as box:
        box.files.write("link", "new")
        box.files.write("broken", "made", mode=0o444)
        with pytest.raises(PermissionError):
            box.files.write("made", "again")
        with pytest.raises(OSError, match="Not a regular file"):
            box.files.write("/dev/null", "x")
    assert contents(project) == {"file": b"new", "link": b"new", "broken": b"made", "made": b"made"}
    assert (project / "link").is_symlink() and (project / "broken").is_symlink()
    assert [(project / name).stat().st_mode & 0o777 for name in ("file", "made")] == [0o750, 0o444]


@pytest.mark.parametrize("way", ["nameless", "named", "in place"])
def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch, way):
    def full(*_):
        raise OSError(errno.ENOSPC, "")

    (file := tmp_path / "file").write_text("old")
    if way == "named":
        monkeypatch.delattr(os, "link")
    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(os, "posix_fallocate", full, raising=False)
        if way != "in place":
            patch.setattr(replacing, "write_all", full)
        replacing.write(str(file), 3, [b"new"], None, way != "in place")
    assert (raised.value.errno, contents(tmp_path)) == (errno.ENOSPC, {"file": b"old"})
    replacing.write(str(file), 3, [b"new"], None, way != "in place")
    assert contents(tmp_path) == {"file": b"new"}
