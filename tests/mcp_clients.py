"""The real `ringfence mcp`, and the official client."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import leftovers
import serving

serving.require("mcp")

import httpx2  # noqa: E402
from mcp import Client, StdioServerParameters, types  # noqa: E402
from mcp.client.streamable_http import streamable_http_client  # noqa: E402

COMMAND = [sys.executable, "-m", "ringfence", "mcp"]
KEYS = {name: f"{name}-0123456789abcdef" for name in ("ann", "bob", "cy")}
MODERN = "2026-07-28"


class User:
    """Answers each question with `answer`, after `meanwhile`."""

    def __init__(self, answer=True):
        self.answer, self.asked, self.meanwhile = answer, [], None

    async def __call__(self, context, params):
        self.asked.append(params.message)
        if self.meanwhile:
            await self.meanwhile()
        if isinstance(self.answer, bool):
            return types.ElicitResult(action="accept", content={"approve": self.answer})
        return self.answer


def over_stdio(folder, *flags, **options):
    command, *args = COMMAND
    how = StdioServerParameters(
        command=command, args=[*args, *flags], cwd=folder, env=dict(os.environ)
    )
    return Client(how, **options)


@dataclass
class Server:
    url: str
    folder: Path
    process: subprocess.Popen
    log: Path

    @contextlib.asynccontextmanager
    async def client(self, key="ann", name=None, **options):
        headers = {"Authorization": f"Bearer {KEYS[key]}"}
        url = f"{self.url}?client={name}" if name else self.url
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False, verify=False) as http,
            Client(streamable_http_client(url, http_client=http), **options) as client,
        ):
            yield client


@contextlib.contextmanager
def over_http(*flags):
    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "project")).mkdir()
        keys, log = Path(top, "keys"), Path(top, "log")
        keys.write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        keys.chmod(0o600)
        command = [*COMMAND, "--port", "0", "--keys", str(keys), *flags]
        with log.open("w") as file, subprocess.Popen(command, cwd=folder, stderr=file) as process:
            try:
                leftovers.eventually(
                    lambda: "/mcp" in log.read_text() or process.poll() is not None, seconds=60
                )
                found = re.search(r"https?://\S+/mcp", log.read_text())
                assert found, log.read_text()
                yield Server(found[0], folder, process, log)
            finally:
                process.terminate()
                process.wait(30)
        assert "Traceback" not in log.read_text(), log.read_text()


def text(result):
    return "".join(block.text for block in result.content if block.type == "text")


async def ok(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, text(result)
    return text(result)


async def failed(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, text(result)
    return text(result)
