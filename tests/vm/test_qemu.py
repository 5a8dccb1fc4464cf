"""What is particular to `qemu`. A machine is slow to emulate, so each test asks much of one."""

import errno
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import leftovers
import pytest
import sample_images

import ringfence
from ringfence import Sandbox, SandboxError, Unavailable
from ringfence.backends import scratch
from ringfence.sandbox import pool

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("qemu")]

DATA = Path(
    os.environ.get("HUMANEVAL", Path(__file__).parents[3] / "shared/data/HumanEval.jsonl.gz")
)


def monitors(beneath=None):
    pids = filter(leftovers.is_running, leftovers.descendants(beneath or os.getpid()))
    return [pid for pid in pids if leftovers.name_of(pid).startswith("qemu-system")]


def refusal(action):
    with pytest.raises(OSError) as caught:
        action()
    return caught.value.errno


@pytest.fixture(autouse=True)
def no_spares(monkeypatch):
    monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
    pool.drain()


def test_clones_have_their_own_randomness_the_right_time_and_no_network_device():
    code = """
import os, random, socket, time
print(os.urandom(16).hex(), random.random(), time.time(), os.uname().release)
print(socket.if_nameindex(), time.monotonic())
"""
    seen = set()
    for _ in range(2):
        with Sandbox() as box:
            before = time.time()
            first, second = box.run_code(code).check().stdout.splitlines()
            kernels, pythons, now, release = first.split()
            assert before - 1 < float(now) < time.time()
            assert release != os.uname().release
            assert second.startswith("[(1, 'lo')]")
            [monitor] = monitors()
            assert b"-incoming" in Path(f"/proc/{monitor}/cmdline").read_bytes()
        pool.drain()
        seen |= {kernels, pythons}
    assert len(seen) == 4


def test_the_host_enforces_the_policy_on_qemu_itself(tmp_path):
    """A guest whose kernel is taken can ask QEMU for no more than is looked at here."""
    work, shown, private = tmp_path / "work", tmp_path / "shown", tmp_path / "private"
    for folder in (work / ".git/hooks", work / "secrets", shown, private):
        folder.mkdir(parents=True)
        (folder / "file").write_text("canary")
    fields = {"workspace": work, "workspace_mode": "write", "hide": [work / "secrets"]}
    with Sandbox(read=[shown], **fields) as box:
        assert box.run(f"cat {shown}/file; touch made; chmod u+s made").stdout == "canary"
        assert not (work / "made").stat().st_mode & 0o4000
        [monitor] = monitors()
        root = Path(f"/proc/{monitor}/root")

        def seen(path):
            return Path(f"{root}/view/root{path}")

        assert seen(work / "made").exists()
        assert seen(shown / "file").read_text() == "canary"
        assert not seen(private).exists()
        assert os.listdir(seen(work / "secrets")) == os.listdir(root / ".ringfence/run") == []
        for path in (shown / "file", work / ".git/hooks/file"):
            assert refusal(lambda: seen(path).write_text("changed")) == errno.EROFS  # noqa: B023
        assert all(os.statvfs(root / p).f_flag & os.ST_RDONLY for p in ("usr", "boot", "snapshot"))
        assert not (root / "tmp").exists()
        assert sorted(os.listdir(root / "dev")) == ["null", "urandom"]

        status = leftovers._status(monitor)
        assert (status["NoNewPrivs"], status["CapEff"]) == (["1"], ["0" * 16])
        assert int(status["Seccomp_filters"][0]) >= 2
        assert "0" not in status["Uid"]
        for kind in ("net", "pid", "ipc", "user"):
            assert os.readlink(f"/proc/{monitor}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")

        os.kill(monitor, signal.SIGKILL)
        with pytest.raises(SandboxError, match="virtual machine ended"):
            box.run("true")


def test_a_machine_ends_with_its_caller():
    code = "import ringfence; box = ringfence.Sandbox(backend='qemu'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as caller:
        caller.stdout.readline()
        [monitor] = monitors(caller.pid)
        caller.kill()
    assert leftovers.eventually(lambda: not leftovers.is_running(monitor))
    scratch.sweep()


def test_a_sandbox_works_from_shell_to_commit(tmp_path):
    (tmp_path / "old").write_text("old\n")
    gate = ringfence.Gate()

    @gate.tool()
    def double(n: int) -> int:
        return 2 * n

    roomy = {"timeout": 300, "cpu_time": 300}  # Emulation on a busy host is slow.
    with Sandbox(workspace=tmp_path, grant=gate.grant(["double"]), memory="128MiB", **roomy) as box:
        box.shell("export A=1; echo new >new; rm old")
        assert box.shell("echo $A").stdout.strip() == "1"
        box.run_cell("from ringfence_tools import double")
        assert box.run_cell("double(n=21)").value == "42"
        box.files.write("written", "text")
        assert os.listdir(tmp_path) == ["old"]
        box.commit()
    assert sorted(os.listdir(tmp_path)) == ["new", "written"]


@pytest.mark.timing
def test_a_sandbox_and_its_changes_outlive_its_limits(tmp_path):
    with Sandbox(workspace=tmp_path, memory="128MiB") as box:
        box.files.write("written", "text")
        assert box.run_code("bytearray(b'x') * (200 << 20)").reason == "memory"
        assert box.run("sleep 20", timeout=0.5).reason == "timeout"
        box.commit()
    assert os.listdir(tmp_path) == ["written"]


@pytest.mark.parametrize("kind", ["python", "busybox"])
def test_an_image_is_the_root(kind):
    with Sandbox(image=sample_images.real(kind)) as box:
        line = "test -f /etc/test-image && touch /etc/new made && echo $GREETING $PWD"
        assert box.run(line).stdout == "hello /app\n"
        assert box.run_code("print(6 * 7)").stdout == "42\n"
        assert [change.path for change in box.changes()] == ["made"]


def test_a_sample_of_humaneval_passes():
    if not DATA.exists():
        pytest.skip("set HUMANEVAL to the path of HumanEval.jsonl.gz")
    with gzip.open(DATA) as lines:
        problems = [json.loads(line) for line in lines][
            :: 1 if os.environ.get("EVERY_PROBLEM") else 8
        ]
    with Sandbox() as box:
        for each in problems:
            check = f"\n{each['test']}\ncheck({each['entry_point']})"
            assert box.run_code(each["prompt"] + each["canonical_solution"] + check).ok
        assert not box.run_code(each["prompt"] + "    return None" + check).ok


@pytest.mark.parametrize("fields", [{"host_network": True}, {"devices": ["/dev/zero"]}])
def test_what_a_machine_cannot_have_is_refused(fields):
    with pytest.raises(Unavailable, match=f"^{next(iter(fields))}: "):
        ringfence.run("true", **fields)
