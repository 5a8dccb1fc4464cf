import asyncio
import datetime
import io
import random

import pytest
import serving

serving.require("e2b", "httpx")
import e2b  # noqa: E402
import httpx  # noqa: E402

DATA = random.Random(0).randbytes(3 << 20)


@pytest.mark.parametrize("how", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_what_is_written_is_read_back(sandbox, how):
    files = sandbox.files
    written = files.write("new/ü x.bin", DATA, **how)
    assert (written.name, written.type) == ("ü x.bin", e2b.FileType.FILE)
    assert files.read(written.path, format="bytes", gzip=True) == DATA
    files.write(written.path, io.BytesIO(DATA[::-1]), **how)
    assert b"".join(files.read(written.path, format="stream")) == DATA[::-1]
    several = {"a/é;b.txt": "é\r\n", "/tmp/empty": "", "~/c": "--"}
    told = files.write_files([{"path": p, "data": d} for p, d in several.items()], **how)
    assert [files.read(each.path) for each in told] == list(several.values())
    assert sandbox.commands.run("cat 'a/é;b.txt' /tmp/empty c").stdout == "é\r\n--"


def test_entries_are_described(sandbox):
    files = sandbox.files
    path = files.write("d/e/f.txt", "12345").path
    user = sandbox.commands.run("chmod 640 d/e/f.txt; ln -s e/f.txt d/link; id -un").stdout.strip()
    info = files.get_info("d/e/f.txt")
    assert (info.path, info.size, info.mode, info.permissions) == (path, 5, 0o640, "-rw-r-----")
    assert (info.owner, info.type, info.symlink_target) == (user, e2b.FileType.FILE, None)
    assert abs(datetime.datetime.now(datetime.UTC) - info.modified_time).total_seconds() < 60
    link = files.get_info("d/link")
    assert (link.type, link.symlink_target) == (e2b.FileType.SYMLINK, path)
    assert link.symlink_target_type == e2b.FileType.FILE
    assert [each.name for each in files.list("d")] == ["e", "link"]
    assert [each.name for each in files.list("d", depth=2)] == ["e", "f.txt", "link"]
    assert "/tmp" in [each.path for each in files.list("/")]


def test_metadata_lasts_until_the_next_write(sandbox):
    try:
        assert sandbox.files.write("a", "1", metadata={"Key": "v"}).metadata == {"key": "v"}
    except e2b.SandboxException as error:
        assert "keeps no extended attributes" in str(error)
        pytest.skip("this kernel's tmpfs has no user attributes")
    assert sandbox.files.get_info("a").metadata == {"key": "v"}
    sandbox.files.write("a", "2")
    assert sandbox.files.get_info("a").metadata is None


def test_folders_are_made_renamed_and_removed(sandbox):
    files = sandbox.files
    assert files.make_dir("a/b")
    assert not files.make_dir("a/b")
    assert files.rename("a", "/tmp/c/d").path == "/tmp/c/d"
    assert (files.exists("a"), files.exists("/tmp/c/d/b")) == (False, True)
    files.remove("/tmp/c")
    files.remove("/tmp/c")
    assert not files.exists("/tmp/c")


def test_each_failure_is_the_exception_that_users_expect(sandbox):
    files = sandbox.files
    files.write("file", "")
    for call in (files.read, files.list, files.get_info, files.watch_dir):
        with pytest.raises(e2b.FileNotFoundException, match="missing"):
            call("missing")
    with pytest.raises(e2b.FileNotFoundException):
        files.rename("missing", "other")
    assert not files.exists("file/below")
    for call in (files.list, files.make_dir, files.watch_dir):
        with pytest.raises(e2b.InvalidArgumentException, match="file"):
            call("file")
    for path in ("/tmp", "a\0b", "x" * 5000, "/dev/zero"):
        with pytest.raises(e2b.InvalidArgumentException):
            files.read(path)
    with pytest.raises(e2b.SandboxException, match=r"Read-only|denied"):
        files.write("/usr/planted", "x")


def test_paths_and_links_never_lead_to_the_hosts_files(sandbox, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("host")
    sandbox.files.write("/tmp/inside", "inside")
    sandbox.commands.run(f"ln -s /tmp/inside near; ln -s {canary} far")
    assert sandbox.files.read("near") == "inside"
    for path in (str(canary), f"../../..{canary}", "far"):
        with pytest.raises(e2b.FileNotFoundException):
            sandbox.files.read(path)
    sandbox.files.write(str(canary), "inside")
    assert canary.read_text() == "host"


def test_odd_names_and_times_are_listed(sandbox):
    sandbox.commands.run(r"mkdir d; cd d; touch -d 2400-01-01 $'\xff\n'; mkfifo p; mkdir -m 0 z")
    assert [each.name for each in sandbox.files.list("d", depth=3)] == ["z", "\ufffd\n"]


def changes(handle):
    return [(event.type.value, event.name) for event in handle.get_new_events()]


def test_a_watcher_has_all_that_was_done_before_it_is_asked(sandbox):
    sandbox.files.make_dir("w/sub")
    handle = sandbox.files.watch_dir("w")
    sandbox.commands.run("cd w; echo >a; chmod 600 a; mv a b; rm b; echo >sub/unseen")
    kinds = ["create", "write", "chmod", "rename", "create", "remove"]
    assert changes(handle) == list(zip(kinds, "aaaabb", strict=True))
    assert changes(handle) == []
    handle.stop()
    with pytest.raises(e2b.NotFoundException):
        handle.stop()


def test_a_recursive_watcher_follows_new_and_moved_folders(sandbox):
    sandbox.files.make_dir("w")
    handle = sandbox.files.watch_dir("w", recursive=True, include_entry=True)
    sandbox.files.write("w/x/y/f", "1")
    assert ("create", "x/y/f") in changes(handle)
    sandbox.files.rename("w/x", "w/z")
    assert changes(handle) == [("rename", "x"), ("create", "z")]
    sandbox.files.write("w/z/y/f", "123")
    last = handle.get_new_events()[-1]
    assert (last.type.value, last.name, last.entry.size) == ("write", "z/y/f", 3)


def test_a_signed_url_serves_one_path_in_one_way_for_a_while(sandbox):
    up, down = sandbox.upload_url("a b", use_signature_expiration=60), sandbox.download_url("a b")
    assert httpx.post(up, files={"file": ("other", b"<script>")}).status_code == 200
    assert not sandbox.files.exists("other")
    got = httpx.get(down)
    assert (got.content, got.headers["content-type"]) == (b"<script>", "application/octet-stream")
    expired = sandbox.download_url("a b", use_signature_expiration=-5)
    assert "expired" in httpx.get(expired).text
    wrong = [up, expired, expired + "0", down.replace("a%20b", "c"), down.split("&")[0]]
    assert [httpx.get(url).status_code for url in wrong] == [401] * 5
    assert httpx.post(down, content=b"x").status_code == 401
    sandbox.kill()
    assert httpx.get(down).status_code == 401


def test_the_async_sdk_moves_and_watches_files(server):
    async def main():
        async with await e2b.AsyncSandbox.create() as sandbox:
            files, events = sandbox.files, asyncio.Queue()
            await files.make_dir("w/sub")
            handle = await files.watch_dir("w", events.put_nowait, recursive=True)
            await files.write("w/sub/a", io.BytesIO(DATA), gzip=True)
            event = await asyncio.wait_for(events.get(), 10)
            assert (event.type.value, event.name) == ("create", "sub/a")
            await handle.stop()
            pieces = await files.read("w/sub/a", format="stream")
            assert b"".join([piece async for piece in pieces]) == DATA
            with pytest.raises(e2b.FileNotFoundException):
                await files.watch_dir("missing", print)

    asyncio.run(main())
