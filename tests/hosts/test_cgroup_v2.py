"""Cgroup v2, systemd and AppArmor, which most users have. It takes one boot of each kernel."""

import itertools
import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts import verdict, vm

from ringfence.backends.labels import PROFILE

BOOT_TIME = 900
pytestmark = pytest.mark.timeout(BOOT_TIME + 60)

HERE = Path(__file__).parent
ALL = ["cpu", "cpuacct", "memory", "pids"]
USER, ROOT = f"User={vm.USER}", "User=root"
DELEGATE, LOGIN = "Delegate=yes", "PAMName=login"

ALONE = [sys.executable, str(HERE / "placement.py")]
UNDER_A_SHELL = ["sh", "-ec", shlex.join(ALONE) + "; true"]
IN_A_TERMINAL = ["systemd-run", "--quiet", "--user", "--scope"]
SUITE = [
    *("env", "CI=1", "RINGFENCE_TEST_RERUNS=0"),
    *("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest"),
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
BACKENDS = ("native", "landlock")
# These measure a speed, or are slow under emulation and rest on no part of the kernel.
SKIPPED = [
    *verdict.RATES,
    *("limits.fork_bomb", "limits.stack", "limits.output", "network.host_header", "network.secret"),
    *("the user has a name*", "a slow thread*", "a character split*", "no wrapper*"),
]
# Emulation is slow, so only a user's `landlock` on 6.1, with the oldest ABI, gets these too.
EXTRAS = [
    *("network.*", "host.environment", "host.see_process", "persistence.files", "files.link"),
    *("files.noexec", "files.read_only", "files.write_readable", "privilege.no_new_privs"),
    *("privilege.keyring", "privilege.bpf", "privilege.io_uring", "privilege.mount"),
    *("limits.timeout", "limits.cpu_time", "limits.open_files", "a *"),
]
FEWER = verdict.checkup(*BACKENDS, skip=[f"*:{name}" for name in SKIPPED + EXTRAS])
MORE = verdict.checkup(
    *BACKENDS, skip=[f"*:{name}" for name in SKIPPED] + [f"native:{name}" for name in EXTRAS]
)
LIMITED = [*IN_A_TERMINAL, "--property=MemoryMax=1G", *UNDER_A_SHELL]
LOAD_PROFILES = [
    *("sh", "-ec"),
    f"apparmor_parser -r {shlex.quote(PROFILE)}; "
    "echo 'abi <abi/3.0>, profile lenient flags=(complain) {}' | apparmor_parser -r",
]
LABELLED = [sys.executable, str(HERE / "labelled.py")]
SERVICES = {
    "6.1": {
        "suite": (SUITE, USER, DELEGATE),
        "root": (FEWER, ROOT, DELEGATE),
        "user": (MORE, USER, DELEGATE),
        "profiles": (LOAD_PROFILES, ROOT),
        "labels": (LABELLED, USER, DELEGATE),
    },
    "6.12": {
        "delegated": (ALONE, USER, DELEGATE),
        "not delegated": (ALONE, USER),
        "shared": (UNDER_A_SHELL, USER, DELEGATE),
        "login": (UNDER_A_SHELL, USER, LOGIN),
        "terminal": ([*IN_A_TERMINAL, *UNDER_A_SHELL], USER, LOGIN),
        "limited": (LIMITED, USER, LOGIN),
        "root login": (UNDER_A_SHELL, ROOT, LOGIN),
        "suite": (SUITE, ROOT, DELEGATE),
        "root": (FEWER, ROOT, DELEGATE),
        "user": (FEWER, USER, DELEGATE),
    },
}

on_each_kernel = pytest.mark.parametrize("kernel", vm.KERNELS)
as_each_user = pytest.mark.parametrize("who", ["root", "user"])


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    """Boot the guests side by side; give the output of a service, which must have succeeded."""
    verdict.require(vm.missing())
    with ThreadPoolExecutor() as threads:
        boots = {
            kernel: threads.submit(
                vm.boot,
                kernel,
                tmp_path_factory.mktemp("guest"),
                {name: vm.service(*service) for name, service in services.items()},
                BOOT_TIME,
            )
            for kernel, services in SERVICES.items()
        }

    def output(name, kernel="6.12"):
        outcome = boots[kernel].result()[name]
        if outcome.status != 0:
            pytest.fail(outcome.output, pytrace=False)
        return outcome.output

    return output


@on_each_kernel
@as_each_user
def test_auto_takes_native(guest, kernel, who):
    report = verdict.parse(guest(who, kernel))
    assert report["uid"] == {"root": 0, "user": vm.UID}[who]
    assert report["abi"] == {"6.1": 2, "6.12": 6}[kernel]
    assert report["auto"] == report["container"] == "native"


@on_each_kernel
@as_each_user
@pytest.mark.parametrize("name", BACKENDS)
def test_the_probes_and_the_ordinary_cases_pass(guest, kernel, who, name):
    report = verdict.parse(guest(who, kernel))
    assert verdict.faults(report, name) == {}
    assert report[name]["enforced"]["memory"] == report[name]["enforced"]["processes"] == "cgroup"


@pytest.mark.timing
def test_the_limits_that_take_time_hold(guest):
    """One test for all, since a rerun boots the guests again."""
    for kernel, who, name in itertools.product(vm.KERNELS, ["root", "user"], BACKENDS):
        report = verdict.parse(guest(who, kernel))
        assert verdict.faults(report, name, timing=True) == {}, (kernel, who, name)


@on_each_kernel
def test_cgroups_and_sandboxes_work_in_a_delegated_group(guest, kernel):
    summary = guest("suite", kernel).splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary


def test_a_caller_alone_in_its_group_steps_into_a_leaf_with_its_children(guest):
    report = json.loads(guest("delegated"))
    assert [report["after"]] == report["children"] == [report["before"] + "/ringfence.caller"]
    assert (report["controllers"], report["joins"], report["problem"]) == (ALL, True, "")


@pytest.mark.parametrize("session", ["login", "terminal", "root login"])
def test_a_login_session_gets_a_scope_from_systemd(guest, session):
    report = json.loads(guest(session))
    scope = Path(report["after"]).parent
    assert report["before"].endswith(".scope")
    assert scope.match("ringfence-*.scope")
    assert scope.is_relative_to(Path(report["before"]).parent)
    assert report["children"] == [report["after"]]
    assert (report["controllers"], report["joins"]) == (ALL, True)


@pytest.mark.parametrize("place", ["not delegated", "shared", "limited"])
def test_elsewhere_a_caller_stays_put_and_is_told_the_fix(guest, place):
    report = json.loads(guest(place))
    assert [report["before"]] == [report["after"]] == report["children"]
    assert "memory" not in report["controllers"]
    assert "memory" in report["problem"]
    assert "Delegate=yes" in report["fix"]


@pytest.fixture(scope="module")
def labelled(guest):
    guest("profiles", "6.1")
    return verdict.parse(guest("labels", "6.1"))


def test_the_shipped_profile_refuses_what_is_allowed_without_it(labelled):
    assert labelled["without"] == ["unconfined allowed allowed", None]
    assert labelled["fork"] == ["ringfence (enforce) refused refused", "apparmor"]
    assert labelled["exec"][0] == "ringfence (enforce)\ncat: /proc/cmdline: Permission denied"


def test_a_shell_files_and_a_timeout_work_under_the_shipped_profile(labelled):
    assert labelled["lasting"] == [["ringfence", "(enforce)", "x"], "timeout"]


@pytest.mark.parametrize(
    ("label", "refusal"),
    [
        ("absent", 'apparmor: the profile "absent" is not loaded'),
        ("lenient", "apparmor: lenient is not enforced; the kernel shows lenient (complain)"),
        ("unconfined", "apparmor: unconfined is not enforced"),
        ("selinux", "selinux: SELinux is not enforcing"),
    ],
)
def test_a_label_that_would_not_confine_is_refused(labelled, label, refusal):
    assert labelled[label].startswith(f"Unavailable: {refusal}")
