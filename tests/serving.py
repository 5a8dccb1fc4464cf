"""Starts a real `ringfence serve`, and points E2B's SDKs at it."""

import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest

KEY = "e2b_" + "a1" * 20
NO_SPARES = {"RINGFENCE_POOL_SIZE": "0"}  # Those of a server that outlasts a test look left over.


class Server(NamedTuple):
    url: str
    key: str
    process: subprocess.Popen
    log: Path
    state: Path

    @property
    def options(self):
        """Keywords for any call of the SDKs."""
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}


def require(*modules):
    for name in modules:
        if not importlib.util.find_spec(name):
            if os.environ.get("CI"):
                pytest.fail(f"{name} is not installed")
            pytest.skip(f"{name} is not installed", allow_module_level=True)


@contextlib.contextmanager
def serve(*flags, env=None, state=None):
    """`env` is added to the server's own; a value of None takes a variable away."""
    require("starlette", "uvicorn", "e2b")
    with tempfile.TemporaryDirectory(prefix="ringfence-served-") as folder:
        log, state = Path(folder, "log"), Path(state or folder)
        env = os.environ | {"RINGFENCE_API_KEY": KEY, "XDG_STATE_HOME": str(state)} | (env or {})
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "ringfence", "serve", "--port", "0", *map(str, flags)],
                env={name: value for name, value in env.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            while not (found := re.search(r"listening on (http\S+)\s", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.01)
            yield Server(found[1], KEY, process, log, state)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
                sys.stderr.write(log.read_text())


@contextlib.contextmanager
def pointed_at(server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("E2B_API_URL", server.url)
        patch.setenv("E2B_SANDBOX_URL", server.url)
        patch.setenv("E2B_API_KEY", server.key)
        yield server
