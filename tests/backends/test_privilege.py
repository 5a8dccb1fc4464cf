import json
import os

import pytest
from refusals import HIDDEN, READ_ONLY, UNSEEN, refused

import ringfence
from ringfence.verify.privilege import keeps_root

pytestmark = pytest.mark.usefixtures("backend")


def status(**fields):
    lines = ringfence.run(["cat", "/proc/self/status"], **fields).check().stdout.splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


@pytest.mark.only("native")
def test_every_namespace_is_its_own():
    for name in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
        with ringfence.Sandbox() as one, ringfence.Sandbox() as other:
            seen = {box.run(["readlink", f"/proc/self/ns/{name}"]).stdout for box in (one, other)}
        assert len(seen | {os.readlink(f"/proc/self/ns/{name}") + "\n"}) == 3


def test_a_program_has_no_privilege_and_can_gain_none(backend):
    default = status()
    assert {default[name] for name in ("CapEff", "CapPrm", "CapInh", "CapAmb")} == {"0" * 16}
    assert (default["NoNewPrivs"], default["Seccomp"]) == ("1", "2")
    if backend == "native" or os.geteuid() == 0:  # Emptying this set takes privilege.
        assert default["CapBnd"] == "0" * 16
    if default["Uid"].split()[0] == "0":
        assert backend != "native" and os.geteuid() == 0
        assert keeps_root(ringfence.run("true").enforced)


@pytest.mark.only("native")
def test_each_protection_can_be_turned_off():
    assert int(status(drop_capabilities=False)["CapEff"], 16)
    loose = status(no_new_privileges=False)
    assert (loose["NoNewPrivs"], loose["Seccomp"], loose["CapEff"]) == ("0", "2", "0" * 16)
    assert status(non_root=False, processes=None)["Uid"].split()[0] == "0"


def test_roots_own_files_stay_closed_even_when_their_folder_is_granted():
    assert ringfence.run("cat /etc/passwd", read=["/etc"]).ok
    assert refused(ringfence.run("head -c 0 /etc/shadow", read=["/etc"]), HIDDEN)


def test_root_inside_cannot_write_the_kernels_settings():
    # Only opened, never written.
    code = "import os, sys; os.open(sys.stdin.read(), os.O_WRONLY)"
    assert ringfence.run_code(code, stdin="/dev/null", non_root=False, processes=None).ok
    for path in ("/proc/sys/kernel/core_pattern", "/proc/sysrq-trigger"):
        result = ringfence.run_code(code, stdin=path, non_root=False, processes=None)
        assert refused(result, READ_ONLY) or refused(result, HIDDEN) or refused(result, UNSEEN)


@pytest.mark.only("native")
def test_capabilities_inside_cannot_undo_the_mounts():
    fields = {"drop_capabilities": False, "seccomp": None}
    assert ringfence.run("hostname other && hostname", **fields).stdout == "other\n"
    code = "import ctypes; c = ctypes.CDLL(None, use_errno=True); c.umount2(b'/tmp', 2); print(ctypes.get_errno())"
    assert ringfence.run_code(code, **fields).stdout == "1\n"


def test_the_guest_cannot_be_read_or_ended_from_inside():
    with ringfence.Sandbox() as box:
        assert box.run("ls /proc/$$/fd").ok
        assert refused(box.run("cat /proc/$PPID/environ"), HIDDEN)
        assert not box.run("readlink /proc/$PPID/fd/3").ok
        # A job that has lost its guest is adopted, and must not signal its new parent.
        guest = int(box.run("echo $PPID").stdout)
        assert guest != os.getpid()
        box.run(f"for s in $(seq 64); do kill -$s {guest}; done")
        assert box.run("echo alive").stdout == "alive\n"


def test_a_docker_profile_applies(tmp_path):
    profile = tmp_path / "profile.json"
    rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
    profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}))
    assert ringfence.run("mkdir a").ok
    assert "not permitted" in ringfence.run("mkdir a", seccomp=profile).stderr
    assert (
        "PermissionError" in ringfence.run_code("import os; os.mkdir('a')", seccomp=profile).stderr
    )


@pytest.mark.parametrize("name", ["files", "network", "memory", "processes", "disk", "timeout"])
def test_the_result_says_what_was_enforced(name, backend):
    result = ringfence.run("true")
    assert result.backend == backend and result.enforced[name]
    assert "memory" not in ringfence.run("true", memory=None).enforced
