"""A pytest plug-in that holds each back end to its known gaps, as `cases/gaps.toml` describes them.

A listed test must end in exactly the listed way. If it passes, or fails otherwise, the run fails.
"""

import os
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import matrix
import pytest

TESTS = Path(__file__).parent
_FILES = sorted(TESTS.glob("cases/gaps*.toml"), key=lambda path: path.stem)
GAPS = [gap for path in _FILES for gap in tomllib.loads(path.read_text())["gap"]]


class Expectation(NamedTuple):
    reason: str
    exception: str  # the name of its type, or of a base
    pattern: str  # searched for in its message, and in the test's statement that raised it
    is_refusal: bool
    is_required: bool = True

    def is_met_by(self, excinfo):
        frames = [each for each in excinfo.traceback if Path(each.path).is_relative_to(TESTS)]
        statements = [str(frame.statement).strip() for frame in frames[-1:] if not self.is_refusal]
        text = "\n".join([str(excinfo.value), *statements])
        kinds = [kind.__name__ for kind in excinfo.type.__mro__]
        return self.exception in kinds and re.search(self.pattern, text, re.DOTALL)


_EXPECTED = pytest.StashKey[list[Expectation]]()


def gaps_of(backend):
    caller = "root" if os.geteuid() == 0 else "user"
    return [g for g in GAPS if backend in g["backends"] and g.get("caller", caller) == caller]


def listed_tests(gap):
    timed = [name for name in gap.get("timing", ()) if "::" in name]
    return [*gap.get("refused", ()), *gap.get("fails", ()), *timed]


def listed_probes(gap):
    return [*gap.get("probes", ()), *(name for name in gap.get("timing", ()) if "::" not in name)]


def expectations(backend, names):
    """How the test with these names must or may end. The first that is required decides."""
    required, allowed = [], []
    for gap in gaps_of(backend):
        for name in names.intersection(gap.get("fails", ())):
            exception, _, pattern = gap["fails"][name].partition(": ")
            required.append(Expectation(gap["reason"], exception, pattern, is_refusal=False))
        if "refusal" in gap:
            refusal = Expectation(gap["reason"], "Unavailable", gap["refusal"], is_refusal=True)
            if not names.isdisjoint(gap["refused"]):
                required.append(refusal)
            elif gap.get("refuses_any_test"):
                allowed.append(refusal._replace(is_required=False))
    return required[:1] or allowed


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if backend := matrix.backend_of(item):
            names = matrix.names_of(item)
            item.stash[_EXPECTED] = expectations(backend, names)
            if any(not names.isdisjoint(gap.get("timing", ())) for gap in gaps_of(backend)):
                item.add_marker(pytest.mark.timing)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped or call.when == "teardown":
        return report
    for expected in item.stash.get(_EXPECTED, ()):
        listed = f"{expected.exception}: {expected.pattern}"
        if not call.excinfo:
            if call.when == "call" and expected.is_required:
                report.outcome = "failed"
                report.longrepr = f"It passed, but tests/cases/gaps*.toml lists {listed}"
        elif not expected.is_met_by(call.excinfo):
            if expected.is_required:
                report.sections.append(("Not the failure that its gap lists", listed))
        elif not expected.is_refusal:
            report.outcome, report.wasxfail = "skipped", expected.reason
        else:
            report.outcome, report.longrepr = "passed", None
            if call.when == "setup":  # A fixture was refused, so the test's body can't run.
                item.stash[_EXPECTED], item.runtest = [], lambda: None
    return report
