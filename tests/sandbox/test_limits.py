import signal

import pytest

import ringfence
from ringfence import Sandbox

pytestmark = pytest.mark.usefixtures("backend")

MIB = 1 << 20
HOLD = "import time; x = b'x' * ({} << 20); time.sleep(0.5); print('held')"
SPIN = "import time\nwhile time.process_time() < {}: pass"
# `basic` counts processes by sampling, so it sees only an excess that lasts.
UNTIL_SAMPLED = {"basic": 1}
FORK = """
import os, time
for _ in range({}):
    if os.fork() == 0:
        time.sleep(5); os._exit(0)
print('forked')
"""


@pytest.mark.harmless
@pytest.mark.timing
def test_a_timeout_keeps_pythons_output():
    result = ringfence.run_code("import time; print('a', end=''); time.sleep(20)", timeout=1)
    assert (result.reason, result.stdout, result.signal) == ("timeout", "a", signal.SIGKILL)
    assert "`timeout`" in result.message
    assert (
        ringfence.run("python -c 'import time; print(1); time.sleep(20)'", timeout=2).stdout
        == "1\n"
    )


@pytest.mark.harmless
@pytest.mark.timing
def test_cpu_time_counts_the_whole_tree_and_no_waiting(backend):
    assert ringfence.run("sleep 0.6", cpu_time=0.3).ok
    command = f"for i in 1 2 3 4 5 6; do python -c '{SPIN.format(0.2)}'; done"
    allowed = ringfence.run(command, cpu_time=10)
    # On gVisor, a program's own clock also counts its waits, and usage counts gVisor's own work.
    least, most = (0.5, 4) if backend == "gvisor" else (1.1, 2)
    assert allowed.ok and least < allowed.usage.cpu_time < most
    stopped = ringfence.run(command, cpu_time=0.5)
    assert stopped.reason == "cpu" and "`cpu_time`" in stopped.message


@pytest.mark.harmless
@pytest.mark.timing
def test_cpu_time_counts_children_that_nobody_waits_for():
    code = f"""
import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range(40):
    if os.fork() == 0:
        exec({SPIN.format(0.1)!r}); os._exit(0)
    time.sleep(0.2)
"""
    assert ringfence.run_code(code, cpu_time=0.5).reason == "cpu"


@pytest.mark.harmless
@pytest.mark.timing
def test_cpus_is_a_share_of_the_clock():
    result = ringfence.run_code(SPIN.format(0.4), cpus=0.25)
    assert result.ok and result.usage.cpu_time / result.usage.wall_time < 0.4


@pytest.mark.harmless
@pytest.mark.timing
def test_memory():
    allowed = ringfence.run_code(HOLD.format(100))
    assert allowed.ok and 99 * MIB < allowed.usage.peak_memory < 130 * MIB
    stopped = ringfence.run_code(HOLD.format(100), memory="64MiB")
    assert (stopped.reason, stopped.stdout) == ("memory", "")
    assert "64" in stopped.message and "`memory`" in stopped.message


@pytest.mark.harmless
@pytest.mark.timing
def test_memory_is_for_the_whole_tree():
    command = f'for i in 1 2 3 4; do python -c "{HOLD.format(40).replace("0.5", "2")}" & done; wait'
    assert ringfence.run(command).ok
    assert ringfence.run(command, memory="100MiB").reason == "memory"


@pytest.mark.harmless
@pytest.mark.timing
def test_shared_pages_count_once():
    code = "x = b'x' * (60 << 20)\n" + FORK.format(6) + "time.sleep(0.3)"
    assert ringfence.run_code(code, memory="128MiB").ok


@pytest.mark.harmless
@pytest.mark.timing
def test_memory_in_a_file_with_no_name_counts():
    code = "import os, time\nf = os.memfd_create('a')\nfor _ in range(100): os.write(f, bytes(1 << 20))\ntime.sleep(1)"
    assert ringfence.run_code(code).ok
    assert ringfence.run_code(code, memory="64MiB").reason == "memory"


@pytest.mark.timing
def test_files_do_not_count_as_memory():
    assert ringfence.run("head -c 200M /dev/zero > a", memory="64MiB", disk="300MiB").ok
    code = "import time; open('a', 'wb').write(bytes(90 << 20)); time.sleep(0.3)\n" + HOLD.format(
        200
    )
    assert ringfence.run_code(code).ok


@pytest.mark.parametrize("memory", ["256MiB", "24MiB"], ids=["in memory", "on disk"])
@pytest.mark.parametrize(
    "command",
    [
        "head -c 40M /dev/zero > a",
        "for d in . $TMPDIR ~ /dev/shm; do head -c 8M /dev/zero > $d/a || exit; done",
        "for i in $(seq 40); do exec {f}>$i; rm $i; head -c 1M /dev/zero >&$f || exit; done; sleep 1",
    ],
    ids=["one file", "every folder", "deleted files"],
)
@pytest.mark.timing
def test_disk(command, memory):
    assert ringfence.run(command, disk="60MiB", memory=memory).ok
    stopped = ringfence.run(command, disk="16MiB", memory=memory)
    assert stopped.reason == "disk" and "`disk`" in stopped.message


@pytest.mark.harmless
@pytest.mark.timing
def test_disk_holds_in_the_hosts_own_folders(tmp_path):
    (tmp_path / "old").write_bytes(bytes(30 * MIB))
    fields = {"workspace": tmp_path, "workspace_mode": "write", "disk": "16MiB"}
    assert ringfence.run("head -c 4M /dev/zero > a; sleep 0.1", **fields).ok
    command = "for i in $(seq 200); do head -c 1M /dev/zero > $i; sleep 0.01; done"
    assert ringfence.run(command, **fields).reason == "disk"
    assert len(list(tmp_path.iterdir())) < 100


@pytest.mark.timing
def test_a_refusal_that_the_program_survives_is_no_failure():
    assert ringfence.run("head -c 9M /dev/zero > a; rm a", disk="4MiB").ok
    code = "try:" + FORK.format(20).replace("\n", "\n ") + "\nexcept OSError: print('coped')"
    result = ringfence.run_code(code, processes=8)
    assert (result.ok, result.stdout) == (True, "coped\n")


def test_a_program_cannot_talk_its_way_into_a_reason():
    command = "echo 'No space left on device; fork: Resource temporarily unavailable' >&2; exit 1"
    assert ringfence.run(command).reason == "exited"


@pytest.mark.harmless
@pytest.mark.timing
def test_disk_rate():
    result = ringfence.run("head -c 6M /dev/zero > a", disk_rate="4MiB")
    assert result.ok and result.usage.wall_time > 1
    assert (
        ringfence.run("head -c 60M /dev/zero > a", disk_rate="4MiB", timeout=1).reason == "timeout"
    )


@pytest.mark.harmless
@pytest.mark.timing
def test_processes_is_exact_and_leaves_out_our_own(backend):
    code = FORK + f"time.sleep({UNTIL_SAMPLED.get(backend, 0)})"
    assert ringfence.run_code(code.format(7), processes=8).stdout == "forked\n"
    stopped = ringfence.run_code(code.format(8), processes=8)
    assert stopped.reason == "processes" and "`processes`" in stopped.message


@pytest.mark.harmless
@pytest.mark.timing
def test_threads_count_as_processes(backend):
    seconds = UNTIL_SAMPLED.get(backend, 0)
    code = f"import threading, time; threading.Thread(target=time.sleep, args=[{seconds}]).start()"
    assert ringfence.run_code(code, processes=2).ok
    assert ringfence.run_code(code, processes=1).reason == "processes"
    assert ringfence.run_code("1 / 0", processes=1).reason == "exited"


@pytest.mark.parametrize(
    "command",
    [
        "b() { [ $1 -gt 0 ] && { b $(($1 - 1)) | b $(($1 - 1)) & }; sleep 10; }; b 7",
        """python -c '
import os, time
end, depth = time.time() + 10, 0
while time.time() < end:
    try: depth += depth < 8 and os.fork() >= 0
    except OSError: pass'""",
    ],
    ids=["shell", "python"],
)
@pytest.mark.harmless
@pytest.mark.timing
def test_a_fork_bomb_is_ended(command, backend):
    # On gVisor, 64 processes would reach the default memory limit first.
    room = {"memory": "1GiB"} if backend == "gvisor" else {}
    assert ringfence.run(command, timeout=5, processes=64, **room).reason == "processes"


@pytest.mark.only("native", "landlock")
@pytest.mark.timing
def test_a_tree_of_forks_that_rests_at_the_limit_is_no_bomb():
    code = """if 1:
        import contextlib, os, time
        for _ in range(3):
            os.fork()
        time.sleep(1.5)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        os._exit(0)
    """
    assert ringfence.run_code(code, processes=8).ok


@pytest.mark.harmless
def test_open_files():
    code = "files = [open('/dev/null') for _ in range(100)]"
    assert ringfence.run_code(code).ok
    assert "Too many open files" in ringfence.run_code(code, open_files=64).stderr


@pytest.mark.harmless
def test_stack():
    command = "f() { [ $1 = 0 ] || f $(($1 - 1)); }; f 3000"
    assert ringfence.run(command, stack="32MiB").ok
    stopped = ringfence.run(command, stack="256KiB")
    assert stopped.signal == signal.SIGSEGV and "`stack`" in stopped.message


@pytest.mark.harmless
def test_output_may_reach_its_limit_but_not_pass_it():
    assert ringfence.run("head -c 1000 /dev/zero", output=1000).ok
    for command in ("head -c 1001 /dev/zero", "timeout 20 cat /dev/zero"):
        stopped = ringfence.run(command, output=1000)
        assert (stopped.reason, stopped.truncated) == ("output", True)
        assert stopped.stdout_bytes == bytes(1000)


@pytest.mark.harmless
def test_truncate_keeps_head_and_tail_and_lets_it_finish():
    result = ringfence.run("seq 1000000; echo done >&2", output=100, overflow="truncate")
    assert result.ok and result.truncated and result.stderr == "done\n"
    assert result.stdout.startswith("1\n2\n") and result.stdout.endswith("\n1000000\n")
    assert len(result.stdout + result.stderr) == 100


@pytest.mark.harmless
@pytest.mark.timing
def test_lifetime():
    with Sandbox(lifetime=1) as box:
        assert box.run("echo a; sleep 20").reason == "lifetime"
        with pytest.raises(ringfence.SandboxError, match="lifetime"):
            box.run("true")


@pytest.mark.parametrize(
    ("limit", "most", "command"),
    [
        ("memory", 100 * MIB, f'python -c "{HOLD.format(85)}"'),
        ("disk", 10 * MIB, "head -c 9M /dev/zero > a; sleep 0.2"),
        ("processes", 10, "for i in $(seq 7); do sleep 1 & done; wait"),
        ("output", 100, "printf %85s; sleep 0.1; printf %5s"),
        ("timeout", 1, "sleep 5"),
        ("cpu_time", 1, f"python -c '{SPIN.format(5)}'"),
    ],
)
@pytest.mark.timing
def test_a_warning_comes_once_at_80_percent(limit, most, command):
    events = []
    with Sandbox(on_event=events.append, **{limit: most}) as box:
        box.run("true")
        assert events == []
        box.run(command)
        [event] = events
    assert (event.kind, event.data["limit"], event.data["max"]) == ("limit.warning", limit, most)
    assert event.data["current"] >= 0.8 * most


@pytest.mark.timing
def test_disk_rate_holds_for_a_script_that_ends_at_once():
    result = ringfence.run_code("open('a', 'wb').write(bytes(6 << 20))", disk_rate="4MiB")
    assert result.ok and result.usage.wall_time > 1
