"""One server for most of these, whose operator has even allowed its own port."""

import asyncio
import contextlib
import gzip
import json
import os
import socket
import ssl
import subprocess
import sys

import leftovers
import pytest
import servers
from mcp_clients import KEYS, MODERN, User, failed, httpx2, ok, over_http, text, types

from ringfence.workspace import store

from mcp import MCPError  # isort: skip

pytestmark = pytest.mark.anyio

HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "raw", "version": "1"},
}
OPEN = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
MAX_CLIENTS = 8
both_eras = pytest.mark.parametrize("era", ["legacy", MODERN])
# On a busy machine any client may be idle for this long, so only the tests of idleness get it.
impatient = pytest.mark.parametrize("server", ["1.5s"], indirect=True)


@pytest.fixture(scope="module")
def neighbour():
    with servers.Web() as web:
        yield web


@pytest.fixture(scope="module")
def server(request, neighbour, state_home, tmp_path_factory):
    leftovers.require("openssl")
    pem = tmp_path_factory.mktemp("tls") / "both.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout - -out -"
    pem.write_bytes(subprocess.run(make.split(), capture_output=True, check=True).stdout)
    before = leftovers.snapshot(os.getpid(), state_home)
    port = servers.reserved_port()
    flags = ["--port", str(port), "--max-clients", str(MAX_CLIENTS), "--deny-patterns", "forbidden"]
    flags += ["--allow-hosts", f"host.example.com:{port},host.example.com:{neighbour.port}"]
    flags += [
        "--pin-hosts",
        "host.example.com=127.0.0.1",
        "--pin-hosts",
        "new.example.com=127.0.0.1",
    ]
    flags += ["--idle", getattr(request, "param", "30m")]
    with over_http(
        *flags, "--origin", "https://app.example.com", "--tls-cert", str(pem)
    ) as started:
        assert started.url.startswith("https://127.0.0.1:")
        yield started
    assert leftovers.settled(os.getpid(), state_home, before) == set()
    for summary in store.summaries(strict=False):  # Those of the clients that were still there.
        store.discard(summary)


@pytest.fixture(autouse=True)
def nothing_is_left():
    """The server outlives each test; its own fixture looks at what it leaves."""


@pytest.fixture
def http(server):
    headers = {
        "Authorization": f"Bearer {KEYS['bob']}",
        "Accept": "application/json, text/event-stream",
    }
    with httpx2.Client(
        headers=headers | {"Content-Type": "application/json"},
        timeout=60,
        trust_env=False,
        verify=False,
    ) as client:
        yield client


async def sleeps(server, count, seconds=10):
    seen = await asyncio.to_thread(
        leftovers.eventually, lambda: leftovers.count("sleep", server.process.pid), count, seconds
    )
    assert seen == count


async def test_code_runs_and_keeps_its_state_until_a_reset(server):
    async with server.client() as client:
        assert await ok(client, "run_cell", code="x = 41; print('hi'); x + 1") == "hi\n42"
        assert "ZeroDivisionError" in await failed(client, "run_cell", code="x / 0")
        await ok(client, "shell", command="mkdir sub; cd sub; export A=1")
        assert await ok(client, "run_cell", code="echo $A ${PWD##*/}", language="bash") == "1 sub"
        assert "status 3" in await failed(client, "shell", command="(exit 3)")
        said = await failed(client, "run_cell", code="b'x' * (600 << 20)")
        assert "raise `memory`" in said and "ask the user" in said and "restarted" in said
        await ok(client, "run_cell", code="x = 1")
        await ok(client, "reset")
        assert "NameError" in await failed(client, "run_cell", code="x")
        assert await ok(client, "show_changes") == "No changes."


async def test_long_output_keeps_its_head_and_tail_and_the_run_finishes(server):
    async with server.client() as client:
        said = await ok(
            client, "run_cell", code="print('first'); print('é' * 3_000_000); print('last')"
        )
        assert said.startswith("first\n") and "\nlast\n" in said and "characters cut" in said
        assert len(said) < 21_000


async def test_only_valid_pictures_that_fit_are_sent(server):
    code = r"""
class Picture:
    def __init__(self, data): self.data = data
    def _repr_png_(self): return self.data
start = b'\x89PNG\r\n\x1a\n'
open('a.png', 'wb').write(start)
for data in start, b'not a picture', start + bytes(2 << 20):
    display(Picture(data))
"""
    async with server.client() as client:
        result = await client.call_tool("run_cell", {"code": code})
        assert [block.type for block in result.content] == ["text", "image"], text(result)
        assert "left out: 2" in text(result)
        (image,) = (await client.call_tool("read_file", {"path": "a.png"})).content
        assert image.mime_type == "image/png"


async def test_files_and_their_errors(server):
    async with server.client() as client:
        await ok(client, "write_file", path="d/a.txt", content="one\r\ntwo\r\ntwo\r\n")
        edit = {"path": "d/a.txt", "old_text": "two", "new_text": "2"}
        assert "2 times" in await failed(client, "edit_file", **edit)
        await ok(client, "edit_file", **edit, replace_all=True)
        assert "is not in" in await failed(client, "edit_file", **edit)
        await ok(client, "edit_file", path="d/a.txt", old_text="one\n2", new_text="1\nb")
        assert await ok(client, "read_file", path="d/a.txt") == "1\r\nb\r\n2\r\n"
        assert (await ok(client, "read_file", path="d/a.txt", offset=2, limit=1)).startswith(
            "b\r\n[Lines 2 to 2 of 3"
        )
        await ok(
            client,
            "shell",
            command=r"mkdir d/e; ln -s a.txt d/l; printf '\0' > d/$'\xff\n'; mkfifo pipe; truncate -s 17M big",
        )
        assert await ok(client, "list_files", path="d") == "a.txt\t9B\ne/\nl@\n\\udcff\\n\t1B"
        assert "16MiB" in await failed(client, "read_file", path="big")
        await ok(client, "shell", command="rm big")
        assert "+++ b/d/a.txt" in await ok(client, "show_changes")
        assert "--write" in await failed(client, "write_file", path="/usr/a", content="")
        for path in "pipe", "d", "missing", "a\0b", "":
            await failed(client, "read_file", path=path)
        assert "takes code, language" in await failed(client, "run_cell", code="1", timeout=600)
        assert "python" in await failed(client, "run_cell", code="1", language="pyton")
        with pytest.raises(MCPError, match='did you mean "shell"'):
            await client.call_tool("shel", {})
    assert not (server.folder / "d").exists()


async def test_each_client_has_its_own_sandbox(server):
    async with contextlib.AsyncExitStack() as stack:
        kinds = [{}, {}, {"name": "n"}, {"name": "n", "key": "bob"}, {"mode": MODERN, "key": "bob"}]
        clients = [await stack.enter_async_context(server.client(**kind)) for kind in kinds]
        assert [client.protocol_version == MODERN for client in clients] == [
            False,
            False,
            True,
            True,
            True,
        ]
        line = "echo {0} >> /tmp/mine; cat /tmp/mine"
        said = await asyncio.gather(
            *(ok(c, "shell", command=line.format(f"client-{n}")) for n, c in enumerate(clients))
        )
        assert [each.count("client-") for each in said] == [1] * 5
        assert all(f"client-{number}" in each for number, each in enumerate(said))


@both_eras
async def test_a_cancelled_call_ends_its_run(server, era):
    async with server.client(mode=era) as client:
        call = asyncio.create_task(client.call_tool("shell", {"command": "kept=yes; sleep 30"}))
        await sleeps(server, 1)
        call.cancel()
        assert await asyncio.wait_for(ok(client, "shell", command="echo $kept"), 15) == "yes"
        await sleeps(server, 0)


async def test_calls_in_progress_are_limited(server):
    async with server.client() as client:
        calls = [
            asyncio.create_task(client.call_tool("shell", {"command": "sleep 30"}))
            for _ in range(33)
        ]
        with pytest.raises(MCPError, match="32 calls are in progress"):
            await next(asyncio.as_completed(calls))
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
    await sleeps(server, 0)


@both_eras
async def test_what_is_committed_is_what_was_approved(server, era):
    user, name = User(), f"{era}.txt"
    async with server.client(mode=era, elicitation_callback=user) as client:
        await ok(client, "reset")
        await ok(client, "write_file", path=name, content="```\x1b[2J\u202e\n")
        user.meanwhile = lambda: ok(client, "write_file", path=name, content="swapped\n")
        assert "changed after they were shown" in await failed(client, "commit")
        assert not (server.folder / name).exists()
        assert "\n+```\\x1b[2J\\u202e\n````" in user.asked[0]

        user.meanwhile = None
        await ok(client, "write_file", path="other.txt", content="")
        await ok(client, "commit", paths=[name])
        assert "other.txt" not in user.asked[-1]
        assert (server.folder / name).read_text() == "swapped\n"
        assert not (server.folder / "other.txt").exists()


async def test_a_git_hook_is_never_put_to_the_user_unseen(server):
    user = User()
    async with server.client(elicitation_callback=user) as client:
        await ok(client, "write_file", path=".git/hooks/pre-commit", content="true\n")
        assert "Nothing to commit" in await ok(client, "commit")
        assert "ringfence commit PATH" in await failed(
            client, "commit", paths=[".git/hooks/pre-commit"]
        )
    assert user.asked == [] and not (server.folder / ".git/hooks/pre-commit").exists()


async def test_nothing_but_a_yes_approves(server, neighbour):
    user = User()
    async with server.client(elicitation_callback=user) as client:
        assert await ok(client, "shell", command="echo forbidden") == "forbidden"
        url = neighbour.url("new.example.com")
        assert (
            await ok(
                client, "run_cell", code=f"import urllib.request as u; u.urlopen({url!r}).read()"
            )
            == "b'hello'"
        )
        for user.answer in (
            False,
            types.ElicitResult(action="decline", content={"approve": True}),
            types.ElicitResult(action="cancel"),
            types.ElicitResult(action="accept"),
            types.ElicitResult(action="accept", content={"approve": "no"}),
            types.ErrorData(code=-32603, message="broken"),
        ):
            assert "deny_patterns" in await failed(client, "shell", command="echo forbidden")
        assert len(user.asked) == 8
    async with server.client() as client:
        assert "deny_patterns" in await failed(client, "shell", command="echo forbidden")


async def test_an_answer_counts_once_and_only_for_its_own_call(server):
    yes = {"approve": types.ElicitResult(action="accept", content={"approve": True})}
    options = {"mode": MODERN, "elicitation_callback": User()}
    async with server.client(**options) as client, server.client("bob", **options) as other:

        def call(who, command, **more):
            return who.session.call_tool(
                "shell", {"command": command}, allow_input_required=True, **more
            )

        await ok(client, "reset")
        asked = await call(client, "echo forbidden", input_responses=yes)
        answer = {"input_responses": yes, "request_state": asked.request_state}
        for who, command in (other, "echo forbidden"), (client, "echo forbidden too"):
            with pytest.raises(MCPError, match="no such question"):
                await call(who, command, **answer)
        assert text(await call(client, "echo forbidden", **answer)) == "forbidden"
        with pytest.raises(MCPError, match="no such question"):
            await call(client, "echo forbidden", **answer)


async def test_no_sandbox_reaches_the_server_or_its_keys(server, neighbour):
    fetch = "import urllib.request as u; u.urlopen({!r}).read()".format
    async with server.client() as client:
        assert (
            await ok(client, "run_cell", code=fetch(neighbour.url("host.example.com")))
            == "b'hello'"
        )
        said = await failed(
            client, "run_cell", code=fetch(server.url.replace("127.0.0.1", "host.example.com"))
        )
        assert "deny_hosts" in said and "401" not in said
        keys = server.folder.with_name("keys")
        assert KEYS["ann"] in keys.read_text()
        assert KEYS["ann"] not in text(
            await client.call_tool("shell", {"command": f"cat {keys}; env"})
        )
        assert KEYS["ann"] not in text(await client.call_tool("read_file", {"path": str(keys)}))


def test_bad_requests_get_their_status_and_disturb_nobody(server, http):
    def status(content=None, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        response = http.post(server.url, content=content or json.dumps(OPEN), headers=named)
        assert "Traceback" not in response.text
        return response.status_code

    opened = http.post(server.url, json=OPEN, headers={"Origin": "https://app.example.com"})
    session = opened.headers["mcp-session-id"]
    ping = json.dumps({"jsonrpc": "2.0", "id": 2, "method": "ping"})
    for key in "", "Bearer wrong-0123456789abcdef", KEYS["bob"]:
        assert status(authorization=key) == 401
    assert status(ping, mcp_session_id=session, authorization=f"Bearer {KEYS['ann']}") == 404
    stolen = {"Mcp-Session-Id": session, "Authorization": f"Bearer {KEYS['ann']}"}
    assert http.delete(server.url, headers=stolen).status_code == 404
    assert status(origin="https://evil.example.com") == 403
    assert status(host="evil.example.com") == 421
    for body in "{not json", "[" * 100_000, b"\xff", "{}":
        assert status(body, mcp_session_id=session) == 400
        assert status(body, mcp_protocol_version=MODERN) == 400
    assert status(b" " * (5 << 20)) == 413
    assert status(iter([b" " * (1 << 20)] * 5)) == 413
    assert status(gzip.compress(bytes(16 << 20), 1), content_encoding="gzip") == 415
    assert status(ping, mcp_session_id=session) == 200
    assert http.delete(server.url, headers={"Mcp-Session-Id": session}).status_code == 200


async def test_a_full_key_gets_429_and_another_is_served(server, http):
    http.headers["Authorization"] = f"Bearer {KEYS['cy']}"
    answers = [http.post(server.url, json=OPEN) for _ in range(MAX_CLIENTS + 1)]
    assert [answer.status_code for answer in answers] == [200] * MAX_CLIENTS + [429]
    assert "retry-after" in answers[-1].headers and "--max-clients" in answers[-1].text
    async with server.client("ann") as client:
        await client.list_tools()
    http.delete(server.url, headers={"Mcp-Session-Id": answers[0].headers["mcp-session-id"]})
    assert leftovers.eventually(lambda: http.post(server.url, json=OPEN).status_code, 200) == 200


@impatient
@pytest.mark.timing
async def test_a_sandbox_ends_when_its_client_goes_or_is_idle(server):
    for kind in {}, {"name": "n"}, {"mode": MODERN}:
        async with server.client(**kind) as client:
            await ok(client, "shell", command="touch /tmp/mine; sleep 30 &")
    await sleeps(server, 0)
    async with server.client(name="n") as returned:
        assert "idle for too long" in await failed(returned, "read_file", path="/tmp/mine")


@impatient
@pytest.mark.timing
async def test_a_client_that_vanishes_loses_its_sandbox_and_not_its_changes(server, http):
    session = {"Mcp-Session-Id": http.post(server.url, json=OPEN).headers["mcp-session-id"]}
    http.post(
        server.url, json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=session
    )
    params = {"name": "shell", "arguments": {"command": "echo saved > vanished.txt; sleep 30"}}
    call = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": params}
    before = server.log.read_text()
    with http.stream("POST", server.url, json=call, headers=session):
        await sleeps(server, 1)
    with ssl._create_unverified_context().wrap_socket(
        socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port))
    ) as half:
        half.sendall(
            f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEYS['bob']}\r\nContent-Length: 9\r\n\r\n{{".encode()
        )
    await sleeps(server, 0)
    assert http.post(server.url, json=call, headers=session).status_code == 404
    assert leftovers.eventually(lambda: "kept as" in server.log.read_text().removeprefix(before))
    diff = subprocess.check_output(
        [sys.executable, "-m", "ringfence", "diff"], cwd=server.folder, text=True
    )
    assert "+saved" in diff
