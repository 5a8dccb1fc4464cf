"""Tests that `test_cgroup_v2` runs in the guest. The file's name keeps them from running here."""

import os
import subprocess
import sys
from pathlib import Path

import ringfence

# Emulation is slow, so time is never what ends a run.
SLOW = {"timeout": 90, "cpu_time": 90}


def test_limits_are_enforced_by_a_v2_group():
    result = ringfence.run(["cat", "/proc/self/cgroup"], **SLOW)
    assert result.ok, result
    assert result.stdout.startswith("0::/")
    assert (result.enforced["memory"], result.enforced["processes"]) == ("cgroup", "cgroup")
    assert result.usage.cpu_time > 0


def test_a_memory_kill_is_reported_as_memory():
    code = "held = b'x' * (96 * 2**20); print('held')"
    roomy = ringfence.run_code(code, memory="256MiB", **SLOW)
    assert roomy.stdout == "held\n", roomy
    assert 96 * 2**20 <= roomy.usage.peak_memory < 160 * 2**20
    tight = ringfence.run_code(code, memory="64MiB", **SLOW)
    assert (tight.reason, tight.stdout) == ("memory", "")


def test_a_refused_fork_is_reported_as_processes():
    code = """
import os, signal
for _ in range(12):
    if os.fork() == 0:
        signal.alarm(20); signal.pause()
print("forked")
"""
    assert ringfence.run_code(code, processes=32, **SLOW).stdout == "forked\n"
    result = ringfence.run_code(code, processes=5, **SLOW)
    assert (result.reason, result.stdout) == ("processes", "")


def test_cpus_slows_a_busy_loop():
    code = """
import time
wall, cpu = time.monotonic(), time.process_time()
while time.process_time() < cpu + 0.5: pass
print(time.monotonic() - wall)
"""
    result = ringfence.run_code(code, cpus=0.2, **SLOW)
    assert result.enforced["cpus"] == "cgroup"
    assert float(result.stdout) > 2


def test_a_workspace_in_overlay_mode_is_writable_and_left_unchanged(tmp_path):
    (tmp_path / "a").write_text("old\n")
    with ringfence.Sandbox(workspace=tmp_path, workspace_mode="overlay", **SLOW) as box:
        box.run("echo new >> a; echo made > b").check()
        assert box.run("cat a b").stdout == "old\nnew\nmade\n"
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old\n"}


def test_a_program_that_we_start_has_cgroups_too_and_leaves_none():
    ringfence.run(["true"], **SLOW).check()
    leaf = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().strip()[3:])
    before = os.listdir(leaf.parent)
    code = "import ringfence; print(ringfence.run(['true']).enforced['memory'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "cgroup\n"
    assert os.listdir(leaf.parent) == before
