import os
import subprocess
import sys

import pytest


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty store's folder. Afterwards, nothing half made is in it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder = tmp_path / "state/ringfence/images/v1"
    yield folder
    assert not list(folder.glob("work/*"))


@pytest.fixture
def cli(store):
    def run(*arguments, status=0, **env):
        command = [sys.executable, "-m", "ringfence", "image", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run
