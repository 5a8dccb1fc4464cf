import json
import os
import subprocess
import sys
import tempfile
import types

import matrix
import pytest

from ringfence import Policy
from ringfence.verify import verify
from ringfence.verify.host import VARIABLE
from ringfence.verify.table import PROBES, Probe
from ringfence.verify.wasm import table as wasm

pytestmark = pytest.mark.usefixtures("backend")

# Their controls depend on the host: its load, its disk, and what its kernel lets this user do.
MAY_BE_UNTESTED = {
    *("limits.cpus", "limits.disk_rate", "privilege.root"),
    *("privilege.user_namespace", "privilege.mount") * (not os.environ.get("CI")),
    *("privilege.bpf", "privilege.io_uring", "privilege.keyring"),
}


def command(*flags):
    argv = [sys.executable, "-m", "ringfence", "verify", *flags]
    return subprocess.run(argv, capture_output=True, text=True)


def is_as_listed(probe, backend):
    gap = matrix.gap_for(backend, "probes", {probe["name"]})
    if probe["status"] == "untested":
        return probe["name"] in MAY_BE_UNTESTED
    if probe["status"] == "passed":
        return not gap or gap.get("varies", False)
    return bool(gap) and probe["status"] == gap["outcome"]


def outcome_of(probe, policy):
    if isinstance(probe, str):
        [probe] = [each for each in PROBES if each.name == probe]
    [outcome] = verify(policy, [probe]).outcomes
    return outcome


@pytest.mark.harmless
def test_every_protection_holds_but_for_the_listed_gaps(backend):
    done = command("--json", "--backend", backend)
    report = json.loads(done.stdout)
    expected = sorted(wasm.PROBES if backend == "wasm" else PROBES, key=lambda probe: probe.alone)
    assert [probe["name"] for probe in report["probes"]] == [probe.name for probe in expected]
    unlisted = [str(probe) for probe in report["probes"] if not is_as_listed(probe, backend)]
    assert not unlisted, "\n".join(unlisted)
    assert (done.returncode, report["ok"]) == ((1, False) if report["failed"] else (0, True))
    assert report["backend"] == backend and (report["ok"] or backend in matrix.UNCONFINED)


@pytest.mark.once
def test_a_hole_shows_in_the_table_and_the_exit_status():
    few = "import ringfence.verify.table as t, ringfence.verify as v; v.verify.__defaults__ = ([p for p in t.PROBES if 'host.' in p.name],)"
    argv = [sys.executable, "-c", f"{few}; from ringfence.cli import main; main()", "verify"]
    done = subprocess.run([*argv, "--pass-env", VARIABLE], capture_output=True, text=True)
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
