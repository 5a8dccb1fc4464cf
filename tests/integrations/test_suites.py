"""Runs suites/ in child processes, so that no worker imports a framework just to collect."""

import collections
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from leftovers import require

SUITES = Path(__file__).parent / "suites"
DOCS = Path(__file__).parents[2] / "docs/reference/frameworks.md"


def outcomes(framework, tmp_path, markers=""):
    """For each of a framework's files, how many tests passed and how many failed as expected."""
    report = tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}"]
    command += ["-c", os.devnull, f"--rootdir={SUITES}", "--noconftest", "-p", "no:cacheprovider"]
    command += ["-p", "pytest_asyncio.plugin", "--asyncio-mode=auto"]
    command += ["-o", "markers=timing", "-m", markers]
    command += [f"--basetemp={tmp_path / 'temp'}", *sorted(SUITES.glob(f"{framework}_*.py"))]
    env = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "LANGSMITH_TRACING": "false",
        "LANGCHAIN_TRACING_V2": "false",
        "XDG_DATA_HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = collections.defaultdict(lambda: [0, 0])
    for case in ElementTree.parse(report).iter("testcase"):
        if (mark := case.find("skipped")) is not None:
            assert mark.get("type") == "pytest.xfail", mark.get("message")
            assert f"`{case.get('name')}`" in DOCS.read_text()
        counts[case.get("classname").partition(".")[0]][mark is not None] += 1
    return counts


@pytest.mark.timeout(600)  # It is over 60 tests, and the self-check sleeps for 14 s.
def test_the_provider_passes_inspects_self_check_and_our_own(tmp_path):
    require("inspect_ai", "pytest_asyncio", "ps")
    assert outcomes("inspect", tmp_path, "not timing")["inspect_self_check"] == [46, 3]


@pytest.mark.timeout(300)
@pytest.mark.timing
def test_the_provider_passes_the_checks_that_race_a_timeout(tmp_path):
    require("inspect_ai", "pytest_asyncio")
    expected = {"inspect_self_check": [1, 0], "inspect_provider": [1, 0]}
    assert outcomes("inspect", tmp_path, "timing") == expected


@pytest.mark.timeout(600)
def test_the_back_end_passes_langchains_standard_tests_and_our_own(tmp_path):
    require("deepagents", "langchain_tests")
    assert outcomes("deepagents", tmp_path)["deepagents_standard"] == [79, 7]


@pytest.mark.parametrize(
    ("adapter", "package"), [("inspect", "inspect-ai"), ("deepagents", "deepagents")]
)
def test_a_missing_framework_names_its_install_command(adapter, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(ImportError, match=f"pip install --upgrade .*{package}$"):
        __import__(f"ringfence.integrations.{adapter}")
