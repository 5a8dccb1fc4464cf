import signal

import pytest
from leftovers import eventually, sleepers

from ringfence import PolicyError, Sandbox, SandboxError

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.harmless
def test_files_last_and_each_run_is_a_new_process():
    with Sandbox() as box:
        box.run("mkdir d; echo a > d/f; export A=1")
        assert box.run("cat f; echo $A$B", cwd="d", env={"B": "2"}).stdout == "a\n2\n"
        assert box.run_code("import os; print(os.getcwd())").stdout == f"{box.cwd}\n"


@pytest.mark.harmless
def test_a_run_returns_while_its_child_lives_on():
    with Sandbox() as box:
        assert box.run("(sleep 0.3; echo late; touch done) & echo now").stdout == "now\n"
        assert box.run("until [ -e done ]; do sleep 0.05; done", timeout=10).ok


@pytest.mark.harmless
def test_timeout_ends_a_child_that_left_the_session_and_nothing_else():
    with Sandbox() as box:
        box.run("sleep 29 &")
        assert eventually(lambda: sleepers(box), is_=1) == 1
        assert box.run("(setsid sleep 20 &); sleep 20", timeout=0.5).reason == "timeout"
        assert sleepers(box) == 1


@pytest.mark.harmless
def test_timeout_ends_a_child_that_keeps_changing_its_pid():
    hop = """
import os, time
if os.fork(): time.sleep(20)
for _ in range(400):
    time.sleep(.004)
    if os.fork(): os._exit(0)
for _ in range(200):
    if os.path.exists('ended'): open('survived', 'w')
    time.sleep(.1)
"""
    with Sandbox() as box:
        box.run("sleep 29 &")
        assert eventually(lambda: sleepers(box), is_=1) == 1
        assert box.run_code(hop, timeout=0.3).reason == "timeout"
        assert (box.run("touch ended; sleep 2.5; ls").stdout, sleepers(box)) == ("ended\n", 1)


@pytest.mark.harmless
@pytest.mark.timing
def test_cpu_time_leaves_out_what_others_use():
    with Sandbox() as box:
        box.spawn("timeout 20 sh -c 'while :; do :; done'")
        quiet = box.run("sleep 1", cpu_time=0.3)
        assert quiet.ok and quiet.usage.cpu_time < 0.2
        assert box.run("timeout 20 sh -c 'while :; do :; done'", cpu_time=0.3).reason == "cpu"
        assert box.usage().cpu_time > 0.5


@pytest.mark.harmless
@pytest.mark.timing
def test_the_sandbox_outlives_a_memory_kill():
    with Sandbox(memory="64MiB") as box:
        server = box.spawn("echo kept > f; echo up; sleep 20")
        next(server.chunks())
        assert box.run_code("import time; x = b'x' * (200 << 20); time.sleep(1)").reason == "memory"
        assert (box.run("cat f").stdout, sleepers(box)) == ("kept\n", 1)
        assert box.run("exit 1").reason == "exited"


@pytest.mark.parametrize("memory", ["256MiB", "12MiB"], ids=["in memory", "on disk"])
@pytest.mark.harmless
@pytest.mark.timing
def test_a_full_disk_can_be_emptied(memory):
    with Sandbox(disk="8MiB", memory=memory) as box:
        assert box.run("head -c 20M /dev/zero > a").reason == "disk"
        assert box.run("exit 1").reason == "exited"
        assert box.run_code("import os; os.remove('a')").ok
        assert box.run("head -c 4M /dev/zero > a").ok


@pytest.mark.harmless
@pytest.mark.timing
def test_limits_can_be_set_and_lifted_for_one_run():
    with Sandbox(timeout=0.2) as box:
        assert box.run("sleep 0.5").reason == "timeout"
        assert box.run("sleep 0.5", timeout=None).ok
        with pytest.raises(PolicyError, match="fixed when the sandbox starts"):
            box.run("true", memory="1GiB")


@pytest.mark.harmless
def test_a_spawned_program_takes_input_and_signals():
    with Sandbox() as box:
        process = box.spawn(["cat"])
        process.write("a")
        assert next(process.chunks()) == ("stdout", b"a")
        process.signal(signal.SIGTERM)
        assert process.wait().signal == signal.SIGTERM
        with pytest.raises(BrokenPipeError):
            process.write("b")


@pytest.mark.harmless
def test_closing_cancels_what_runs_and_refuses_more():
    with Sandbox() as box:
        process = box.spawn("sleep 20")
    assert process.wait().reason == "cancelled"
    box.close()
    with pytest.raises(SandboxError, match="closed"):
        box.run("true")


@pytest.mark.harmless
def test_a_kill_does_not_reach_the_next_run():
    with Sandbox() as box:
        for _ in range(5):
            box.spawn(["sleep", "20"]).kill()
            assert box.run("sleep 0.05; echo hi").stdout == "hi\n"
