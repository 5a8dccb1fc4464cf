"""What is particular to gVisor. The host sees its kernel's processes, and none of the programs."""

import contextlib
import gzip
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import leftovers
import pytest
import sample_images
from refusals import READ_ONLY, refused

import ringfence
from ringfence import Policy, Sandbox, SandboxError, Unavailable
from ringfence.backends import programs, selection
from ringfence.backends.gvisor import backend

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("gvisor")]

HUMANEVAL = Path(
    os.environ.get("HUMANEVAL", Path(__file__).parents[3] / "shared/data/HumanEval.jsonl.gz")
)


def processes_named(name, beneath):
    found = []
    for pid in leftovers.descendants(beneath):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(name):
                found.append(pid)
    return found


def test_programs_run_on_gvisors_kernel_and_can_list_files():
    result = ringfence.run("uname -v; touch a; ls -l a >/dev/null && stat -c '%U %s' a").check()
    version, listed = result.stdout.splitlines()
    assert version != os.uname().version and listed.endswith(" 0")
    assert result.enforced["files"] == "gvisor+namespace"


def test_a_traceback_in_the_shell_does_not_hang():
    with Sandbox() as box:
        assert box.shell("python -c 'raise EOFError'").stdout.endswith("\nEOFError\n")


def test_the_host_holds_gvisor_itself_to_the_policy(tmp_path):
    for name in ("given", "kept"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "canary").write_text("canary")
    with Sandbox(read=[tmp_path / "given"]) as box:
        box.run("true").check()
        roots = [Path(f"/proc/{pid}/root") for pid in processes_named(b"runsc", os.getpid())]
        assert not any(os.path.exists(f"{root}{tmp_path}/kept") for root in roots)
        [served] = [root for root in roots if os.path.exists(f"{root}{tmp_path}/given/canary")]
        assert os.statvfs(f"{served}{tmp_path}/given").f_flag & os.ST_RDONLY
        assert os.listdir(served / "proc") == []
        for root in roots:
            status = (root.parent / "status").read_text()
            assert "\nUid:\t0\t" not in status and "\nSeccomp:\t2" in status


def test_the_hosts_edits_show_in_a_granted_folder(tmp_path):
    (tmp_path / "note").write_text("old")
    with Sandbox(read=[tmp_path]) as box:
        assert box.run(["cat", tmp_path / "note"]).stdout == "old"
        (tmp_path / "new").write_text("newer")
        (tmp_path / "new").rename(tmp_path / "note")
        assert box.run(["cat", tmp_path / "note"]).stdout == "newer"


def test_a_job_reaches_neither_the_guest_nor_its_way_into_the_workspace():
    code = """
import glob, resource
print(open("given").read(), glob.glob("/proc/1/fd/*") + glob.glob("/proc/1/task/*/fd/*"))
for path in ("new", "/.ringfence/seed/new", "/dev/new", "/proc/1/mem"):
    try:
        open(path, "w")
        print(path)
    except OSError:
        pass
resource.setrlimit(resource.RLIMIT_RSS, (1, 1))
"""
    result = ringfence.run_code(code, read_only=True, files={"given": "text"})
    assert result.stdout == "text []\n" and "not allowed" in result.stderr


def test_a_timeout_ends_only_its_own_processes():
    with Sandbox() as box:
        box.run("sleep 25 &").check()
        assert box.run("setsid sleep 26 & sleep 27", timeout=2).reason == "timeout"
        assert box.run("cat /proc/[0-9]*/cmdline").stdout.count("sleep\0") == 1


@pytest.mark.timing
def test_memory_that_is_taken_in_one_call_is_stopped():
    code = "import mmap, time; mmap.mmap(-1, 1 << 30, 0x8022); time.sleep(10)"  # MAP_POPULATE
    assert ringfence.run_code(code, memory="64MiB").reason == "memory"


@pytest.mark.timing
def test_usage_is_the_programs_and_cpus_holds():
    spin = (
        "import time\nheld = b'x' * (40 << 20)\nend = time.time() + 2\nwhile time.time() < end: 0"
    )
    usage = ringfence.run_code(spin, cpus=0.2).check().usage
    assert 0.05 < usage.cpu_time < 0.3 * usage.wall_time
    assert 40 << 20 <= usage.peak_memory < 80 << 20


def test_the_death_of_gvisor_is_an_error():
    with Sandbox() as box:
        sleeper = box.spawn("sleep 25")
        for pid in processes_named(b"runsc-sandbox", os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with pytest.raises(SandboxError, match="died"):
            sleeper.wait()


def test_it_ends_with_its_caller():
    code = "import ringfence; ringfence.Sandbox(backend='gvisor').spawn('echo; sleep 25'); print()"
    argv = [sys.executable, "-uc", f"{code}; input()"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        family = leftovers.descendants(caller.pid)
        assert processes_named(b"runsc-sandbox", caller.pid)
        caller.kill()
    assert leftovers.eventually(lambda: not any(map(leftovers.is_running, family)))


@pytest.mark.parametrize("name", ["python", "busybox"])
def test_an_image_gives_its_root_environment_and_folder(name):
    image = sample_images.real(name)
    with Sandbox(image=image) as box:
        said = box.run("pwd; echo $GREETING; echo more >>/etc/test-image; cat /etc/test-image")
        assert said.stdout.split() == ["/app", "hello", name, "more"]
        assert box.run_code("open('made', 'w'); print(6 * 7)").stdout == "42\n"
        assert [change.path for change in box.changes()] == ["made"]
    read_only = ringfence.run("cat /etc/test-image; touch /etc/x", image=image, read_only=True)
    assert read_only.stdout == f"{name}\n" and refused(read_only, READ_ONLY)


@pytest.mark.parametrize(
    "fields",
    [
        {"host_network": True},
        {"devices": ["/dev/null"]},
        {"explain": True},
        {"drop_capabilities": False},
        {"no_new_privileges": False},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_it_cannot_do_is_refused_by_name(fields):
    selection.prepare(Policy())  # A cached blueprint must not stand in.
    with pytest.raises(Unavailable, match=f"^{next(iter(fields))}: "):
        ringfence.run("true", **fields)


def test_a_socket_of_the_hosts_is_refused_by_name(tmp_path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "socket"))
        with pytest.raises(Unavailable, match=r"^write: gVisor can't connect"):
            ringfence.run("true", write=[tmp_path / "socket"])
        assert ringfence.run("true", write=[tmp_path]).ok


def test_doctor_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(programs, "FOLDERS", [])
    [finding] = backend.Gvisor().diagnose()
    assert not finding.ok and finding.fix.endswith("\nsudo apt install runsc")


def test_a_runsc_that_is_too_old_is_refused_with_the_fix(monkeypatch, tmp_path):
    (tmp_path / "runsc").write_text("#!/bin/sh\necho runsc version 0.0~20221219.0\n")
    (tmp_path / "runsc").chmod(0o755)
    monkeypatch.setattr(programs, "FOLDERS", [str(tmp_path)])
    with pytest.raises(Unavailable, match=r"^backend: .* 20221219, .*install release 20230227"):
        backend.Gvisor().prepare(Policy())
    assert "20230227 or later" in backend.Gvisor().diagnose()[-1].fix


def test_humaneval_passes():
    if not HUMANEVAL.exists():
        pytest.skip("set HUMANEVAL to the path of HumanEval.jsonl.gz")
    with gzip.open(HUMANEVAL) as lines:
        problems = [json.loads(line) for line in lines][
            :: 1 if os.environ.get("EVERY_PROBLEM") else 24
        ]
    parts = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})"
    jobs = [{"id": each["task_id"], "code": parts.format(**each)} for each in problems]
    assert [result.id for result in ringfence.run_many(jobs, workers=2) if not result.ok] == []
