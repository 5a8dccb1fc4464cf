"""`basic` and `none`. They confine nothing, so every program here is harmless by itself."""

import os
import signal
import subprocess
import sys

import pytest
from leftovers import eventually, is_running

import ringfence
from ringfence import Gate, Policy, PolicyError, Sandbox, Unavailable

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("basic", "none"),
    pytest.mark.harmless,
]
only_basic = pytest.mark.only("basic")

DAEMON = "(env -i setsid sh -c 'echo $$; exec sleep 25 >&- 2>&-' &) | head -1"


def test_enforced_claims_no_isolation(backend):
    claimed = ringfence.run("true").enforced.keys() - {"timeout", "cpu_time", "output"}
    limits = {"memory", "processes", "disk", "open_files", "stack", "no_new_privileges"}
    assert claimed == (limits if backend == "basic" else set())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hide", ["x"]),
        ("read_only", True),
        ("noexec", True),
        ("allow_hosts", ["localhost:80"]),
        ("host_network", False),
        ("seccomp", "default"),
        ("drop_capabilities", True),
        ("explain", True),
        ("isolation", "container"),
        ("workspace_mode", "read"),
    ],
)
def test_a_named_field_that_it_cannot_enforce_is_refused(tmp_path, name, value):
    assert ringfence.run("true", workspace=tmp_path).ok
    with pytest.raises(Unavailable, match=f"^{name}: "):
        ringfence.run("true", workspace=tmp_path, **{name: value})


def test_a_named_field_that_asks_for_nothing_is_fine():
    lifted = {"seccomp": None, "read_only": False, "host_network": True, "memory": None}
    assert ringfence.run("true", **lifted).ok


def test_non_root_holds_only_for_a_caller_that_is_not_root():
    if os.geteuid():
        assert ringfence.run("true", non_root=True).ok
    else:
        with pytest.raises(Unavailable, match=r"^non_root: "):
            ringfence.run("true", non_root=True)


@pytest.mark.only("none")
def test_none_waives_the_default_limits_and_refuses_named_ones():
    assert ringfence.run_code("import time; x = b'x' * (300 << 20); time.sleep(0.1)").ok
    with pytest.raises(Unavailable, match=r"^memory: .*basic"):
        ringfence.run("true", memory=Policy().memory)


def test_the_environment_is_clean_and_its_folders_are_removed(monkeypatch):
    monkeypatch.setenv("CANARY", "x")
    with Sandbox() as box:
        assert "CANARY" not in box.run("env").stdout
        assert "CANARY" not in box.run_code("import os; print(os.environ)").stdout
        folders = box.run("touch ~/a $TMPDIR/a a; echo ~ $TMPDIR $PWD").check().stdout.split()
    assert len(folders) == 3 and not any(map(os.path.exists, folders))


@only_basic
@pytest.mark.parametrize(
    ("command", "fields", "reason"),
    [
        ("python -c 'import time; x = b\"x\" * (200 << 20); time.sleep(5)'", {"memory": "64MiB"}, "memory"),
        ("for n in $(seq 30); do sleep 5 & done; wait", {"processes": 10}, "processes"),
        ("for n in $(seq 8); do head -c 2M /dev/zero > $n; done; sleep 5", {"disk": "4MiB"}, "disk"),
        ("timeout 5 sh -c 'while :; do :; done'", {"cpu_time": 0.2}, "cpu"),
    ],
)  # fmt: skip
@pytest.mark.timing
def test_basic_stops_what_passes_a_limit(command, fields, reason):
    assert ringfence.run(command, **fields).reason == reason


@only_basic
def test_the_process_limit_never_counts_the_users_other_processes():
    code = "import resource as r; print(r.getrlimit(r.RLIMIT_NPROC))"
    bare = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert ringfence.run_code(code, processes=2).stdout == bare
    assert ringfence.run("ulimit -n; ulimit -s", open_files=50, stack="2MiB").stdout == "50\n2048\n"


@pytest.mark.parametrize("number", [0, signal.SIGSTOP, signal.SIGKILL])
def test_no_daemon_outlives_the_sandbox_whatever_happens_to_the_guest(number):
    with Sandbox() as box:
        daemon, guest = int(box.run(DAEMON).stdout), int(box.run("echo $PPID").stdout)
        assert is_running(daemon)
        os.kill(guest, number)
    assert not is_running(daemon) and not is_running(guest)


def test_no_daemon_outlives_a_caller_that_is_killed(backend):
    code = (
        f"import os, ringfence; box = ringfence.Sandbox(backend={backend!r})\n"
        f"print(box.run({DAEMON!r}).stdout, flush=True); os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert eventually(lambda: is_running(int(done.stdout)), is_=False) is False
    from ringfence.backends import scratch

    scratch.sweep()


def test_preload_is_imported_and_a_bad_interpreter_is_named():
    code = "import sys; print('wave' in sys.modules)"
    assert ringfence.run_code(code, preload=["wave"]).stdout == "True\n"
    with pytest.raises(PolicyError, match=r"^preload: .*no_such"):
        ringfence.run("true", preload=["no_such"])
    with pytest.raises(PolicyError, match=r"^python: "):
        ringfence.run("true", python="/bin/false")


@only_basic
def test_a_python_that_is_no_program_is_named(tmp_path):
    (python := tmp_path / "python").write_text("not a program")
    python.chmod(0o755)
    with pytest.raises(PolicyError, match=r"^python: can't run .*Exec format error"):
        ringfence.run("true", python=python)


def test_tools_work_where_the_sockets_path_is_too_long(tmp_path, monkeypatch):
    from ringfence.backends import scratch

    (deep := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(scratch, "parent", lambda: str(deep))
    gate = Gate()

    @gate.tool
    def echo(text: str) -> str:
        return text

    result = ringfence.run("ringfence-tool echo text=$PWD", grant=gate.grant(["echo"]))
    assert str(deep) in result.check().stdout


@only_basic
def test_an_elevation_shares_the_files(tmp_path):
    with Sandbox(workspace=tmp_path, approve=lambda _: True) as box:
        box.run("echo a | tee a ~/a").check()
        with box.elevate("more memory", 20, memory="1GiB"):
            assert box.run("cat a ~/a | tee b").stdout == "a\na\n"
        assert [change.path for change in box.changes()] == ["a", "b"]
