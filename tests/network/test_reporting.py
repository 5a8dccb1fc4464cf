"""Saying what was blocked, asking about it, and letting the host in."""

import asyncio
import contextlib
import errno
import socket
import socketserver
import threading
import time
import urllib.request

import pytest

import ringfence
from ringfence import PolicyError, Sandbox, aio

pytestmark = pytest.mark.usefixtures("backend")

NAME = "a.example.com"
PINS = {NAME: "127.0.0.1"}
TALK = "import socket; s = socket.create_connection(({!r}, {})); s.send(b'hi\\n'); print(s.recv(9))"


@pytest.fixture
def port():
    class Echo(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(self.request.recv(9))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.mark.parametrize("allowed", [[], ["other.example.com"]], ids=["no network", "an allowlist"])
def test_a_refused_name_is_an_event_and_a_denial_with_its_fix(allowed):
    events, code = [], f"import socket; socket.gethostbyname({NAME!r})"
    assert ringfence.run_code(code, allow_hosts=[NAME], pin_hosts=PINS).ok
    result = ringfence.run_code(code, allow_hosts=allowed, on_event=events.append)
    [denial] = result.denials
    assert "gaierror" in result.stderr
    assert (denial.kind, denial.target, denial.allow) == ("network", NAME, ("allow_hosts", NAME))
    assert [(event.kind, event.data) for event in events] == [
        ("denial", denial.to_dict() | {"allow": denial.allow})
    ]


def test_a_port_that_no_rule_names_is_reported_and_its_fix_works(port):
    code = TALK.format(NAME, port)
    refused = ringfence.run_code(code, allow_hosts=[NAME], pin_hosts=PINS)
    assert "ConnectionRefusedError" in refused.stderr
    field, value = refused.denials[0].allow
    assert ringfence.run_code(code, pin_hosts=PINS, **{field: [value]}).stdout == "b'hi\\n'\n"


def test_each_run_gets_its_own_denials():
    with Sandbox(allow_hosts=["other.example.com"]) as box:
        for _ in range(2):
            assert len(box.run(["getent", "ahostsv4", NAME]).denials) == 1
            assert box.run("true").denials == []


def fail(request):
    raise OSError("no terminal")


@pytest.mark.parametrize(("answer", "works"), [(True, True), (False, False), ("yes", False)])
def test_an_unlisted_host_is_asked_about_once_while_the_connection_waits(port, answer, works):
    asked = []
    fields = {"allow_hosts": [f"other.example.com:{port}"], "pin_hosts": PINS}
    with Sandbox(approve=lambda request: asked.append(request) or answer, **fields) as box:
        for _ in range(2):
            result = box.run_code(TALK.format(NAME, port))
            assert (result.ok, bool(result.denials)) == (works, not works)
    assert [(request.kind, request.target) for request in asked] == [("network", f"{NAME}:{port}")]


def test_a_failing_approver_means_no_and_a_denied_host_is_never_asked_about(port, capsys):
    fields = {"allow_hosts": [f"other.example.com:{port}"], "pin_hosts": PINS}
    code, asked = TALK.format(NAME, port), []
    assert ringfence.run_code(code, approve=lambda _: True, **fields).ok
    assert "ConnectionResetError" in ringfence.run_code(code, approve=fail, **fields).stderr
    assert "no terminal" in capsys.readouterr().err
    result = ringfence.run_code(code, approve=asked.append, deny_hosts=[NAME], **fields)
    assert "deny_hosts" in result.denials[0].fix and asked == []


def test_an_async_approver_runs_on_the_callers_loop(port):
    async def main():
        loop = asyncio.get_running_loop()

        async def approve(request):
            return asyncio.get_running_loop() is loop

        fields = {"allow_hosts": [f"other.example.com:{port}"], "pin_hosts": PINS}
        assert (await aio.run_code(TALK.format(NAME, port), approve=approve, **fields)).ok

    asyncio.run(main())


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", "::1"])
def test_expose_works_before_anything_listens_and_ends_with_the_sandbox(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with Sandbox() as box:
        host, port = box.expose(8000)
        assert host == "127.0.0.1" and box.expose(8000) == (host, port)
        with socket.create_connection((host, port)) as early:
            assert early.recv(1) == b""
        box.run("head -c 20M /dev/urandom > big")
        next(box.spawn(f"python -m http.server -b {address} 8000").output())
        assert direct.open(f"http://{host}:{port}/big").read() == box.files.read("big")
        with pytest.raises(PolicyError, match="host_port"):
            box.expose(9000, port)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, port))


@pytest.mark.once
def test_expose_delivers_an_answer_that_comes_before_the_request_has_been_read():
    server = """
import socket
listener = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
with listener.accept()[0] as connection:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.recv(1)
    connection.sendall(b"413")
"""

    def upload():
        with contextlib.suppress(OSError):
            client.sendall(bytes(32 << 20))

    with Sandbox() as box:
        next(box.spawn(["python", "-c", server]).output())
        with socket.create_connection(box.expose(8000), timeout=20) as client:
            uploader = threading.Thread(target=upload)
            uploader.start()
            try:
                assert client.recv(3) == b"413"
            finally:
                uploader.join()


@pytest.mark.once
def test_expose_rests_while_descriptors_are_out_and_then_goes_on(monkeypatch):
    tries = []

    def refuse(listener):
        tries.append(time.monotonic())
        raise OSError(errno.EMFILE, "Too many open files")

    with Sandbox() as box, monkeypatch.context() as patch:
        address = box.expose(8000)
        patch.setattr(socket.socket, "accept", refuse)
        with socket.create_connection(address, timeout=20) as client:
            while len(tries) < 3:
                time.sleep(0.01)
            patch.undo()
            assert client.recv(1) == b""  # It was carried in, where nothing listens.
    assert tries[2] - tries[0] > 0.05


def test_expose_carries_a_big_upload_and_its_half_close():
    server = "import socket; l = socket.create_server(('', 7)); print(); c = l.accept()[0]; c.send(b'%d' % len(c.makefile('rb').read()))"
    with Sandbox() as box:
        next(box.spawn(["python", "-c", server.replace("7", "7000")]).output())
        with socket.create_connection(box.expose(7000)) as client:
            client.sendall(bytes(20 << 20))
            client.shutdown(socket.SHUT_WR)
            assert client.makefile("rb").read() == b"%d" % (20 << 20)


def test_explain_names_refused_paths_and_each_fix_works(tmp_path):
    (tmp_path / "in").write_text("canary")
    (tmp_path / "out").mkdir()
    command = f"cat {tmp_path}/in {tmp_path}/absent; echo a > {tmp_path}/out/new; touch mine"
    assert ringfence.run(command).denials == []
    denials = [d for d in ringfence.run(command, explain=True).denials if str(tmp_path) in d.target]
    assert [d.allow for d in denials] == [("read", f"{tmp_path}/in"), ("write", f"{tmp_path}/out")]
    fixed = ringfence.run(
        command, explain=True, **{field: [value] for field, value in (d.allow for d in denials)}
    )
    assert fixed.stdout == "canary" and (tmp_path / "out/new").exists()


def test_explain_names_refused_system_calls_and_still_refuses_them():
    code = "import ctypes, os; print(ctypes.CDLL(None).unshare(0x10000000)); open('f', 'w'); os.chmod('f', 0o4755)"
    result = ringfence.run_code(code, explain=True)
    assert result.stdout == "-1\n" and "PermissionError" in result.stderr
    assert [d.target for d in result.denials if d.kind == "syscall"] == ["unshare"]


def test_explain_says_when_hide_is_the_cause(tmp_path):
    (tmp_path / ".env").touch()
    with Sandbox(workspace=tmp_path, hide=[".env"], explain=True) as box:
        for result in (box.run("cat .env"), box.shell("cat .env"), box.run_cell("open('.env')")):
            assert [d.fix for d in result.denials if d.target.endswith(".env")] == [
                "remove what matches it from hide"
            ]


def test_a_declared_secret_is_masked_wherever_it_comes_out(tmp_path):
    value = "canary-0123456789"
    (tmp_path / "f").write_text(value)
    assert ringfence.run("cat f", workspace=tmp_path).stdout == value
    said = []
    secrets = {"KEY": ringfence.Secret([NAME], value)}
    with Sandbox(workspace=tmp_path, secrets=secrets, on_event=said.append) as box:
        slowly = "head -c 5 f; sleep 0.1; tail -c +6 f; echo; base64 f >&2; getent ahostsv4 $(cat f).example.com"
        said.append(box.run(slowly, on_output=lambda _, text: said.append(text)).to_dict())
        said.append(box.shell("cat f").stdout)
        said.append(box.run_cell("x = open('f').read(); display(x); x").to_dict())
        said.append(box.run_cell("raise OSError(x)").to_dict())
        said.append("".join(box.spawn("cat f").output()))
        said.append(box.policy)
    assert (
        value not in str(said) and "Y2FuYXJ5" not in str(said) and str(said).count("REDACTED") >= 9
    )
