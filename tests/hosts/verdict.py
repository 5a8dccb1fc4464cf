"""Starts `checkup.py`, and judges what it printed."""

import json
import os
import sys
from pathlib import Path

import pytest

import ringfence

HERE = Path(__file__).parent
RATES = ("limits.cpus", "limits.disk_rate")  # Their controls need a quiet machine.
# The probes that depend on getting the CPU in time. Only a test marked `timing` may judge them.
TIMING = (
    *RATES,
    *("limits.timeout", "limits.cpu_time", "limits.memory", "limits.disk"),
    *("limits.processes", "limits.fork_bomb"),
)
# All that a host must be shown to run this Python, ringfence and these tests.
NEEDED = sorted(
    {sys.prefix, sys.base_prefix, str(Path(ringfence.__file__).parents[1]), str(HERE.parent)}
    - {"/usr"}
)


def require(problem):
    """Skip if the machine lacks something, except for root in CI, which must have it."""
    if problem:
        (pytest.fail if os.environ.get("CI") and os.geteuid() == 0 else pytest.skip)(problem)


def checkup(*backends, skip=()):
    return [sys.executable, str(HERE / "checkup.py"), *(f"--skip={n}" for n in skip), *backends]


def parse(output):
    try:
        return json.loads(output)
    except ValueError:
        pytest.fail(output, pytrace=False)


def faults(report, backend, timing=False):
    """Each case and probe that didn't pass: those in `TIMING`, or all the others."""
    if isinstance(part := report[backend], str):
        return {"start": part}
    found = {name: fault for name, fault in part["cases"].items() if fault} | {
        name: f"{status}: {detail}"
        for name, (status, detail) in part["probes"].items()
        if status != "passed" and not (status == "untested" and _is_excused(name, detail))
    }
    return {name: fault for name, fault in found.items() if (name in TIMING) == timing}


def _is_excused(probe, detail):
    # Docker, and Debian for an ordinary user, already refuse much of what these try.
    refused_anyway = probe.startswith("privilege.") and "even with no sandbox" in detail
    return refused_anyway or probe in RATES
