"""The host's unix sockets and FIFOs open only when named, and the sandbox's own keep working."""

import contextlib
import os
import socket
import textwrap

import pytest

import ringfence
from ringfence import Sandbox, SandboxError, Unavailable
from ringfence.backends.blueprint import PlanCache
from ringfence.backends.selection import load
from ringfence.linux import landlock
from ringfence.plan import file_guard

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("native", "landlock", "bubblewrap", "firejail"),
]
supervised = pytest.mark.only("native", "landlock", "bubblewrap")

PRELUDE = """
import array, contextlib, ctypes, errno, os, socket, struct, threading, time
def unix(kind=socket.SOCK_STREAM):
    return socket.socket(socket.AF_UNIX, kind)
def connected_datagram(path):
    client = unix(socket.SOCK_DGRAM)
    client.connect(path)
    client.send(b"x")
def attempts(folder):
    for name, action in {
        "connect": lambda: unix().connect(f"{folder}/stream"),
        "send": lambda: connected_datagram(f"{folder}/datagram"),
        "sendto": lambda: unix(socket.SOCK_DGRAM).sendto(b"x", f"{folder}/datagram"),
        "sendmsg": lambda: unix(socket.SOCK_DGRAM).sendmsg([b"x"], [], 0, f"{folder}/datagram"),
        "read": lambda: os.read(os.open(f"{folder}/fifo", os.O_RDONLY | os.O_NONBLOCK), 1),
        "write": lambda: os.write(os.open(f"{folder}/fifo", os.O_WRONLY | os.O_NONBLOCK), b"x"),
    }.items():
        with contextlib.suppress(OSError):
            action() != b"" and print(name)
"""
NAMES = ("stream", "datagram", "fifo")


@pytest.fixture(params=[5, None], ids=["ABI 5", "newest"])
def abi(request, monkeypatch, backend):
    """The real kernel, asked for no more than an older one has."""
    version = min(request.param or 99, landlock.abi())
    monkeypatch.setattr(landlock, "abi", lambda: version)
    monkeypatch.setattr(load(backend), "plan_cache", PlanCache())
    return version


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("f")  # A socket's path has to be short.


class Host(contextlib.ExitStack):
    """A stream socket, a datagram socket, and a FIFO with a canary in it."""

    def __init__(self, folder):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.stream = self.enter_context(socket.socket(socket.AF_UNIX))
        self.datagram = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.stream.bind(str(folder / "stream"))
        self.stream.listen()
        self.datagram.bind(str(folder / "datagram"))
        os.mkfifo(folder / "fifo")
        self.fifo = os.open(folder / "fifo", os.O_RDWR | os.O_NONBLOCK)
        self.callback(os.close, self.fifo)
        os.write(self.fifo, b"canary")

    def assert_untouched(self):
        assert os.read(self.fifo, 99) == b"canary"
        self.stream.setblocking(False)
        for take in (self.stream.accept, lambda: self.datagram.recv(9, socket.MSG_DONTWAIT)):
            with pytest.raises(BlockingIOError):
                take()


def said(code, box=ringfence, **policy):
    return box.run_code(PRELUDE + textwrap.dedent(code), **policy).check().stdout.split()


def has_datagrams(backend, abi):
    return backend != "landlock" or abi >= landlock.FIRST_WITH_CONNECT


def test_each_opens_when_it_is_named(abi, folder, backend):
    with Host(folder):
        named = [folder / name for name in NAMES]
        datagrams = ["send", "sendto", "sendmsg"] * has_datagrams(backend, abi)
        for around in ([], [folder]):
            opened = said(f"attempts('{folder}')", write=named, read=around)
            assert opened == ["connect", *datagrams, "read", "write"]


@supervised
def test_a_fifo_that_is_named_for_reading_takes_no_writes(folder):
    with Host(folder):
        assert said(f"attempts('{folder}')", read=[folder / "fifo"]) == ["read"]


@pytest.mark.parametrize("grant", ["read", "write", "overlay", "read in the home folder"])
def test_none_opens_by_its_folder(abi, folder, grant, monkeypatch):
    if "home" in grant:
        monkeypatch.setenv("HOME", str(folder))
        (folder := folder / "d").mkdir()
    policy = {"workspace": folder} if grant == "overlay" else {grant.split()[0]: [folder]}
    with Host(folder / "deep") as host:
        opened = said(f"attempts('{folder}/deep')", **policy)
        # In an overlay, a FIFO is the sandbox's own, with nothing behind it.
        assert opened == [] or (grant, opened) == ("overlay", ["write"])
        host.assert_untouched()


@supervised
@pytest.mark.parametrize("mode", ["read", "write"])
def test_nor_does_one_that_the_host_makes_later(abi, folder, mode):
    with Sandbox(workspace=folder, workspace_mode=mode) as box:
        if mode == "write":  # The host's may get the inode numbers of these.
            said("os.mkfifo('p'); unix().bind('s'); os.unlink('p'); os.unlink('s')", box)
        with Host(folder) as host:
            assert said("attempts('.')", box) == []
            host.assert_untouched()


def test_the_host_may_remove_one_but_no_new_one_in_its_place_opens(folder):
    with Host(folder), Sandbox(read=[folder]) as box:
        for name in NAMES:
            (folder / name).unlink()
        assert box.run("echo alive").stdout == "alive\n"
        with Host(folder) as host:
            try:
                assert said(f"attempts('{folder}')", box) == []
            except SandboxError as error:  # With no supervisor, the sandbox is ended.
                assert "was replaced on the host" in str(error)
            host.assert_untouched()


@pytest.mark.only("firejail")
def test_more_than_can_be_masked_are_refused(folder, monkeypatch):
    monkeypatch.setattr(file_guard, "MAX_MASKED", 1)
    os.mkfifo(folder / "one")
    ringfence.run("true", read=[folder]).check()
    os.mkfifo(folder / "two")
    with pytest.raises(Unavailable, match="no more than 1 sockets and named pipes"):
        ringfence.run("true", read=[folder])


@supervised
def test_nor_by_another_name(abi, folder):
    code = """
        import shutil
        os.symlink(os.path.abspath("deep"), "/tmp/link")
        attempts("/tmp/link")
        os.mkdir("/tmp/fds")
        for name in os.listdir("deep"):
            os.symlink(f"/proc/self/fd/{os.open('deep/' + name, os.O_PATH)}", f"/tmp/fds/{name}")
        attempts("/tmp/fds")
        for place in ("moved", "/tmp/moved"):
            with contextlib.suppress(OSError):
                os.rename("deep", place)
                attempts(place)
                os.rename(place, "deep")
    """
    with Host(folder / "deep") as host:
        assert said(code, workspace=folder, workspace_mode="write") == []
        host.assert_untouched()


@supervised
def test_nor_by_changing_the_path_or_the_socket_during_the_call(abi, folder):
    code = f"""
        libc, end = ctypes.CDLL(None), time.monotonic() + 0.5
        name, (stream, _), datagram = ctypes.create_string_buffer(110), socket.socketpair(), unix(2)
        number, wanted = os.dup(stream.fileno()), b""
        def swap():
            while time.monotonic() < end:
                for path, each in ((b"/dev/null", stream), (wanted, datagram)):
                    name.value = b"\\1" + bytes(1) + path + bytes(1)
                    libc.dup2(each.fileno(), number)
        threading.Thread(target=swap).start()
        while time.monotonic() < end:
            wanted = b"{folder}/fifo"
            if (fd := libc.open(ctypes.byref(name, 2), os.O_RDWR | os.O_NONBLOCK)) >= 0:
                libc.write(fd, b"x", 1), libc.close(fd)
            wanted = b"{folder}/datagram"
            libc.sendto(number, b"x", 1, socket.MSG_DONTWAIT, name, 110)
            wanted = b"{folder}/stream"
            libc.connect(unix().fileno(), name, 110)
    """
    with Host(folder) as host:
        said(code, read=[folder])
        host.assert_untouched()


@pytest.mark.parametrize("place", [".", "/tmp"])
def test_the_sandboxs_own_keep_working(abi, folder, backend, place):
    code = f"""
        os.chdir("{place}")
        stream, datagram = unix(), unix(socket.SOCK_DGRAM)
        stream.bind("stream"), stream.listen(), datagram.bind("datagram"), os.mkfifo("fifo")
        os.write(os.open("fifo", os.O_RDWR), b"x")
        attempts(".")
    """
    datagrams = ["send", "sendto", "sendmsg"] * has_datagrams(backend, abi)
    opened = said(code, workspace=folder, workspace_mode="write")
    assert opened == ["connect", *datagrams, "read", "write"]


@pytest.mark.parametrize("mode", ["read", "write"])
def test_its_own_fifos_wait_only_for_the_other_end(folder, mode):
    line = "cd /tmp; " * (mode == "read") + "mkfifo a b; cat <a >b & exec 3>a 4<b; echo x >&3"
    line += "; read word <&4; echo $word"
    assert ringfence.run(line, workspace=folder, workspace_mode=mode, timeout=10).stdout == "x\n"


def test_threads_send_data_and_descriptors_as_usual(abi, folder):
    code = """
        one, other = socket.socketpair()
        data, (out, into) = os.urandom(1 << 21), os.pipe()
        def send():
            print(socket.send_fds(one, [data[:5], b"", data[5:]], [into]) == len(data))
            one.close()
        sender = threading.Thread(target=send)
        sender.start()
        got, (passed,), *_ = socket.recv_fds(other, 9, 1)
        got += other.makefile("rb").read()
        sender.join()
        os.write(passed, b"x")
        print(got == data, os.read(out, 1) == b"x")
        def call():
            server = socket.create_server(("127.0.0.1", 0))
            port = server.getsockname()[1]
            socket.create_connection(("127.0.0.1", port)).sendmsg([b"a", b"b"])
            print(server.accept()[0].recv(9) == b"ab")
            server.close()
            print(socket.socket().connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED)
        threading.Thread(target=call).start()
    """
    assert said(code, read=[folder]) == ["True"] * 5
