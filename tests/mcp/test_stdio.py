"""Each server costs a second to start, so a test follows one conversation."""

import asyncio
import base64
import json
import os
import signal
import subprocess
import sys

import leftovers
import pytest
import servers
from mcp_clients import COMMAND, MODERN, User, failed, ok, over_stdio, text

from ringfence import PolicyError
from ringfence.aio import AsyncSandbox
from ringfence.server.mcp import tools as mcp_tools

pytestmark = pytest.mark.anyio

FETCH = "import urllib.request as u; u.urlopen({!r}, timeout=20).read()"


def ringfence(folder, *arguments):
    command = [sys.executable, "-m", "ringfence", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "notes.txt").write_text("one\ntwo\ntwo\n")
    return folder


async def test_a_conversation_on_the_sessionless_protocol(project, tmp_path):
    leftovers.require("matplotlib")
    log, user = tmp_path / "audit.log", User()
    with servers.Web() as web:
        flags = [
            "--audit",
            str(log),
            "--deny-patterns",
            "forbidden",
            "--memory",
            "512MiB",
            "--redact",
        ]
        flags += [f"--pin-hosts={name}.example.com=127.0.0.1" for name in ("yes", "no")]
        flags += ["--allow-hosts", f"listed.example.com:{web.port}"]
        async with over_stdio(project, *flags, elicitation_callback=user) as client:
            assert client.protocol_version == MODERN
            assert "listed.example.com" in client.instructions
            assert "memory 512MiB" in client.instructions
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            reading = {name for name, tool in tools.items() if tool.annotations.read_only_hint}
            assert reading == {"read_file", "list_files", "show_changes"}
            assert tools.keys() - reading == {
                "run_cell",
                "shell",
                "write_file",
                "edit_file",
                "commit",
                "reset",
            }
            assert not leftovers.sandboxed(os.getpid()), "the sandbox is made lazily"

            code = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()"
            result = await client.call_tool("run_cell", {"code": code})
            (image,) = [block for block in result.content if block.type == "image"]
            assert image.mime_type == "image/png", text(result)
            assert base64.b64decode(image.data).startswith(b"\x89PNG")

            token = "ghp_" + "a1B2c3" * 6
            await ok(client, "write_file", path="a.txt", content=f"token {token}\n")
            for said in (
                await ok(client, "read_file", path="a.txt"),
                await ok(client, "show_changes"),
            ):
                assert "token " in said and token not in said

            # The run waits for the answer, and is not begun again when the request is repeated.
            fetch = FETCH.format(web.url("yes.example.com"))
            await ok(client, "run_cell", code="runs = 0")
            assert await ok(client, "run_cell", code=f"runs += 1; {fetch}, runs") == "(b'hello', 1)"
            assert f"yes.example.com:{web.port}" in user.asked[0]
            assert await ok(client, "shell", command="echo forbidden") == "forbidden"

            user.answer = False
            said = await failed(client, "run_cell", code=FETCH.format(web.url("no.example.com")))
            assert f"--allow-hosts no.example.com:{web.port}" in said
            assert len(web.requests) == 1
            said = await failed(client, "shell", command="touch forbidden")
            assert "deny_patterns" in said and "ask the user" in said

            await ok(client, "write_file", path="a.txt", content="approved\n")
            await failed(client, "commit")
            assert not (project / "a.txt").exists()
            user.answer = True
            assert "a.txt" in await ok(client, "commit")
            assert "+approved" in user.asked[-1]
            assert (project / "a.txt").read_text() == "approved\n"
            await ok(client, "write_file", path="left.txt", content="not lost\n")

    assert sorted(os.listdir(project)) == ["a.txt", "notes.txt"]
    assert "+not lost" in ringfence(project, "diff")
    ringfence(project, "commit")
    assert (project / "left.txt").read_text() == "not lost\n"
    records = log.read_text()
    assert "runs += 1" in records and '"commit"' in records and '"approval"' in records


async def test_with_asking_off_all_that_needs_approval_is_refused(project):
    user, flags = User(), ["--no-ask", "--deny-patterns", "forbidden"]
    async with over_stdio(project, *flags, mode="legacy", elicitation_callback=user) as client:
        assert "turned off" in client.instructions
        assert "deny_patterns" in await failed(client, "shell", command="echo forbidden")
        assert "asking is off" in await failed(client, "commit")
    assert user.asked == []


@pytest.mark.timing
async def test_with_asking_off_a_dead_sandbox_is_replaced_and_its_changes_are_kept(project):
    user, flags = User(), ["--no-ask", "--lifetime", "1.5s"]
    async with over_stdio(project, *flags, mode="legacy", elicitation_callback=user) as client:
        await ok(client, "write_file", path="early.txt", content="saved\n")
        line = "echo late > late.txt; sleep 20"
        assert "raise `lifetime`" in await failed(client, "shell", command=line)
        said = await ok(client, "list_files")
        assert "this is a new one" in said and "ringfence diff" in said
        assert "notes.txt" in said and "early.txt" not in said
    assert user.asked == []
    assert {"+saved", "+late"} <= set(ringfence(project, "diff").split())


async def test_the_oldest_client_bad_lines_and_a_signal(project):
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *COMMAND, cwd=project, stdin=pipe, stdout=pipe, stderr=pipe
    )

    async def request(number, method, **params):
        message = {"method": method, "params": params, "jsonrpc": "2.0", "id": number}
        process.stdin.write(json.dumps(message).encode() + b"\n")
        answer = json.loads(await process.stdout.readline())
        assert answer["id"] == number
        return answer

    def write(number, content):
        return request(
            number, "tools/call", name="write_file", arguments={"path": "a.txt", "content": content}
        )

    try:
        info = {"name": "old", "version": "1"}
        answer = await request(
            1, "initialize", protocolVersion="2024-11-05", capabilities={}, clientInfo=info
        )
        assert answer["result"]["protocolVersion"] == "2024-11-05"
        process.stdin.write(
            b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n{not json\n\xff\n\n'
        )
        assert "4MiB" in (await write(2, "x" * (9 << 20)))["error"]["message"]
        assert not (await write(3, "kept\n"))["result"]["isError"]
        answer = await request(4, "tools/call", name="commit")
        assert "can't ask the user" in answer["result"]["content"][0]["text"]
        process.send_signal(signal.SIGTERM)
        assert await asyncio.wait_for(process.wait(), 20) == 0
    finally:
        process.stdin.close()
        await process.wait()
    assert await process.stdout.read() == b""
    said = (await process.stderr.read()).decode()
    assert "are kept as" in said and "Traceback" not in said
    assert "+kept" in ringfence(project, "diff")


async def test_a_file_is_limited_by_what_it_holds_and_not_by_its_stated_size(monkeypatch):
    async with AsyncSandbox() as box:
        assert (await box.files.stat("/proc/self/status")).size == 0
        assert len(await mcp_tools._read(box, "/proc/self/status")) > 100
        monkeypatch.setattr(mcp_tools, "MAX_FILE", 100)
        with pytest.raises(PolicyError, match="is over 100B"):
            await mcp_tools._read(box, "/proc/self/status")


@pytest.mark.parametrize(
    ("setup", "flags", "message"),
    [
        ("sys.modules['mcp'] = None", [], ' "mcp>='),
        ("pass", ["--keys", "keys"], "--keys is for HTTP; add --port"),
        ("pass", ["--port", "0", "--keys", "keys"], "a sandbox could read"),
        ("pass", ["--port", "0", "--host-network"], "with host_network a sandbox could reach"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(project, setup, flags, message):
    (project / "keys").write_text("ann 0123456789abcdef")
    (project / "keys").chmod(0o600)
    code = f"import sys; {setup}; from ringfence.cli import main; main()"
    command = [sys.executable, "-c", code, "mcp", *flags]
    done = subprocess.run(
        command, cwd=project, input="", capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (125, "")
    assert message in done.stderr
