"""Many sandboxes can wait at once, and their limits hold all the same."""

import subprocess
import sys

import leftovers
import pytest

from ringfence import Sandbox
from ringfence.sandbox import monitor

# It waits for a signal, and then a process that the monitor has never seen takes the memory.
SLEEPER = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("ready")
signal.sigwait([signal.SIGUSR1])
if not os.fork():
    held = b"x" * (120 << 20)
    time.sleep(20)
os.wait()
"""


def resting():
    return sum(map(len, list(monitor._idle.values())))


@pytest.fixture
def quick_to_rest(monkeypatch):
    monkeypatch.setattr(monitor, "_STILL_TIME", 0.05)
    monkeypatch.setattr(monitor, "_SLOWEST", 2)


@pytest.mark.only("native", "landlock")
@pytest.mark.timing
def test_an_idle_sandbox_is_not_sampled_until_a_process_wakes(backend, quick_to_rest):
    warnings = []
    with Sandbox(memory="64MiB", on_event=lambda event: warnings.append(event.kind)) as box:
        process = box.spawn(["python3", "-c", SLEEPER])
        next(process.output())
        assert leftovers.eventually(resting, is_=1)
        watcher = box._wrapped._session.monitor
        assert watcher._timer is None
        process.signal(10)
        assert process.wait().reason == "memory"
    assert "limit.warning" in warnings
    assert resting() == 0


@pytest.mark.only("native", "landlock")
@pytest.mark.timing
def test_a_background_process_that_wakes_is_sampled_again(backend, quick_to_rest):
    with Sandbox() as box:
        box.run("(sleep 1; sleep 20 & sleep 20 & sleep 20) >/dev/null 2>&1 &").check()
        watcher = box._wrapped._session.monitor
        leftovers.eventually(lambda: resting() or watcher.sample.tasks >= 3)
        assert leftovers.eventually(lambda: watcher.sample.tasks >= 3 and resting() == 1)
    assert resting() == 0


@pytest.mark.only("native", "landlock")
def test_a_timeout_ends_a_program_that_sleeps(backend, quick_to_rest):
    with Sandbox() as box:
        assert box.spawn(["sleep", "20"], timeout=0.6).wait().reason == "timeout"


@pytest.mark.once
def test_the_soft_limit_on_descriptors_rises_with_the_number_of_sandboxes(backend):
    program = """if True:
        import resource, ringfence
        from ringfence.sandbox import pool
        pool._FEW = 2
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (50, hard))
        boxes = [ringfence.Sandbox() for _ in range(2)]
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        boxes += [ringfence.Sandbox() for _ in range(12)]
        print(boxes[-1].run("echo last").stdout)
    """
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"50", b"last"]
