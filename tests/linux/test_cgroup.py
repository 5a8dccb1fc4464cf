"""Real groups on whichever version this host has; tests/hosts runs this file on v2 as well."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import leftovers
import pytest

from ringfence.linux import cgroup_host

MIB = 2**20
ALL = {"memory", "pids", "cpuacct", "cpu"}
FIND = "import os, sys; from ringfence.linux import cgroup_host; found = cgroup_host.find()\n"
CREATE = "group = found.create(memory=2**26, processes=9, cpus=1)\n"
WHERE = "print(*(os.readlink(f'/proc/self/fd/{fd}') for fd in group.open_entries()), flush=True)\n"


@pytest.fixture
def found():
    found = cgroup_host.find()
    if found.controllers != ALL:
        # Root can have cgroups on every machine that CI uses.
        required = os.environ.get("CI") and os.geteuid() == 0
        (pytest.fail if required else pytest.skip)(found.problem)
    return found


@pytest.fixture
def create(found):
    with contextlib.ExitStack() as stack:

        def create(memory=None, processes=None, cpus=None):
            group = found.create(memory=memory, processes=processes, cpus=cpus)
            stack.callback(group.remove)
            return group

        yield create


@contextlib.contextmanager
def member(group, code, before=""):
    """A Python process that joins the group and then runs `code`."""
    entries = group.open_entries()
    program = f"import os, sys, time\n{before}\nfor fd in {entries}: os.write(fd, b'0')\n{code}"
    try:
        process = subprocess.Popen(
            [sys.executable, "-uIS", "-c", program],
            pass_fds=entries,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
    finally:
        for fd in entries:
            os.close(fd)
    with process:
        try:
            yield process
        finally:
            process.kill()


def finish(group, code, before=""):
    with member(group, code, before) as process:
        return process.communicate(timeout=60)[0].strip(), process.returncode


def folders(group):
    entries = group.open_entries()
    paths = [Path(os.readlink(f"/proc/self/fd/{fd}")).parent for fd in entries]
    for fd in entries:
        os.close(fd)
    return paths


def python(code, **env):
    command = [sys.executable, "-c", FIND + code]
    return subprocess.check_output(command, env=os.environ | env, text=True, timeout=60).strip()


def hold(mebibytes):
    return f"held = b'x' * {mebibytes * MIB}; print('held')\n"


def test_the_memory_limit_kills_and_is_counted(create):
    roomy, tight = create(memory=64 * MIB), create(memory=16 * MIB)
    assert finish(roomy, hold(32)) == ("held", 0)
    assert finish(tight, hold(32)) == ("", -signal.SIGKILL)
    assert (roomy.oom_kills(), tight.oom_kills()) == (0, 1)


def test_the_peak_outlasts_the_memory_until_it_is_reset(create, found):
    group = create()
    with member(group, hold(32) + "input()") as process:
        process.stdout.readline()
        assert 32 * MIB <= group.memory() < 48 * MIB
    assert group.memory() < 8 * MIB
    assert 32 * MIB <= group.peak() < 48 * MIB
    kernel = tuple(map(int, os.uname().release.split("-")[0].split(".")[:2]))
    was_reset = group.reset_peak()
    assert was_reset == (found.version == 1 or kernel >= (6, 12))
    assert (group.peak() < 8 * MIB) == was_reset


def test_shared_memory_is_told_apart_from_file_cache(create, tmp_path):
    group = create()
    code = f"""
os.write(os.memfd_create("shared"), bytes({8 * MIB}))
os.write(os.open("{tmp_path}/cached", os.O_CREAT | os.O_WRONLY), bytes({16 * MIB}))
print(); input()
"""
    kind = subprocess.check_output(["stat", "-fc%T", tmp_path], text=True).strip()
    expected = pytest.approx((0, 24) if kind == "tmpfs" else (16, 8), abs=3)
    with member(group, code) as process:
        process.stdout.readline()
        assert tuple(size / MIB for size in group.memory_detail()) == expected


def test_the_memory_limit_can_be_raised_and_lowered(create):
    group = create(memory=16 * MIB)
    group.set_memory(64 * MIB)
    assert finish(group, hold(32)) == ("held", 0)
    group.set_memory(16 * MIB)
    assert finish(group, hold(32)) == ("", -signal.SIGKILL)


def test_lowering_the_limit_below_what_is_held_changes_nothing(create):
    group = create(memory=64 * MIB)
    with member(group, hold(32) + "input(); more = b'y' * 2**23; print('grew')") as process:
        process.stdout.readline()
        group.set_memory(8 * MIB)
        assert process.communicate("\n", timeout=60)[0] == "grew\n"
    assert group.oom_kills() == 0


@pytest.mark.parametrize(("limit", "tasks", "refusals"), [(20, 7, 0), (4, 4, 3)])
def test_the_process_limit_refuses_forks_and_counts_them(create, limit, tasks, refusals):
    code = """
for _ in range(6):
    try:
        if os.fork() == 0:
            os.read(0, 1); os._exit(0)
    except BlockingIOError:
        pass
print(); input()
"""
    group = create(processes=limit)
    with member(group, code) as process:
        process.stdout.readline()
        assert (group.tasks(), group.refusals()) == (tasks, refusals)


@pytest.mark.timing
def test_cpu_time_counts_a_child_that_is_gone(create):
    group = create()
    assert group.cpu_time() == 0
    finish(group, "if os.fork(): os.wait()\nelse:\n while time.process_time() < 0.3: pass")
    assert 0.29 <= group.cpu_time() < 1.5


@pytest.mark.timing
def test_a_cpu_share_slows_a_busy_loop(create):
    spin = """
wall, cpu = time.monotonic(), time.process_time()
while time.process_time() < cpu + 0.1: pass
print(time.monotonic() - wall); os._exit(0)
"""
    free, slowed = (float(finish(create(cpus=cpus), spin)[0]) for cpus in (None, 0.05))
    assert slowed > max(free, 1.0)


def test_a_process_in_other_namespaces_can_join(create):
    before = """
import ctypes
if os.geteuid() == 0:
    os.setresuid(54321, 54321, 54321)
assert ctypes.CDLL(None).unshare(0x10000000 | 0x20000000 | 0x02000000) == 0  # user, pid, cgroup
if os.fork():
    os.wait(); os._exit(0)
"""
    group = create(processes=5)
    with member(group, "print(os.getpid()); os.read(0, 1)", before) as process:
        assert process.stdout.readline() == "1\n"
        assert group.tasks() == 1


def test_remove_ends_a_member_and_can_be_repeated(create):
    group = create(memory=64 * MIB, processes=5, cpus=1)
    paths = folders(group)
    with member(group, "print(); input()") as process:
        process.stdout.readline()
        group.remove()
        assert process.wait(10) == -signal.SIGKILL
    group.remove()
    assert paths
    assert not any(path.exists() for path in paths)
    assert (group.memory(), group.cpu_time(), group.peak()) == (0, 0, None)


def test_absurd_limits_are_clamped_rather_than_wrapped(create):
    assert finish(create(memory=2**64 + 4096, processes=2**40), hold(4)) == ("held", 0)


def test_an_idle_group_holds_no_descriptor(create):
    before = leftovers.descriptors()
    group = create(memory=64 * MIB, processes=5, cpus=1)
    assert (group.oom_kills(), group.tasks(), group.refusals()) == (0, 0, 0)
    assert leftovers.descriptors() - before == set()


def test_threads_share_one_finding_and_get_groups_of_their_own(create, found):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cgroup_host.find(), range(32))) == {found}
        assert len(set(pool.map(lambda _: folders(create())[0], range(32)))) == 32


def test_a_process_removes_its_groups_at_exit(found):
    leases = [Path(entry).parent.parent for entry in python(CREATE + WHERE).split()]
    assert leases
    assert not any(lease.exists() for lease in leases)


def test_the_next_start_sweeps_a_killed_process_but_not_a_live_one(create):
    live = folders(create())
    code = CREATE + WHERE + "input()"
    command = [sys.executable, "-c", FIND + code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        leases = [Path(entry.decode()).parent.parent for entry in process.stdout.readline().split()]
        assert leases
        assert all(lease.exists() for lease in leases)
        process.kill()
    python("")
    assert not any(lease.exists() for lease in leases)
    assert all(path.exists() for path in live)


def test_a_forked_child_gets_its_own_place_and_leaves_its_parents_alone(found):
    code = """
if os.fork() == 0:
    group.remove()
    again = cgroup_host.find()
    print(again is not found, again.controllers == found.controllers)
    sys.exit()
os.wait()
print(bool(group.open_entries()))
"""
    assert python(CREATE + code).split() == ["True"] * 3


def test_the_operator_can_name_the_parent(create):
    parent = folders(create())[0]
    entries = python(CREATE + WHERE, RINGFENCE_CGROUP_PARENT=str(parent)).split()
    assert any(Path(entry).parents[2] == parent for entry in entries)


def test_a_parent_that_is_no_cgroup_is_reported_and_not_replaced(found, tmp_path):
    said = python("print(found.version, found.problem)", RINGFENCE_CGROUP_PARENT=str(tmp_path))
    assert said == f"None RINGFENCE_CGROUP_PARENT is '{tmp_path}', which is not a cgroup."


def test_with_cgroups_off_a_group_is_empty_and_harmless():
    code = """
group.set_memory(1)
print(found.version, set(found.controllers), group.open_entries(), group.peak(), group.memory())
group.remove()
print(found.fix)
"""
    said = python(CREATE + code, RINGFENCE_CGROUPS="off")
    assert said == "None set() [] None 0\nUnset RINGFENCE_CGROUPS."


def test_the_layout_follows_shared_and_partial_mounts():
    mountinfo = (
        "1 0 0:1 /box /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /boxes /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "3 0 0:3 / /my\\040groups rw - cgroup2 none rw,nsdelegate\n"
    )
    found = cgroup_host.parse(mountinfo, "2:cpu,cpuacct:/box/a\n1:memory:/box\n0::/a:b\n")
    assert {name: each.folder(each.own) for name, each in found.items()} == {
        "cpu": "/sys/fs/cgroup/cpu,cpuacct/a",
        "cpuacct": "/sys/fs/cgroup/cpu,cpuacct/a",
        cgroup_host.UNIFIED: "/my groups/a:b",
    }
    assert cgroup_host.parse(mountinfo, "0::/../outside\n") == {}
