"""The Ray engine. What needs a cluster is in `on_ray_cluster.py`, which `on_a_cluster` runs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import leftovers
import pytest

from ringfence import Policy, PolicyError, Secret, Unavailable, run_many, waiting
from ringfence.batch.ray import messages
from ringfence.network.rules import Refused, Rules
from ringfence.policy.hosts import parse_host

HERE = Path(__file__).resolve().parent


def on_a_cluster(markers):
    """The exit status of a pytest that runs the tests that `markers` selects."""
    leftovers.require("ray", "unshare", "ip")
    # Ray asks metadata services and probes an outside address, so it gets loopback and no more.
    # The pid namespace ends all of it, however the tests end.
    unshare, shed = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"], ""
    if os.getuid() != 0:
        unshare += ["--map-current-user", "--keep-caps"]
        shed = "setpriv --inh-caps=-all --ambient-caps=-all"
    # Not `tmp_path`, which is too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "PYTEST_"))} | {
            "HOME": home,
            "PATH": os.environ["PATH"] + ":/usr/sbin",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_raylet_start_wait_time_s": "120",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
        }
        argv = [*unshare, "sh", "-c", f'ip link set lo up && {shed} "$@"; exit $?', "sh"]
        argv += [sys.executable, "-m", "pytest", "-vv", "-ra", "--durations=5", "--noconftest"]
        argv += ["-p", "pytest_timeout", "-p", "no:cacheprovider", "-o", "addopts="]
        argv += ["-o", "markers=timing", "-m", markers, "--timeout=300"]
        argv += [f"--basetemp={home}/tests", HERE / "on_ray_cluster.py"]
        return subprocess.run(argv, env=env, stdin=subprocess.DEVNULL).returncode


@pytest.mark.timeout(900)
def test_on_a_cluster():
    assert on_a_cluster("not timing") == 0


@pytest.mark.timeout(400)
@pytest.mark.timing
def test_on_a_cluster_that_loses_a_busy_node():
    assert on_a_cluster("timing") == 0


def test_ray_is_not_imported_until_it_is_used():
    code = (
        "import sys, ringfence, ringfence.batch.ray\n"
        "[result] = ringfence.run_many([{'code': 'pass'}])\n"
        "assert result.ok and 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_wrong_engine_is_named():
    with pytest.raises(PolicyError, match=r'engine: "rey".*did you mean "ray"'):
        run_many([], engine="rey")


@pytest.mark.parametrize("address", ["", "local"])
def test_no_cluster_is_ever_started(monkeypatch, address):
    leftovers.require("ray")
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(Unavailable, match="ringfence starts none; set RAY_ADDRESS"):
        run_many([], engine="ray")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(Unavailable, match=r'run: .* "ray>='):
        run_many([], engine="ray")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((name, HERE) for name in ("workspace", "read", "write", "image")),
        ("seccomp", __file__),
        ("host_network", True),
        *(("allow_hosts", rule) for rule in ("example.com:8265", "10.0.0.0/8:6379", "*:10001")),
    ],
)
def test_what_would_mean_something_else_on_a_node_is_refused_by_name(field, value):
    with pytest.raises(PolicyError, match=f"^{field}: .*Ray"):
        run_many([], engine="ray", **{field: value})


def test_secrets_are_the_callers_and_never_a_nodes(monkeypatch):
    policy = Policy(secrets={"TOKEN": Secret("example.com")})
    monkeypatch.setenv("TOKEN", "ours")
    assert messages.policy_for_nodes(policy).secrets["TOKEN"] == Secret("example.com", "ours")
    monkeypatch.delenv("TOKEN")
    with pytest.raises(PolicyError, match="TOKEN has no value"):
        messages.policy_for_nodes(policy)


@pytest.mark.parametrize("address", ["10.0.0.7", "127.0.0.1", "127.0.0.2"])
def test_no_rule_opens_a_machine_of_the_cluster(address):
    def decide(policy):
        rules = Rules(policy.allow_hosts, policy.deny_hosts, policy.pin_hosts)
        rules.check_address("example.com", 443, parse_host(address))

    policy = Policy(allow_hosts="example.com", pin_hosts={"example.com": address})
    decide(policy)
    with pytest.raises(Refused, match="deny_hosts"):
        decide(messages.deny_nodes(policy, ["10.0.0.7"]))


def test_a_job_takes_only_so_much_from_the_callers_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "MAX_SENT", 4096)
    (tmp_path / "a").write_bytes(bytes(3000))
    job = {"files": {"a": tmp_path / "a"}}
    assert bytes(3000) in waiting.block(messages.pack(job))["files"]["a"]
    with pytest.raises(PolicyError, match="snapshot: a job can take at most 4"):
        waiting.block(messages.pack(job | {"snapshot": tmp_path / "a"}))
