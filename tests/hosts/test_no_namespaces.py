"""Hosts that refuse user namespaces: by a sysctl, and a Docker container with default options."""

import functools
import os
import re
import subprocess
import sys

import pytest
from hosts import verdict

pytestmark = pytest.mark.timeout(240)

DOCTOR = [sys.executable, "-m", "ringfence", "doctor", "--json"]
FIXES = {"sysctl": "sysctl user.max_user_namespaces=", "docker": "--security-opt"}


@pytest.fixture(scope="module", params=["sysctl user", "docker root", "docker user"])
def place(request):
    return request.param


@pytest.fixture(scope="module")
def report_of(place, request, tmp_path_factory):
    if place == "sysctl user":
        verdict.require(os.geteuid() and "only root can turn into another user")
        home = tmp_path_factory.mktemp("home")
        locked = [sys.executable, verdict.HERE / "locked.py", home, ":".join(verdict.NEEDED)]

        def run(command):
            return subprocess.run([*locked, *command], capture_output=True, text=True, timeout=200)
    else:
        docker = request.getfixturevalue("docker")
        # An id that the image doesn't know, as Kubernetes gives: no name, and no home to write.
        user = ["--user=4321:4321"] if place == "docker user" else []

        def run(command):
            return docker.run(command, *user, shared=verdict.NEEDED, timeout=200)

    @functools.cache
    def report_of(*command):
        done = run(command)
        return verdict.parse(done.stdout or done.stderr)

    return report_of


@pytest.fixture
def report(report_of):
    return report_of(*verdict.checkup("landlock", "native"))


def test_auto_takes_landlock(report, place):
    assert report["uid"] == (0 if place.endswith("root") else 4321)
    assert report["auto"] == "landlock"


def test_what_needs_namespaces_is_refused_and_not_run_with_less(report):
    # firejail is setuid, so it needs no user namespace.
    assert report["container"].startswith(("Unavailable: isolation: ", "firejail"))
    assert report["native"].startswith("Unavailable: ")


def test_the_probes_and_the_ordinary_cases_pass(report):
    assert verdict.faults(report, "landlock") == {}


@pytest.mark.timing
def test_the_limits_that_take_time_hold(report):
    assert verdict.faults(report, "landlock", timing=True) == {}


def test_doctor_is_ready_and_has_the_fix_for_native(report_of, place):
    report = report_of(*DOCTOR)
    assert (report["ok"], report["auto"]) == (True, "landlock")
    native = report["backends"][0]
    (namespaces,) = (found for found in native["findings"] if found["name"] == "namespaces")
    assert (native["available"], namespaces["ok"]) == (False, False)
    assert FIXES[place.split()[0]] in namespaces["fix"]


def test_the_fix_for_docker_gives_native(docker):
    options = ["--user=4321:4321"]
    before = docker.run(DOCTOR, *options, shared=verdict.NEEDED).stdout
    options += {
        f"--security-opt={each}" for each in re.findall(r"--security-opt (\w+=\w+)", before)
    }
    after = docker.run(DOCTOR, *options, shared=verdict.NEEDED)
    assert verdict.parse(after.stdout or after.stderr)["auto"] == "native"
