import contextlib
import ctypes
import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import leftovers
import matrix
import pytest
from leftovers import eventually

import ringfence
from ringfence import Busy, Sandbox, SandboxError, loop
from ringfence.sandbox import pool

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def caller(backend):
    def start(code):
        argv = [sys.executable, "-c", matrix.preamble(backend) + code]
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    return start


def started(stat):
    return stat.rpartition(")")[2].split()[19]


def test_nothing_of_one_run_reaches_the_next():
    places = "$TMPDIR/x ~/x /dev/shm/x x"
    for _ in range(6):
        assert ringfence.run(f"ls {places} 2>/dev/null; touch {places}").check().stdout == ""


def test_no_message_queue_of_one_run_reaches_the_next():
    # Made with IPC_CREAT | IPC_EXCL. With no namespace to hold it, it must be refused.
    key = 0x7200_0000 + os.getpid()
    code = f"import ctypes; c = ctypes.CDLL(None, use_errno=True); print(ctypes.get_errno() if c.msgget({key}, 0o3600) < 0 else 0)"
    results = [ringfence.run_code(code) for _ in range(3)]
    fine = [0] if results[0].backend == "native" else [0, errno.EPERM, errno.ENOSYS, errno.EACCES]
    libc = ctypes.CDLL(None)
    leaked = libc.msgctl(libc.msgget(key, 0), 0, None) == 0  # IPC_RMID
    assert not leaked and {int(result.stdout) for result in results} <= set(fine)


def a_spare_is_ready():
    with loop.lock:
        return any(spare.ready for bucket in pool._buckets.values() for spare in bucket.spares)


class Seen(Exception):
    """Ends a run from its `on_output`."""


@pytest.mark.harmless
def test_a_spare_serves_another_timeout_input_and_variable():
    for _ in range(3):
        ringfence.run("true")
    eventually(a_spare_is_ready)
    # Told apart by their start, since only root may look at a guest's namespaces.
    spares = set()
    for pid in leftovers.sandboxed(os.getpid()):
        with contextlib.suppress(OSError):  # A used one may still have been on its way out.
            spares.add(started(Path(f"/proc/{pid}/stat").read_text()))
    time.sleep(2 / os.sysconf("SC_CLK_TCK"))  # A new one would start on a later tick.
    guests = []

    def look(*_):
        eventually(lambda: leftovers.count("sleep"), is_=1)
        for pid in leftovers.sandboxed(os.getpid()):
            if leftovers.count("sleep", beneath=pid):
                guests.append(started(Path(f"/proc/{pid}/stat").read_text()))
        raise Seen

    with pytest.raises(Seen):
        ringfence.run(
            "sleep 25 & echo; wait", timeout=27, stdin="a", env={"A": "b"}, on_output=look
        )
    assert guests[0] in spares


@pytest.mark.harmless
def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
    for _ in range(5):
        ringfence.run("true")
    assert eventually(lambda: leftovers.sandboxed(os.getpid()), is_=[]) == []


def test_the_cap_on_live_sandboxes(monkeypatch):
    monkeypatch.setenv("RINGFENCE_MAX_SANDBOXES", "1")
    with Sandbox(), pytest.raises(Busy, match="RINGFENCE_MAX_SANDBOXES"):
        ringfence.run("true")
    assert ringfence.run("true").ok


@pytest.mark.harmless
def test_killing_the_caller_leaves_no_process_and_the_next_start_sweeps(state_home, caller):
    with caller(
        "import ringfence, os, time\n"
        "box = ringfence.Sandbox(disk=None)\n"
        "box.run('touch canary; setsid sleep 25 &')\n"
        "if os.fork() == 0: time.sleep(25); os._exit(0)\n"
        "print(flush=True); time.sleep(25)"
    ) as doomed:
        doomed.stdout.readline()
        eventually(lambda: leftovers.count("sleep", beneath=doomed.pid), is_=1)
        pids = leftovers.descendants(doomed.pid)
        [fork] = [pid for pid in pids if "time.sleep" in leftovers.command_line(pid)]
        held = [target for _, target in leftovers.descriptors(doomed.pid)]
        folders = [path for path in held if "/ringfence-" in path.removeprefix(state_home)]
        assert folders and leftovers.count("sleep", beneath=doomed.pid) == 1
        doomed.kill()
        assert eventually(lambda: list(filter(leftovers.is_running, pids)), is_=[fork]) == [fork]
        os.kill(fork, signal.SIGKILL)
    with caller("import ringfence; ringfence.run('true')") as sweeper:
        assert sweeper.wait() == 0
    assert not any(map(os.path.exists, folders))


@pytest.mark.harmless
def test_a_python_that_spawns_no_session_keeps_its_sandbox_through_ctrl_c(caller):
    # As conda builds it.
    with caller(
        "import os, ringfence, signal\n"
        "def spawn(*arguments, setsid=False, real=os.posix_spawn, **rest):\n"
        "    if setsid: raise NotImplementedError\n"
        "    return real(*arguments, **rest)\n"
        "os.posix_spawn = spawn; os.setpgid(0, 0); signal.signal(signal.SIGINT, lambda *_: None)\n"
        "with ringfence.Sandbox() as box:\n"
        "    os.killpg(os.getpid(), signal.SIGINT); print(box.run('echo alive').stdout, end='')"
    ) as process:
        assert process.stdout.read() == "alive\n"


def test_a_fork_of_the_caller_gets_its_own_sandboxes(caller):
    with caller(
        "import ringfence, os\n"
        "box = ringfence.Sandbox()\n"
        "for _ in range(3): ringfence.run('true')\n"
        "if (child := os.fork()) == 0:\n"
        "    print(ringfence.run('echo child').stdout, end='')\n"
        "    try: box.run('true')\n"
        "    except ringfence.SandboxError as error: print('fork' in str(error))\n"
        "    box.close(); raise SystemExit\n"
        "os.waitpid(child, 0); print(box.run('echo box').stdout + ringfence.run('echo parent').stdout, end='')"
    ) as process:
        assert process.stdout.read() == "child\nTrue\nbox\nparent\n"


def test_a_dead_fork_server_or_guest_is_an_error_once_and_then_replaced(backend, monkeypatch):
    if backend in matrix.ENGINES:  # A spare starts alongside there, and could be the one killed.
        monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
    with Sandbox() as box:
        guest = leftovers.sandboxed(os.getpid())[0]
        parent = int(Path(f"/proc/{guest}/stat").read_text().rpartition(")")[2].split()[1])
        os.kill(parent if backend == "native" else guest, signal.SIGKILL)
        with pytest.raises(SandboxError, match="machine ended" if backend == "qemu" else "died"):
            box.run("sleep 20")
    assert ringfence.run("true").ok


@pytest.mark.harmless
def test_an_interrupt_ends_the_run_and_keeps_the_sandbox(caller):
    with caller(
        "import ringfence\n"
        "with ringfence.Sandbox() as box:\n"
        "    try: box.run('echo; sleep 25', on_output=lambda *_: print(flush=True))\n"
        "    except KeyboardInterrupt: print(box.run('echo on').stdout, end='', flush=True); input()"
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "on\n"
        assert leftovers.count("sleep") == 0
        process.stdin.write("\n")
