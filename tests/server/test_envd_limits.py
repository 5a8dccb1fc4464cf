"""Bad input and greedy clients, sent as plain HTTP."""

import contextlib
import gzip
import http.client
import json
import re
import select
from pathlib import Path

import pytest
import serving
from leftovers import eventually

serving.require("e2b", "starlette", "python_multipart")
import e2b  # noqa: E402

from ringfence.server.e2b import instance  # noqa: E402
from ringfence.server.e2b.envd import framing  # noqa: E402

SERVER_FLAGS = ("--disk", "8MiB", "--processes", "12", "--output", "none")
UNARY, STREAM = {"Content-Type": "application/json"}, {"Content-Type": "application/connect+json"}
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
GZIP = {"Content-Encoding": "gzip"}
START, STAT, FILE = "/process.Process/Start", "/filesystem.Filesystem/Stat", "/files?path=kept"
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\nnew\r\n'


@pytest.fixture
def ask(server, sandbox):
    """Sends a request, and gives its connection."""
    with contextlib.ExitStack() as stack:

        def send(path, body=None, headers=None):
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=20)
            stack.callback(connection.close)
            ours = {
                "E2b-Sandbox-Id": sandbox.sandbox_id,
                "X-Access-Token": sandbox._envd_access_token,
            }
            connection.request(
                "GET" if body is None else "POST", path, body, ours | (headers or {})
            )
            return connection

        yield send


def framed(message):
    return framing.frame(json.dumps(message).encode())


def shell(line):
    return framed({"process": {"cmd": "/bin/sh", "args": ["-c", line]}})


def message(response):
    return json.loads(response.read(framing.HEADER.unpack(response.read(5))[1]))


def memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10


def test_each_bad_request_gets_its_status_and_replaces_nothing(ask, sandbox):
    sandbox.files.write("kept", "old")
    assert ask(STAT, b'{"path": "kept"}', UNARY).getresponse().status == 200
    huge = {"Content-Length": str(1 << 40)}
    for number, (status, *request) in enumerate(
        [
            (400, STAT, b"{", UNARY),
            (400, STAT, b'{"path": []}', UNARY),
            (400, STAT, b'{"path": "\xff"}', UNARY),
            (400, STAT, b'{"x":' + b"[" * 50_000, UNARY),
            (400, STAT, b"{}", UNARY | {"Authorization": "Basic !"}),
            (413, STAT, b"", UNARY | huge),
            (415, STAT, b"", {"Content-Type": "application/proto"}),
            (415, STAT, gzip.compress(b"{}"), UNARY | GZIP),
            (400, START, b"", STREAM),
            (400, START, shell("true")[:-1], STREAM),
            (400, START, shell("true") * 2, STREAM),
            (400, START, framing.frame(b"{"), STREAM),
            (400, START, framing.frame(b"{}", framing.COMPRESSED), STREAM),
            (400, START, shell("true"), STREAM | {"Connect-Timeout-Ms": "-1"}),
            (413, START, b"\0\xff\xff\xff\xff", STREAM),
            (413, FILE, b"", huge),
            (415, FILE, b"new", {"Content-Encoding": "br"}),
            (400, FILE, b"new", GZIP),
            (400, FILE, gzip.compress(b"new")[:-4], GZIP),
            (400, FILE, gzip.compress(b"new") + b"more", GZIP),
            (400, FILE, b"new", FORM),
            (400, FILE, PART, FORM),
            (400, FILE, PART * 2 + b"--b--\r\n", FORM),
            (400, FILE, b"--b\r\nX: " + b"x" * 50_000, FORM),
            (400, FILE, b"new", {"X-Metadata-A": "x" * 3000}),
            (400, "/files", b"new", {}),
            (401, FILE, b"new", {"X-Access-Token": ""}),
            (502, FILE, b"new", {"X-Access-Token": "wrong"}),
        ]
    ):
        response = ask(*request).getresponse()
        assert (number, response.status) == (number, status)
        assert json.load(response)["message"]
    assert sandbox.files.read("kept") == "old"


def test_a_damaged_input_stream_is_refused(ask):
    for body in (b"\x07junk", framed({"data": {"input": {"stdin": "eA=="}}})):
        response = ask("/process.Process/StreamInput", body, STREAM).getresponse()
        assert message(response)["error"]["code"] == "invalid_argument"


def test_what_does_not_fit_replaces_nothing(ask, sandbox, server):
    sandbox.files.write("kept", "old")
    sandbox.files.write("first", bytes(5 << 20), gzip=True)
    with pytest.raises(e2b.NotEnoughSpaceException, match="disk"):
        sandbox.files.write("kept", bytes(5 << 20))
    with pytest.raises(e2b.NotEnoughSpaceException, match="disk"):
        sandbox.files.write("kept", bytes(20 << 20))
    before = memory(server)
    assert ask(FILE, gzip.compress(bytes(64 << 20)), GZIP).getresponse().status == 507
    assert memory(server) - before < 24 << 20
    assert sandbox.files.read("kept") == "old"


def test_an_upload_whose_client_vanishes_replaces_nothing_and_frees_its_slot(ask, sandbox, server):
    sandbox.files.write("kept", "old")
    for _ in range(instance.MAX_TRANSFERS + 1):
        ask(FILE, b"new", {"Content-Length": "100"}).close()
    assert sandbox.files.read("kept") == "old"
    assert "Traceback" not in server.log.read_text()


def test_a_slow_client_holds_up_its_command_alone_until_it_vanishes(ask, sandbox, server):
    sandbox.commands.run("true")
    before = memory(server)
    slow = ask(START, shell("head -c 100000000 /dev/zero; touch done"), STREAM)
    response = slow.getresponse()
    assert "start" in message(response)["event"]
    assert sandbox.commands.run("sleep 0.7; ls").stdout == ""
    assert memory(server) - before < 40 << 20
    response.close()
    slow.close()
    assert eventually(lambda: sandbox.files.exists("done"))


def test_a_download_that_is_left_ends_its_job(ask, sandbox):
    def processes():
        return int(sandbox.commands.run("set -- /proc/[0-9]*; echo $#").stdout)

    sandbox.files.write("big", bytes(7 << 20), gzip=True)
    before = processes()
    connection = ask("/files?path=big")
    with connection.getresponse() as response:
        assert response.read(1) == b"\0"
    connection.close()
    assert eventually(lambda: processes() == before)


def test_a_quiet_stream_gets_keep_alives_and_ends_at_its_time_limit(ask):
    headers = STREAM | {"Keepalive-Ping-Interval": "1", "Connect-Timeout-Ms": "1900"}
    response = ask(START, shell("sleep 20"), headers).getresponse()
    assert "start" in message(response)["event"]
    assert message(response) == {"event": {"keepalive": {}}}
    assert message(response)["error"]["code"] == "deadline_exceeded"


def test_too_many_commands_are_refused_until_one_ends(sandbox):
    handles = [sandbox.commands.run("exec sleep 20", background=True) for _ in range(12)]
    with pytest.raises(e2b.RateLimitException, match="at most 12 commands"):
        sandbox.commands.run("true")
    assert handles[0].kill()
    assert sandbox.commands.run("echo room").stdout == "room\n"


def test_too_many_streams_are_refused_until_one_client_vanishes(ask, sandbox):
    handle = sandbox.commands.run("sleep 20", background=True)
    request = "/process.Process/Connect", framed({"process": {"pid": handle.pid}}), STREAM
    others = [ask(*request) for _ in range(instance.MAX_STREAMS - 1)]
    responses = [each.getresponse() for each in others]
    assert {response.status for response in responses} == {200}
    refused = ask(*request).getresponse()
    assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
    with e2b.Sandbox.create() as neighbour:
        assert neighbour.commands.run("echo fine").stdout == "fine\n"
    others[0].close()
    assert eventually(lambda: ask(*request).getresponse().status == 200)
    assert handle.kill()


def test_too_many_watches_are_refused_until_one_ends(ask, sandbox):
    running = sandbox.commands.run("sleep 20", background=True)
    streaming = ask("/filesystem.Filesystem/WatchDir", framed({"path": "."}), STREAM)
    assert message(streaming.getresponse()) == {"start": {}}
    for _ in range(instance.MAX_WATCHES - 1):
        sandbox.files.watch_dir(".")
    with pytest.raises(e2b.RateLimitException, match="watches"):
        sandbox.files.watch_dir(".")
    streaming.close()
    create = "/filesystem.Filesystem/CreateWatcher", b"{}", UNARY
    assert eventually(lambda: ask(*create).getresponse().status == 200)
    assert running.kill()


def test_input_that_is_never_read_is_refused_and_the_command_can_be_killed(ask, sandbox):
    handle = sandbox.commands.run("sleep 20", background=True, stdin=True)

    def send(size):
        given = {"process": {"pid": handle.pid}, "input": {"stdin": "A" * size}}
        return ask("/process.Process/SendInput", json.dumps(given), UNARY)

    waiting = [send(7 << 20) for _ in range(7)]  # 5.25 MiB each
    (refused,), _, _ = select.select([each.sock for each in waiting], [], [], 20)
    assert refused.recv(12) == b"HTTP/1.1 429"
    assert handle.kill()


def test_the_operators_rules_and_limits_hold():
    flags = "--output", "1KiB", "--allow-commands", "seq"
    with serving.serve(*flags) as server, e2b.Sandbox.create(**server.options) as sandbox:
        assert sandbox.commands.run("seq 1").stdout == "1\n"
        with pytest.raises(e2b.SandboxException, match="allow_commands"):
            sandbox.commands.run("id")
        with pytest.raises(e2b.CommandExitException) as ended:
            sandbox.commands.run("seq 100000", timeout=0)
        assert "output" in ended.value.error


@pytest.mark.timing
def test_the_operators_timeout_holds_for_a_client_that_asks_for_none():
    flags = "--timeout", "0.5"
    with serving.serve(*flags) as server, e2b.Sandbox.create(**server.options) as sandbox:
        with pytest.raises(e2b.CommandExitException) as ended:
            sandbox.commands.run("sleep 20", timeout=0)
        assert "timeout" in ended.value.error
