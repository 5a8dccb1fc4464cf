"""A fault may wreck the process that meets it, so each test starts a caller from `callers/`.

FAULT_ROUNDS=20 makes twenty times the rounds, and FAULT_SEED picks other moments.
"""

import contextlib
import os
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import matrix
import pytest

TESTS = Path(__file__).parents[1]


@pytest.fixture(params=["native", "landlock"])
def isolation(request):
    if problem := matrix.problem_with(request.param):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)
    return request.param


class Capitals(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            self.wfile.write(self.rfile.readline().upper())


@pytest.fixture(scope="module")
def listener():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Capitals) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.fixture
def caller(tmp_path, listener):
    """Runs `callers/NAME.py` in an empty folder, and returns what it printed. It must be quiet."""

    def run(name, *arguments, under=()):
        done = subprocess.run(
            [*under, sys.executable, "-m", f"faults.callers.{name}", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(TESTS), "LISTENER_PORT": str(listener)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr or done.stdout
        return done.stdout

    return run
