"""Cgroup v2 under systemd, which is what most users have. All of it takes one boot."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
from hosts import vm

pytestmark = pytest.mark.timeout(480)

HERE = Path(__file__).parent
ALL = ["cpu", "cpuacct", "memory", "pids"]
USER, ROOT = f"User={vm.USER}", "User=root"
DELEGATE, LOGIN = "Delegate=yes", "PAMName=login"

ALONE = [sys.executable, str(HERE / "placement.py")]
UNDER_A_SHELL = ["sh", "-ec", shlex.join(ALONE) + "; true"]
IN_A_TERMINAL = ["systemd-run", "--quiet", "--user", "--scope"]
SUITE = [
    *("env", "CI=1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest"),
    *(
        "-q",
        "--tb=short",
        "--noconftest",
        "--assert=plain",
        "-ppytest_timeout",
        "-pno:cacheprovider",
    ),
    *(str(HERE.parent / "linux/test_cgroup.py"), str(HERE / "sandbox_runs.py")),
]


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    """Boot the guest; give the output of each of its commands, which must have succeeded."""
    if problem := vm.missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)
    limited = [*IN_A_TERMINAL, "--property=MemoryMax=1G", *UNDER_A_SHELL]
    commands = {
        "delegated": vm.service(ALONE, USER, DELEGATE),
        "not delegated": vm.service(ALONE, USER),
        "shared": vm.service(UNDER_A_SHELL, USER, DELEGATE),
        "login": vm.service(UNDER_A_SHELL, USER, LOGIN),
        "terminal": vm.service([*IN_A_TERMINAL, *UNDER_A_SHELL], USER, LOGIN),
        "limited": vm.service(limited, USER, LOGIN),
        "root login": vm.service(UNDER_A_SHELL, ROOT, LOGIN),
        "root": vm.service(SUITE, ROOT, DELEGATE),
        "user": vm.service(SUITE, USER, DELEGATE),
    }
    outcomes = vm.boot(tmp_path_factory.mktemp("guest"), commands, timeout=420)

    def output(name):
        if outcomes[name].status != 0:
            pytest.fail(outcomes[name].output, pytrace=False)
        return outcomes[name].output

    return output


@pytest.mark.parametrize("who", ["root", "user"])
def test_cgroups_and_sandboxes_work_in_a_delegated_group(guest, who):
    summary = guest(who).splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary


def test_a_caller_alone_in_its_group_steps_into_a_leaf_with_its_children(guest):
    report = json.loads(guest("delegated"))
    assert report["after"] == report["child"] == report["before"] + "/ringfence.caller"
    assert (report["controllers"], report["joins"], report["problem"]) == (ALL, True, "")


@pytest.mark.parametrize("session", ["login", "terminal", "root login"])
def test_a_login_session_gets_a_scope_from_systemd(guest, session):
    report = json.loads(guest(session))
    scope = Path(report["after"]).parent
    assert report["before"].endswith(".scope")
    assert scope.match("ringfence-*.scope")
    assert scope.is_relative_to(Path(report["before"]).parent)
    assert report["child"] == report["after"]
    assert (report["controllers"], report["joins"]) == (ALL, True)


@pytest.mark.parametrize("place", ["not delegated", "shared", "limited"])
def test_elsewhere_a_caller_stays_put_and_is_told_the_fix(guest, place):
    report = json.loads(guest(place))
    assert report["before"] == report["after"] == report["child"]
    assert "memory" not in report["controllers"]
    assert "memory" in report["problem"]
    assert "Delegate=yes" in report["fix"]
