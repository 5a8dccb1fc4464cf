"""The file server, asked what no honest kernel would ask. test_standin.py has an honest one."""

import errno
import os
import socket
import struct

import leftovers
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringfence.backends.vm.firecracker import ninep

OPEN, CREATE, MKNOD, SETATTR, UNLINK = 12, 14, 18, 26, 76
ATTACH, WALK, READ, WRITE, CLUNK = 104, 110, 116, 118, 120


def text(name):
    return struct.pack("<H", len(name)) + name


class Client:
    def __init__(self, folder, writable):
        self.share = ninep.Share(str(folder), writable)
        self.ask(ATTACH, "I", 0)

    def ask(self, kind, form, *numbers, then=b""):
        answer, body = self.share.answer(kind, struct.pack(f"<{form}", *numbers) + then)
        if answer != kind + 1:
            raise OSError(*struct.unpack("<I", body), "refused")
        return body

    def walk(self, *names, fid=1):
        self.ask(WALK, "IIH", 0, fid, len(names), then=b"".join(map(text, names)))

    def read(self, fid=1):
        self.ask(OPEN, "II", fid, os.O_RDONLY)
        return self.ask(READ, "IQI", fid, 0, 100)[4:]

    def create(self, name, mode=0o644):
        self.walk()
        self.ask(CREATE, "I", 1, then=text(name) + struct.pack("<III", os.O_WRONLY, mode, 0))


@pytest.fixture
def view(tmp_path):
    (tmp_path / "canary").write_text("secret")
    (view := tmp_path / "view").mkdir()
    (view / "folder").mkdir()
    (view / "folder/canary").write_text("shown")
    (view / "up").symlink_to(tmp_path)
    (view / "link").symlink_to(tmp_path / "canary")
    os.mkfifo(view / "pipe")
    before = (tmp_path / "canary").stat()
    yield view
    assert sorted(os.listdir(tmp_path)) == ["canary", "view"]
    assert (tmp_path / "canary").stat().st_ctime_ns == before.st_ctime_ns


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("path", ["..|canary", "../canary", "up|canary", "link", "pipe"])
def test_only_plain_files_beneath_the_folder_are_read(view, path, writable):
    client = Client(view, writable)
    client.walk(b"folder", b"canary")
    assert client.read() == b"shown"
    with pytest.raises(OSError, match="refused"):
        client.walk(*path.encode().split(b"|"))
        client.read()


def test_a_folder_that_becomes_a_link_leads_nowhere(view):
    client = Client(view, writable=False)
    client.walk(b"folder", b"canary")
    (view / "folder").rename(view / "old")
    (view / "up").rename(view / "folder")
    with pytest.raises(NotADirectoryError):
        client.read()


def test_nothing_is_changed_through_a_link(view):
    client = Client(view, writable=True)
    with pytest.raises(OSError, match="refused"):
        client.create(b"link")
    client.walk(b"link")
    for valid in (0x1, 0x8, 0x20):  # mode, size, time: the fixture looks at the canary
        client.share.answer(SETATTR, struct.pack("<5I5Q", 1, valid, 0o777, *[0] * 7))


def test_no_device_and_no_setuid_file_is_made(view):
    client = Client(view, writable=True)
    client.create(b"new", 0o6700)
    assert (view / "new").stat().st_mode & 0o7777 == 0o700
    client.ask(SETATTR, "5I5Q", 1, 1, 0o6750, *[0] * 7)
    assert (view / "new").stat().st_mode & 0o7777 == 0o750
    with pytest.raises(PermissionError):
        client.ask(MKNOD, "I", 0, then=text(b"null") + struct.pack("<4I", 0o20666, 1, 3, 0))


def test_a_read_only_share_changes_nothing(view):
    client = Client(view, writable=False)
    client.walk(b"folder", b"canary", fid=2)
    for action in (
        lambda: client.create(b"new"),
        lambda: client.ask(OPEN, "II", 2, os.O_WRONLY),
        lambda: client.ask(OPEN, "II", 2, os.O_TRUNC),
        lambda: client.ask(UNLINK, "I", 0, then=text(b"link") + bytes(4)),
    ):
        with pytest.raises(OSError, match=f"Errno {errno.EROFS}"):
            action()


def test_a_file_that_is_open_outlives_its_name_and_no_descriptor_outlives_its_fid(view):
    client = Client(view, writable=True)
    before = leftovers.descriptors()
    client.create(b"new")
    client.ask(UNLINK, "I", 0, then=text(b"new") + bytes(4))
    assert client.ask(WRITE, "IQI", 1, 0, 2, then=b"hi") == struct.pack("<I", 2)
    client.ask(CLUNK, "I", 1)
    assert leftovers.descriptors() - before == set()


@pytest.mark.parametrize("size", [0, ninep.MAX_MESSAGE + 1])
def test_a_message_of_an_impossible_size_ends_the_connection(view, size):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(struct.pack("<IBH", size, CLUNK, 0))
        ninep.Share(str(view), writable=False).serve(theirs.fileno())


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([*ninep._REQUESTS, 0, 255]), st.binary(max_size=60))
def test_any_request_is_answered(view, kind, body):
    share = Client(view, writable=True).share
    assert share.answer(kind, bytes(4) + body)[0] in (kind + 1, 7)
    os.chmod(view, 0o700)
    for fid in share._fids.values():
        fid.close()
    os.close(share._root)
