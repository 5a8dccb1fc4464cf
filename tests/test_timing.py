"""Only tests marked `timing` get a rerun, and the summary names them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from leftovers import require

SAMPLE = """
import os, pytest

def fail_once(name):
    if not os.path.exists(name):
        open(name, "w").close()
        assert False, "too late"

@pytest.fixture
def leak():
    yield
    fail_once("leak")

@pytest.mark.timing
def test_late(): fail_once("late")

@pytest.mark.timing
def test_always(): assert False

@pytest.mark.timing
def test_leak(leak): pass

def test_denial(): fail_once("denial")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_a.py").write_text(SAMPLE)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -p matrix -p timing")
    (tmp_path / "lock").touch()
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "RINGFENCE_TEST_RERUNS": "1",
        "RINGFENCE_TEST_LOCK": str(tmp_path / "lock"),
    }

    def run(*arguments):
        argv = [sys.executable, "-m", "pytest", "-q", *arguments]
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        lines = [line.split()[:2] for line in done.stdout.splitlines() if "::test_" in line]
        named = {test.partition("::")[2]: word for word, test in lines}
        return done.returncode, named

    return run


def test_a_timing_test_that_passes_alone_is_named_and_fails_nothing(run):
    require("xdist")
    assert run("-k", "test_late", "-p", "xdist", "-n", "1") == (0, {"test_late": "RERUN"})


def test_nothing_else_is_forgiven(run):
    assert run("-k", "test_always") == (1, {"test_always": "FAILED"})
    named = {"test_leak": "ERROR", "test_denial": "FAILED"}
    assert run("-k", "test_leak or test_denial") == (1, named)
