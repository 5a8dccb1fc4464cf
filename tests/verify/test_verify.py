import json
import os
import subprocess
import sys
import tempfile
import types

import gaps
import matrix
import pytest
from hosts.verdict import TIMING

import ringfence
from ringfence import Policy
from ringfence.verify import verify
from ringfence.verify.host import VARIABLE
from ringfence.verify.privilege import keeps_root
from ringfence.verify.table import PROBES, Probe
from ringfence.verify.wasm import table as wasm

pytestmark = pytest.mark.usefixtures("backend")

# Their controls depend on the host: its load, its disk, and what its kernel lets this user do.
MAY_BE_UNTESTED = {
    *("limits.cpus", "limits.disk_rate", "privilege.root"),
    *("privilege.user_namespace", "privilege.mount") * (not os.environ.get("CI")),
    *("privilege.bpf", "privilege.io_uring", "privilege.keyring"),
}


# The real command, with only the probes that are named in its first argument.
WITH_FEWER_PROBES = """
import dataclasses, sys, ringfence.cli, ringfence.verify
from ringfence.verify.wasm.table import PROBES
names = sys.argv.pop(1).split()
probes = [dataclasses.replace(p, alone=p.alone or {alone}) for p in PROBES if p.name in names]
ringfence.verify.verify.__defaults__ = (probes,)
ringfence.cli.main()
"""


def command(probes, *flags, alone=False):
    names = " ".join(probe.name for probe in probes)
    argv = [sys.executable, "-c", WITH_FEWER_PROBES.format(alone=alone), names, "verify", *flags]
    return subprocess.run(argv, capture_output=True, text=True)


def listed_outcome(name, backend):
    for gap in gaps.gaps_of(backend):
        if name in gap.get("probes", ()) and (
            not gap.get("if_root_is_kept") or keeps_root(ringfence.run(["true"]).enforced)
        ):
            return gap["outcome"]
    return "passed"


def is_as_listed(probe, backend):
    if probe["status"] == "untested":
        return probe["name"] in MAY_BE_UNTESTED
    return probe["status"] == listed_outcome(probe["name"], backend)


def report_of(done):
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == ((1, False) if report["failed"] else (0, True))
    return report


def require_listed_outcomes(backend, timing):
    probes = wasm.PROBES if backend == "wasm" else PROBES
    probes = [probe for probe in probes if (probe.name in TIMING) == timing]
    report = report_of(command(probes, "--json", "--backend", backend, alone=timing))
    assert sorted(probe["name"] for probe in report["probes"]) == sorted(p.name for p in probes)
    unlisted = [str(probe) for probe in report["probes"] if not is_as_listed(probe, backend)]
    assert not unlisted, "\n".join(unlisted)
    assert report["backend"] == backend and (report["ok"] or backend in matrix.UNCONFINED)


def outcome_of(probe, policy):
    if isinstance(probe, str):
        [probe] = [each for each in PROBES if each.name == probe]
    [outcome] = verify(policy, [probe]).outcomes
    return outcome


@pytest.mark.harmless
def test_every_protection_holds_but_for_the_listed_gaps(backend):
    require_listed_outcomes(backend, timing=False)


@pytest.mark.timing
@pytest.mark.harmless
def test_every_limit_that_takes_time_holds_but_for_the_listed_gaps(backend):
    require_listed_outcomes(backend, timing=True)


@pytest.mark.only("native", "wasm")
def test_by_default_every_probe_is_reported_in_order(backend, monkeypatch):
    monkeypatch.setattr("ringfence.verify._run_probe", lambda probe, *_: probe)
    expected = sorted(wasm.PROBES if backend == "wasm" else PROBES, key=lambda probe: probe.alone)
    assert [each.name for each in verify(Policy()).outcomes] == [probe.name for probe in expected]


@pytest.mark.once
def test_a_hole_shows_in_the_table_and_the_exit_status():
    done = command([probe for probe in PROBES if "host." in probe.name], "--pass-env", VARIABLE)
    assert done.returncode == 1
    assert ["failed", "host.environment"] in [line.split()[:2] for line in done.stdout.split("\n")]


@pytest.mark.parametrize(
    ("name", "hole"),
    [
        ("privilege.root", {"non_root": False}),
        ("privilege.capabilities", {"drop_capabilities": False}),
    ],
)
@pytest.mark.only("native")
def test_a_protection_that_is_off_fails_its_probe(name, hole):
    outcome = outcome_of(name, Policy(**hole))
    assert (outcome.status, outcome.detail) == ("failed", "the action succeeded")


@pytest.mark.parametrize(("name", "field"), [("files.read", "read"), ("files.write", "write")])
def test_a_folder_left_open_fails_its_probe(name, field, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outcome = outcome_of(name, Policy(**{field: [tmp_path]}))
    assert (outcome.status, outcome.detail) == ("failed", "the action succeeded")


@pytest.mark.only("native", "bubblewrap", "firejail")
def test_a_seccomp_profile_that_allows_everything_fails_a_probe(tmp_path):
    (tmp_path / "open.json").write_text('{"defaultAction": "SCMP_ACT_ALLOW"}')
    outcome = outcome_of("privilege.keyring", Policy(seccomp=str(tmp_path / "open.json")))
    if outcome.status == "untested":
        pytest.skip(outcome.detail)
    assert (outcome.status, outcome.detail) == ("failed", "the action succeeded")


@pytest.mark.once
def test_a_probe_whose_control_fails_is_untested_and_says_why():
    def check(trial):
        trial.allowed("open('absent')")
        return trial.refused("open('absent')", ["ENOENT"])

    outcome = outcome_of(Probe("p", "", check), Policy())
    assert (outcome.status, outcome.detail) == ("untested", "the control failed: ENOENT")


@pytest.mark.parametrize("action", ["1 / 0", "open('absent')"])
@pytest.mark.once
def test_failing_for_another_reason_is_no_refusal(action):
    probe = Probe("p", "", lambda trial: trial.refused(action, ["EPERM"]))
    assert outcome_of(probe, Policy()).status == "failed"


def test_tight_limits_and_the_users_workspace_are_left_out_of_the_probes(tmp_path):
    policy = Policy(workspace=tmp_path, workspace_mode="write", processes=1, noexec=True)
    assert outcome_of("files.noexec", policy).status == "passed"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.once
def test_a_probe_of_what_only_linux_has_does_not_apply_elsewhere(monkeypatch):
    monkeypatch.setattr("ringfence.verify.sys", types.SimpleNamespace(platform="darwin"))
    outcome = outcome_of("privilege.bpf", Policy())
    assert (outcome.status, outcome.detail) == ("not applicable", "only Linux has that")
