"""The Seatbelt profile, judged against the policy that it was made from."""

import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from portable.sbpl import Kernel, parse

from ringfence import Policy, PolicyError
from ringfence.backends import direct, scratch
from ringfence.backends.directories import Directories
from ringfence.backends.seatbelt import path_rules, profile
from ringfence.backends.seatbelt.box import SeatbeltConfinement
from ringfence.plan.network_config import NO_NEEDS

HOSTILE = ['"))(allow default)(("', "a\\", "new\nline", "; #|", "a=b -DMARK=x", ".+$^", "é"]
NAMES = ["a", "ab", *HOSTILE[:3]]
WRITING = ("file-write-data", "file-write-create", "file-write-mode", "file-link")
relative = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map("/".join)


def judge(policy, port=0):
    """Both readings of the profile of one box, and its sandbox directories, which are gone by then."""
    confinement = SeatbeltConfinement(direct.plan(policy, NO_NEEDS)[0])
    directories = Directories(policy, confinement.isolation.access, scratch.parent())
    try:
        made = confinement.profile(
            "mark", path_rules.of_box(confinement.isolation.access, directories), port
        )
    finally:
        directories.remove()
    kernels = Kernel(made), Kernel(made, specific_first=True)

    def allows(operation, path="", **facts):
        (verdict,) = {kernel.allows(operation, str(path), **facts) for kernel in kernels}
        return verdict

    return allows, directories


@settings(max_examples=40)
@given(
    st.dictionaries(relative, st.sampled_from(["read", "write", "write", "hide"]), max_size=6),
    st.lists(relative, max_size=4),
    st.booleans(),
)
def test_each_path_gets_what_the_policy_gives_it(modes, others, noexec):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name).resolve()
        for path in modes:
            (top / path).mkdir(parents=True, exist_ok=True)
        fields = {f: [top / p for p in modes if modes[p] == f] for f in ("read", "write", "hide")}
        try:
            policy = Policy(noexec=noexec, **fields)
        except PolicyError:
            assume(False)
        allows, _ = judge(policy)

    def mode_of(path):
        around = [modes[str(p)] for p in (path, *path.parents) if str(p) in modes]
        return "hide" if "hide" in around or not around else around[0]

    named = [Path(path) for path in modes]
    for path in {
        *named,
        *(p / "file" for p in named),
        *(p.parent for p in named),
        *map(Path, others),
    }:
        mode = mode_of(path)
        for operation in ("file-read-data", "file-read-xattr", "file-clone"):
            assert allows(operation, top / path) == (mode != "hide"), (operation, path)
        for operation in WRITING:
            assert allows(operation, top / path) == (mode == "write"), (operation, path)
        runs = mode == "read" or (mode == "write" and not noexec)
        assert (
            allows("process-exec", top / path) == allows("file-map-executable", top / path) == runs
        )
        # Moving it must take nothing that is guarded out from under its rule.
        guarded = [p for p in named if p.is_relative_to(path) and mode_of(p) != "write"]
        if mode != "write" or guarded:
            assert not allows("file-write-unlink", top / path), path
        elif path.name == "file":
            assert allows("file-write-unlink", top / path), path
        if mode != "hide":
            assert all(allows("file-read-metadata", above) for above in (top / path).parents[:-1])


@given(st.lists(st.one_of(st.sampled_from(HOSTILE), st.text(min_size=1)), min_size=1, max_size=4))
def test_no_path_reaches_the_text(names):
    def write(name):
        path = f"/x/{name.replace('/', '').replace(chr(0), '')}x"
        each = [profile.PathRule(f"{path}/{mode}", mode) for mode in ("read", "write", "hide")]
        return path, profile.write(profile.Permissions(each, path, [path], [path], [path]))

    path, made = write("".join(names))
    assert made.text == write("plain")[1].text
    assert set(re.findall(r'\(param "(\w+)"\)', made.text)) == set(made.parameters)
    assert f"-DMARK={path}" in made.arguments() and parse(made.text)


def test_the_default_opens_only_programs_and_its_own_folders(tmp_path):
    allows, directories = judge(Policy())
    for path in (
        os.path.realpath("/bin/sh"),
        os.path.realpath(sys.executable),
        os.path.realpath(os.__file__),
    ):
        assert allows("file-read-data", path) and allows("process-exec", path)
        assert not allows("file-write-data", path)
    for folder in (directories.cwd, directories.home, directories.temp):
        assert allows("file-write-create", f"{folder}/new")
        assert allows("network-bind", f"{folder}/s") and allows("network-outbound", f"{folder}/s")
        assert not allows("file-write-setugid", f"{folder}/new")
    assert not allows("file-write-data", f"{directories.root}/plan")
    for path in (
        Path.home(),
        tmp_path,
        "/private/tmp/x",
        "/System/Volumes/Data/Users",
        "/dev/ttys001",
        "/dev/disk0",
    ):
        assert not allows("file-read-data", path) and not allows("file-write-data", path)
    assert allows("file-write-data", "/dev/ttys001", extension="com.apple.sandbox.pty")


def test_other_processes_and_the_hosts_services_are_out_of_reach():
    allows, _ = judge(Policy(host_network=True))
    for operation in ("signal", "process-info-pidinfo"):
        assert allows(operation, target="same-sandbox") and not allows(operation, target="others")
    assert allows("mach-lookup", "mark") and not allows("mach-lookup", "mark.not")
    for service in (
        "SecurityServer",
        "coreservices.launchservicesd",
        "pasteboard.1",
        "cfprefsd.agent",
    ):
        assert not allows("mach-lookup", f"com.apple.{service}")
    for operation in (
        "lsopen",
        "appleevent-send",
        "job-creation",
        "ipc-posix-shm-read-data",
        "ipc-sysv-shm",
    ):
        assert not allows(operation)
    assert allows("sysctl-read", "hw.ncpu") and not allows("sysctl-read", "kern.procargs2")
    assert not allows("system-fcntl", fcntl_command="80")
    assert not allows("network-outbound", "/private/var/run/docker.sock")


@pytest.mark.parametrize("fields", [{}, {"allow_hosts": ["example.com"]}, {"host_network": True}])
def test_the_network_is_the_proxys_port_or_nothing(fields):
    proxied, whole = "allow_hosts" in fields, "host_network" in fields
    allows, _ = judge(Policy(**fields), port=5000 * proxied)
    assert allows("network-outbound", "localhost:5000", protocol="tcp") == (proxied or whole)
    for address, protocol in (
        ("localhost:5000", "udp"),
        ("localhost:5001", "tcp"),
        ("192.0.2.1:5000", "tcp"),
    ):
        assert allows("network-outbound", address, protocol=protocol) == whole
        assert allows("network-bind", address, protocol=protocol) == whole
    assert allows("network-outbound", "/private/var/run/mDNSResponder") == whole


def test_an_open_home_keeps_its_credentials_and_start_up_files(tmp_path, monkeypatch):
    home = tmp_path.resolve()
    monkeypatch.setenv("HOME", str(home))
    for name in (
        ".ssh/key",
        ".aws/config",
        ".claude/settings.json",
        ".zshrc",
        "project/.git/config",
    ):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch()
    allows, directories = judge(
        Policy(write=[home], read=[home / ".aws/config"], workspace=home / "project")
    )
    assert allows("file-write-create", home / "new") and allows(
        "file-read-data", home / ".aws/config"
    )
    assert not any(
        allows("file-read-data", home / n)
        for n in (".ssh/key", ".aws/other", ".claude/settings.json", ".zshrc")
    )
    assert not allows("file-write-data", home / ".zshrc")
    for path in (home / "project/file", home / "project/.git/config"):
        assert allows("file-read-data", path) and not allows("file-write-data", path)
    # In the copy a protected file can be written too, since the review holds it back.
    assert all(allows("file-write-data", f"{directories.cwd}/{n}") for n in ("file", ".git/config"))
    assert not allows("file-write-unlink", home / "project/.git")
    assert not allows("file-write-create", home / "Library/LaunchAgents/new.plist")
    assert not allows("file-clone", home, vnode_type="DIRECTORY")


def test_opening_everything_leaves_other_sandboxes_closed():
    allows, directories = judge(Policy(write=["/"]))
    assert allows("file-write-create", f"{directories.temp}/new")
    assert not allows("file-read-data", f"{directories.root}0/plan")
    assert not allows("file-read-data", f"/System/Volumes/Data{directories.root}0/plan")


def test_read_only_leaves_only_the_temp_folder(tmp_path):
    allows, directories = judge(Policy(read_only=True, workspace=tmp_path))
    assert allows("file-write-create", f"{directories.temp}/new")
    assert not any(
        allows("file-write-create", f"{top}/new") for top in (directories.cwd, directories.home)
    )
