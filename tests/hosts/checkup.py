"""Run on the host under test: print as JSON what `auto` picks, and how each back end named does.

Usage: checkup.py [--skip GLOB]... BACKEND...

A glob is matched against BACKEND:NAME, for probes and cases. This needs no pytest, which is slow to
start under emulation.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import tomllib
import traceback
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import ringfence
from ringfence.linux import landlock
from ringfence.verify import verify
from ringfence.verify.table import PROBES

CASES = tomllib.loads((Path(__file__).parents[1] / "cases/ordinary.toml").read_text())["case"]


def ordinary(case, policy):
    start = ringfence.run_code if "code" in case else ringfence.run
    result = start(case.get("code") or case["command"], policy, **case.get("policy", {}))
    seen = (result.ok, result.stdout, result.stderr)
    assert seen == (True, case["stdout"], case.get("stderr", "")), result


def lasting(policy):
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "a")
        file.write_text("old\n")
        with ringfence.Sandbox(policy, workspace=name) as box:
            box.shell("word=new").check()
            box.shell("echo $word >> a").check()
            box.run_cell("text = open('a').read()").check()
            assert box.run_cell("text").value == repr("old\nnew\n")
            assert file.read_text() == "old\n"
            box.commit()
        assert file.read_text() == "old\nnew\n"


def fault(check, *arguments):
    try:
        check(*arguments)
    except Exception:
        return traceback.format_exc(-2)
    return None


def is_wanted(backend, name):
    return not any(fnmatch(f"{backend}:{name}", glob) for glob in options.skip)


def probe_all(policy):
    """One at a time, since they would starve each other on a guest's one CPU."""
    probes = [replace(each, alone=True) for each in PROBES if is_wanted(policy.backend, each.name)]
    outcomes = {outcome.name: outcome for outcome in verify(policy, probes).outcomes}
    # A control may time out while the proxy starts. A failure gets no second try.
    if late := [
        each for each in probes if "control failed: timed out" in outcomes[each.name].detail
    ]:
        outcomes |= {outcome.name: outcome for outcome in verify(policy, late).outcomes}
    return outcomes.values()


def examine(backend):
    policy, start = ringfence.Policy(backend=backend), time.monotonic()
    enforced = ringfence.run(["true"], policy).enforced
    outcomes = probe_all(policy)
    light = [case for case in CASES if "needs" not in case and is_wanted(backend, case["name"])]
    cases = {case["name"]: fault(ordinary, case, policy) for case in light}
    return {
        "enforced": dict(enforced),
        "probes": {outcome.name: (outcome.status, outcome.detail) for outcome in outcomes},
        "cases": cases | {"a shell, a cell and a commit": fault(lasting, policy)},
        "seconds": round(time.monotonic() - start),
    }


def outcome_of(action, *arguments):
    try:
        return action(*arguments)
    except ringfence.RingfenceError as error:
        return f"{type(error).__name__}: {error}"


def picked(fields):
    return ringfence.run(["true"], **fields).backend


parser = argparse.ArgumentParser()
parser.add_argument("--skip", action="append", default=[])
parser.add_argument("backends", nargs="+")
options = parser.parse_args()
report = {
    "uid": os.geteuid(),
    "abi": landlock.abi(),
    "auto": outcome_of(picked, {}),
    "container": outcome_of(picked, {"isolation": "container"}),
    **{name: outcome_of(examine, name) for name in options.backends},
}
json.dump(report, sys.stdout)
