"""Each layer of `native` by itself. An attack can't show that one is gone while another covers it.

`protections.py` runs these with a layer taken away, so they only look, or touch what they made.
"""

import asyncio
import errno
import ipaddress
import json
import os
import subprocess
import sys
from pathlib import Path

import leftovers
import pytest

import ringfence
from ringfence import Sandbox, SandboxError
from ringfence.network.dialer import Dialer
from ringfence.network.rules import Refused, Rules

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("native")]
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it is about what only root can see or do")

QUOTAS = (("/cpu", "cpu.cfs_quota_us"), ("", "cpu.max"))  # on cgroup v1, and on v2
CALL = """
import ctypes, json, os, resource
libc = ctypes.CDLL(None, use_errno=True)
def call(name, *arguments):
    return ctypes.get_errno() if getattr(libc, name)(*arguments) else 0
"""


def value(expression, **fields):
    code = f"{CALL}print(json.dumps({expression}))"
    return json.loads(ringfence.run_code(code, **fields).check().stdout)


def mount_flags(**fields):
    rows = map(str.split, value("list(open('/proc/self/mountinfo'))", **fields))
    return {row[4]: set(row[5].split(",")) for row in rows}


@pytest.fixture
def folders(tmp_path):
    for name in ("read", "write", "project"):
        (tmp_path / name).mkdir()
    return [str(tmp_path / name) for name in ("read", "write", "project")]


def test_each_namespace_is_its_own():
    paths = [f"/proc/self/ns/{name}" for name in "user mnt pid net ipc uts cgroup".split()]
    with Sandbox() as one, Sandbox() as other:
        seen = [box.run(["readlink", *paths]).check().stdout.split() for box in (one, other)]
    for names in zip(*seen, map(os.readlink, paths), strict=True):
        assert len(set(names)) == 3, names


def test_each_mount_has_its_flags(folders):
    read, write, project = folders
    flags = mount_flags(read=[read], write=[write], workspace=project)
    for path in ("/", "/usr", read):
        assert "ro" in flags[path], path
    for path in ("/tmp", write, project):
        assert "rw" in flags[path] and "noexec" not in flags[path], path
    for path in ("/usr", "/proc", "/tmp", "/dev/shm", *folders):
        assert {"nosuid", "nodev"} <= flags[path], path


def test_read_only_and_noexec_are_flags_of_the_mounts(folders):
    assert "noexec" in mount_flags(write=[folders[1]], noexec=True)[folders[1]]
    assert "ro" in mount_flags(read_only=True)["/workspace"]
    assert "rw" in mount_flags()["/workspace"]


@as_root
def test_root_gets_a_read_only_proc():
    assert "rw" in mount_flags()["/proc"]
    assert "ro" in mount_flags(non_root=False, processes=None)["/proc"]


def test_landlock_holds_where_nothing_else_would():
    """With capabilities and no allowlist, in a mount namespace of its own, it could mount."""
    if "landlock" not in ringfence.run("true").enforced["files"]:
        pytest.skip("this kernel has no Landlock")
    calls = "[call('unshare', 0x20000), call('mount', b'x', b'.', b'tmpfs', 0, None)]"
    assert value(calls, drop_capabilities=False, seccomp=None) == [0, errno.EPERM]


def test_the_default_profile_refuses_every_new_namespace():
    calls = (
        "[call('unshare', bit) for bit in (1 << 17, 1 << 25, 1 << 26, 1 << 27, 1 << 29, 1 << 30)]"
    )
    assert set(value(calls, drop_capabilities=False, seccomp=None)) == {0}
    assert set(value(calls, drop_capabilities=False)) == {errno.EPERM}


def sleep_in(box):
    """The host's /proc/PID/status of a program there."""
    box.spawn(["sleep", "30"])
    assert leftovers.eventually(lambda: leftovers.count("sleep"), is_=1) == 1
    statuses = map(leftovers._status, leftovers.sandboxed(os.getpid()))
    return next(status for status in statuses if status.get("Name") == ["sleep"])


@pytest.fixture
def sleeper():
    with Sandbox() as box:
        yield sleep_in(box)


def test_on_the_host_a_program_is_not_root(sleeper):
    assert "0" not in sleeper["Uid"] + sleeper["Gid"]


def test_the_guest_is_closed_to_its_jobs():
    assert value("[os.access(f'/proc/{pid}/mem', os.R_OK) for pid in ('self', 1)]") == [True, False]


def test_a_job_leads_its_own_session():
    assert value("os.getsid(0) == os.getpid()")


def test_a_job_has_only_its_three_streams():
    """Code runs in a fork of the guest, where no exec has closed the channel for us."""
    assert value("[fd for fd in range(256) if os.path.lexists(f'/proc/self/fd/{fd}')]") == [0, 1, 2]


@as_root
def test_the_guest_holds_no_folder_but_the_workspace(sleeper):
    fds = Path(f"/proc/{sleeper['PPid'][0]}/fd").iterdir()
    assert [os.readlink(fd) for fd in fds if os.path.isdir(fd)] == ["/workspace"]


def test_nothing_of_the_callers_is_inherited():
    code = """
import os, select, ringfence, leftovers
ours, theirs = os.pipe()
os.dup2(theirs, 50)
os.close(theirs)
with ringfence.Sandbox(backend="native") as box:
    os.close(50)
    print("closed" if select.select([ours], [], [], 20)[0] else "held")
    print("shared" if os.getpgrp() in map(os.getpgid, leftovers.descendants(os.getpid())) else "apart")
"""
    tests = Path(leftovers.__file__).parent
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tests, text=True)
    assert said.split() == ["closed", "apart"]


def test_the_kernel_backs_up_the_limits(folders):
    """These hold between two looks of the monitor, and while the caller is stopped."""
    limits = "[resource.getrlimit(getattr(resource, f'RLIMIT_{n}'))[1] for n in ('CPU', 'FSIZE', 'CORE')]"
    assert value(limits, cpu_time=20, disk="4MiB", write=[folders[1]]) == [21, 4 << 20, 0]
    assert value("os.statvfs('.').f_blocks * os.statvfs('.').f_frsize", disk="4MiB") == 4 << 20


def test_cpus_is_a_quota_of_the_kernels():
    """Measuring the share, as `ringfence verify` does, needs an idle host."""
    with Sandbox(cpus=0.25) as box:
        if box.enforced["cpus"] != "cgroup":
            pytest.skip("this user has no cgroup")
        lines = Path(f"/proc/{sleep_in(box)['Pid'][0]}/cgroup").read_text().splitlines()
        groups = [line.split(":")[2] for line in lines]
        files = [f"/sys/fs/cgroup{top}{group}/{name}" for group in groups for top, name in QUOTAS]
        assert "25000" in [
            Path(file).read_text().split()[0] for file in files if os.path.exists(file)
        ]


def test_many_files_in_a_host_folder_are_held_to_disk(folders):
    fill = "for n in $(seq 12); do head -c 1M /dev/zero > $0$n; done"
    fields = {"workspace": folders[2], "workspace_mode": "write"}
    assert ringfence.run(["sh", "-c", fill, "a"], disk="64MiB", **fields).ok
    assert (
        ringfence.run(["sh", "-c", f"{fill}; sleep 5", "b"], disk="4MiB", **fields).reason == "disk"
    )


def test_the_dialer_checks_where_a_name_leads(monkeypatch):
    async def look_up(_, name):
        return [ipaddress.ip_address("127.0.0.1")]

    def addresses(pins):  # Nothing is dialled.
        dialer = Dialer(Rules(["*.example.com"], [], pins), {}, "", None)
        return asyncio.run(dialer._checked("a.example.com", 443))

    monkeypatch.setattr(Dialer, "_look_up", look_up)
    assert addresses({"a.example.com": "127.0.0.1"})
    with pytest.raises(Refused, match="pin_hosts"):
        addresses({})


def test_commit_follows_no_link_on_the_host(tmp_path):
    (project := tmp_path / "above/project").mkdir(parents=True)
    (canary := tmp_path / "canary/project").mkdir(parents=True)
    with Sandbox(workspace=project) as box:
        box.run("echo > first").check()
        assert box.commit()
        box.run("echo > second").check()
        project.parent.rename(tmp_path / "moved")
        project.parent.symlink_to(canary.parent)
        with pytest.raises(SandboxError, match="was moved or removed"):
            box.commit()
    assert not os.listdir(canary)


def test_a_link_that_stands_for_a_protected_folder_is_not_committed(tmp_path):
    """A submodule's name may have any number of parts, so only its `config` is known by name."""
    with Sandbox(workspace=tmp_path) as box:
        box.run("mkdir -p d .git/modules/a && ln -s $PWD/d plain").check()
        box.run("cp -P plain .git/modules/a").check()
        box.commit()
    assert [
        str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_symlink()
    ] == ["plain"]


def test_a_link_that_stands_for_a_protected_folder_is_not_removed(tmp_path):
    """`workspace/links.py` holds back a new link there too, but knows nothing of an old one."""
    for name in ("d", ".git/modules/a"):
        (tmp_path / name).mkdir(parents=True)
    plain, submodule = tmp_path / "plain", tmp_path / ".git/modules/a/b"
    for link in (plain, submodule):
        link.symlink_to(tmp_path / "d")
    with Sandbox(workspace=tmp_path) as box:
        box.run("rm plain .git/modules/a/b").check()
        box.commit()
    assert submodule.is_symlink() and not plain.is_symlink()
