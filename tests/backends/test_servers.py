"""A server inside is for the sandbox and `expose`: not for the host's users or other sandboxes."""

import contextlib
import errno
import os
import socket
import subprocess
import sys
import textwrap

import pytest

from ringfence import Sandbox

pytestmark = pytest.mark.usefixtures("backend")
on_the_hosts_loopback = pytest.mark.only("landlock")

SERVE = "import socket; s = socket.create_server(('0.0.0.0', 0)); print(*s.getsockname())"


def said(box, code):
    result = box.run_cell(textwrap.dedent(code))
    assert result.ok, result.error
    return result.stdout.split()


def stranger_connects(family, address):
    """As another user where the tests can be one. The kernel asks the same of our own."""
    code = f"""
        import os, socket
        if not os.geteuid():
            os.setuid(54321)
        client = socket.socket({int(family)})
        client.settimeout(0.3)
        print(client.connect_ex({address!r}))
    """
    output = subprocess.check_output([sys.executable, "-Sc", textwrap.dedent(code)], timeout=30)
    return int(output) == 0


@on_the_hosts_loopback
def test_a_stranger_reaches_no_tcp_server_even_if_it_tries_to_let_them_in():
    with socket.create_server(("127.64.0.0", 0)) as control:
        assert stranger_connects(socket.AF_INET, control.getsockname())
    with Sandbox() as box, Sandbox() as other:
        host, port = said(box, SERVE)
        address = host, int(port)
        assert not stranger_connects(socket.AF_INET, address)
        code = f"import socket; print(socket.socket().connect_ex({address}))"
        assert said(other, code) == [str(errno.ECONNREFUSED)]
        code = """
            import contextlib, struct
            no_key = struct.pack("=H126xBBHi80x", socket.AF_INET, 1, 0, 0, 0)
            for option in ((6, 14, no_key), (6, 32, no_key), (1, 44, 0), (1, 27, 0)):
                with contextlib.suppress(OSError):
                    s.setsockopt(*option)
        """
        said(box, code)
        assert not stranger_connects(socket.AF_INET, address)
        assert said(box, "import select; print(select.select([s], [], [], 0)[0])") == ["[]"]
        with socket.create_connection(box.expose(int(port)), timeout=10) as client:
            said(box, "s.accept()[0].sendall(b'hello')")
            assert client.recv(9) == b"hello"


def test_its_own_clients_find_a_server_as_usual():
    code = """
        import errno, select, socket
        server = socket.create_server(("127.0.0.1", 0), backlog=1)
        server.setblocking(False)
        address = "127.0.0.1", server.getsockname()[1]
        clients = [socket.socket() for _ in range(4)]
        for client in clients:
            client.setblocking(False)
            print(client.connect_ex(address) in (0, errno.EINPROGRESS))
        with select.epoll() as poll:
            poll.register(server, select.EPOLLIN)
            assert poll.poll(20)
        served, peer = server.accept()
        print(peer == clients[0].getsockname() == served.getpeername(), peer[0])
        server.close()
        again = socket.socket()
        print(errno.errorcode[again.connect_ex(address)])
        server = socket.create_server(address)
        socket.create_connection(address)
    """
    with Sandbox() as box:
        assert said(box, code) == ["True"] * 5 + ["127.0.0.1", "ECONNREFUSED"]


def test_an_abstract_name_works_inside_and_goes_with_its_socket():
    code = """
        import errno, socket
        def serve():
            server = socket.socket(socket.AF_UNIX)
            server.bind("\\0name")
            server.listen()
            return server
        def call(address):
            print(errno.errorcode.get(socket.socket(socket.AF_UNIX).connect_ex(address), "ok"))
        call("\\0name")
        with serve() as server:
            call("\\0name")
            call(server.getsockname())
            try:
                serve()
            except OSError as error:
                print(errno.errorcode[error.errno])
        call("\\0name")
        with serve():
            call("\\0name")
    """
    with Sandbox() as box:
        assert said(box, code) == ["ECONNREFUSED", "ok", "ok", "EADDRINUSE", "ECONNREFUSED", "ok"]


@on_the_hosts_loopback
def test_no_server_inside_has_an_abstract_name_on_the_host():
    code = """
        import contextlib, os, socket
        named, unnamed, automatic = (socket.socket(socket.AF_UNIX) for _ in range(3))
        named.bind("\\0name")
        unnamed.bind("")
        automatic.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        automatic.connect_ex("\\0name")
        for server in (named, unnamed, automatic):
            with contextlib.suppress(OSError):
                server.listen()
                print(os.fstat(server.fileno()).st_ino)
    """
    with Sandbox() as box:
        inodes = said(box, code)
        names = set()
        for _ in range(
            3
        ):  # The table is the whole machine's, and a reading can miss or repeat a row.
            with open("/proc/net/unix", errors="replace") as table:
                names |= {row[7] for row in map(str.split, table) if row[7:] and row[6] in inodes}
        assert len(names) == 2
        for name in names:
            assert not stranger_connects(socket.AF_UNIX, "\0" + name[1:])
            assert os.geteuid() or not stranger_connects(socket.AF_UNIX, name)


@pytest.mark.once
@pytest.mark.parametrize("filters", [True, False], ids=["filter", "md5"])
def test_each_kind_of_key_lets_in_only_its_holder(monkeypatch, filters):
    from ringfence.guest.supervisor import loopback

    monkeypatch.setattr(loopback, "_can_filter", lambda: filters)
    key, others = loopback.TcpKey(), loopback.TcpKey()
    with contextlib.ExitStack() as stack:
        server, own, other = (stack.enter_context(socket.socket()) for _ in range(3))
        try:
            key.require(server.fileno())
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOPROTOOPT):
                raise
            pytest.skip("this kernel doesn't offer that kind to this user")
        server.bind(("127.0.0.1", 0))
        server.listen()
        key.present(own.fileno())
        own.settimeout(10)
        own.connect(server.getsockname())
        stack.enter_context(server.accept()[0]).sendall(b"hello")
        assert own.recv(9) == b"hello"
        others.present(other.fileno())
        other.settimeout(0.3)
        assert other.connect_ex(server.getsockname())
        assert not stranger_connects(socket.AF_INET, server.getsockname())
