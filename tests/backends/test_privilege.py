import json
import os

import pytest

import ringfence

pytestmark = pytest.mark.usefixtures("backend")


def status(**fields):
    lines = ringfence.run(["cat", "/proc/self/status"], **fields).check().stdout.splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def test_every_namespace_is_its_own():
    for name in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
        with ringfence.Sandbox() as one, ringfence.Sandbox() as other:
            seen = {box.run(["readlink", f"/proc/self/ns/{name}"]).stdout for box in (one, other)}
        assert len(seen | {os.readlink(f"/proc/self/ns/{name}") + "\n"}) == 3


def test_each_protection_is_on_until_it_is_turned_off():
    default = status()
    assert {default[name] for name in ("CapEff", "CapPrm", "CapBnd", "CapAmb")} == {"0" * 16}
    assert (default["NoNewPrivs"], default["Seccomp"]) == ("1", "2")
    assert default["Uid"].split()[0] != "0"
    assert int(status(drop_capabilities=False)["CapEff"], 16)
    loose = status(no_new_privileges=False)
    assert (loose["NoNewPrivs"], loose["Seccomp"], loose["CapEff"]) == ("0", "2", "0" * 16)
    assert status(non_root=False, processes=None)["Uid"].split()[0] == "0"


def test_roots_own_files_stay_closed_even_when_their_folder_is_granted():
    assert ringfence.run("cat /etc/passwd", read=["/etc"]).ok
    assert "Permission denied" in ringfence.run("head -c 0 /etc/shadow", read=["/etc"]).stderr


def test_root_inside_cannot_write_the_kernels_settings():
    command = "test -w /proc/sys/kernel/core_pattern || test -w /proc/sysrq-trigger"
    assert ringfence.run(command, non_root=False, processes=None).exit_code == 1


def test_capabilities_inside_cannot_undo_the_mounts():
    fields = {"drop_capabilities": False, "seccomp": None}
    assert ringfence.run("hostname other && hostname", **fields).stdout == "other\n"
    code = "import ctypes; c = ctypes.CDLL(None, use_errno=True); c.umount2(b'/tmp', 2); print(ctypes.get_errno())"
    assert ringfence.run_code(code, **fields).stdout == "1\n"


@pytest.mark.only("native")
def test_the_guest_cannot_be_read_or_ended_from_inside():
    with ringfence.Sandbox() as box:
        assert box.run("ls /proc/$$/fd").ok
        assert "Permission denied" in box.run("cat /proc/1/environ").stderr
        assert not box.run("readlink /proc/1/fd/3").ok
        box.run("for s in $(seq 64); do kill -$s 1; done")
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
def test_the_result_says_what_was_enforced(name):
    result = ringfence.run("true")
    assert result.backend == "native" and result.enforced[name]
    assert "memory" not in ringfence.run("true", memory=None).enforced
