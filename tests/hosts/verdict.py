"""Starts `checkup.py`, and judges what it printed."""

import json
import os
import sys
from pathlib import Path

import pytest

import ringfence

HERE = Path(__file__).parent
TIMED = ("limits.cpus", "limits.disk_rate")  # They need a quiet machine.
# All that a host must be shown to run this Python, ringfence and these tests.
NEEDED = sorted(
    {sys.prefix, sys.base_prefix, str(Path(ringfence.__file__).parents[1]), str(HERE.parent)}
    - {"/usr"}
)


def require(problem):
    """Skip if the machine lacks something, except in CI, which must have it."""
    if problem:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)


def checkup(*backends, skip=()):
    return [sys.executable, str(HERE / "checkup.py"), *(f"--skip={n}" for n in skip), *backends]


def parse(output):
    try:
        return json.loads(output)
    except ValueError:
        pytest.fail(output, pytrace=False)


def faults(report, backend):
    """Each case and probe that didn't pass."""
    if isinstance(part := report[backend], str):
        return {"start": part}
    return {name: fault for name, fault in part["cases"].items() if fault} | {
        name: f"{status}: {detail}"
        for name, (status, detail) in part["probes"].items()
        if status != "passed" and not (status == "untested" and _is_excused(name, detail))
    }


def _is_excused(probe, detail):
    # Docker, and Debian for an ordinary user, already refuse much of what these try.
    refused_anyway = probe.startswith("privilege.") and "even with no sandbox" in detail
    return refused_anyway or probe in TIMED
