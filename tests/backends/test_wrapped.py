"""What is particular to the back ends whose sandbox another program builds."""

import os
import socket
import subprocess
import sys

import matrix
import pytest
from refusals import HIDDEN, READ_ONLY, UNSEEN, refused

import ringfence
from ringfence import PolicyError, Sandbox, Unavailable
from ringfence.backends import programs, selection
from ringfence.linux import landlock

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("bubblewrap", "firejail")]


@pytest.fixture
def afresh(backend):
    """Makes the back end forget its blueprints, before and after a test that changes the host."""
    selection.load(backend).plan_cache.forget()
    yield
    selection.load(backend).plan_cache.forget()


@pytest.fixture
def no_landlock(afresh, monkeypatch):
    monkeypatch.setattr(landlock, "abi", lambda: 0)


@pytest.fixture
def canary(tmp_path):
    (tmp_path / "canary").write_text("canary")
    return tmp_path / "canary"


def test_the_mounts_confine_with_no_landlock(no_landlock, canary):
    allowed = ringfence.run(f"cat {canary} && echo >> {canary}", write=[canary.parent])
    assert (allowed.ok, allowed.stdout, allowed.enforced["files"]) == (True, "canary", "namespace")
    assert refused(ringfence.run(["cat", canary]), UNSEEN)
    assert refused(ringfence.run(f"echo >> {canary}", read=[canary.parent]), READ_ONLY)
    assert refused(ringfence.run(["cat", canary], read=[canary.parent], hide=[canary]), HIDDEN)
    seen = ringfence.run(f"cat /proc/*/root{canary}; find /var /srv /sys -mindepth 1 -maxdepth 1")
    assert seen.stdout == ""


@pytest.mark.usefixtures("unmasked_sockets")
def test_one_sandbox_never_sees_the_folder_of_another(no_landlock, state_home):
    with Sandbox(read=["/"]) as watcher, Sandbox() as other:
        other.run("echo > canary").check()
        assert any("canary" in names for _, _, names in os.walk(state_home))
        assert watcher.run(["find", state_home, "-name", "canary"]).stdout == ""


@pytest.mark.parametrize("name", ["--bind", "a, b;c", "${HOME}", "a #b", "[a]*?", "a  b ", "é'\""])
def test_a_path_is_never_read_as_anything_else(no_landlock, canary, name):
    (folder := canary.parent / name).mkdir()
    (folder / "secret").write_text("canary")
    with Sandbox(workspace=folder, workspace_mode="write") as box:
        assert box.run("cat secret; echo > made").stdout == "canary"
        assert refused(box.run(["cat", canary]), UNSEEN)
    assert (folder / "made").exists()
    hidden = ringfence.run("cat secret", workspace=folder, workspace_mode="read", hide=["secre?"])
    assert refused(hidden, HIDDEN)


@pytest.mark.only("firejail")
@pytest.mark.parametrize("name", ["a\nwhitelist x", "a\\b", "a..b", "can,ry"])
def test_firejail_refuses_a_path_that_it_would_misread(canary, name):
    (path := canary.parent / name).mkdir()
    with pytest.raises(Unavailable, match=r"^read: firejail would misread"):
        ringfence.run("true", read=[path])
    with pytest.raises(PolicyError, match=r"^hide: firejail would misread"):
        ringfence.run("true", read=[canary.parent], hide=[f"{canary.parent}/{name[:1]}*"])


@pytest.mark.only("firejail")
def test_firejail_runs_nothing_where_it_would_not_confine(backend, tmp_path):
    # With no kernel thread in sight, it takes itself to be in a sandbox already.
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    unshare += ["--map-current-user", "--keep-caps"] * bool(os.getuid())
    if subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("it needs a pid namespace")
    touch = ["touch", str(tmp_path / "ran")]
    if not os.getuid():
        subprocess.run(
            [*unshare, "firejail", "--quiet", f"--read-only={tmp_path}", *touch], check=True
        )
        (tmp_path / "ran").unlink()
    code = f"{matrix.preamble(backend)}import ringfence; ringfence.run({touch!r})"
    done = subprocess.run([*unshare, sys.executable, "-c", code], capture_output=True, text=True)
    assert "Unavailable" in done.stderr and not (tmp_path / "ran").exists()
    assert os.getuid() or "it made no mnt namespace" in done.stderr


@pytest.mark.only("bubblewrap")
def test_a_wrapper_that_skips_a_step_runs_nothing(afresh, monkeypatch):
    from ringfence.backends.bubblewrap import options

    real = options.namespaces
    monkeypatch.setattr(
        options, "namespaces", lambda *plan: [w for w in real(*plan) if w != "--unshare-net"]
    )
    with pytest.raises(Unavailable, match="no net namespace"):
        ringfence.run("true")


def test_a_missing_program_is_named_with_its_package(afresh, backend, monkeypatch):
    monkeypatch.setattr(programs, "FOLDERS", [])
    with pytest.raises(Unavailable, match=f"^backend: .*apt install {backend}"):
        ringfence.run("true")
    [finding] = selection.load(backend).diagnose()
    assert not finding.ok and f"apt install {backend}" in finding.fix


@pytest.mark.parametrize("field", ["drop_capabilities", "no_new_privileges"])
def test_what_it_cannot_leave_off_is_refused_by_name(field):
    with pytest.raises(Unavailable, match=f"^{field}: "):
        ringfence.run("true", **{field: False})


def test_root_is_given_up_or_enforced_says_so(backend, state_home):
    with Sandbox() as box:
        box.run("echo > made").check()
        [folder] = [folder for folder, _, names in os.walk(state_home) if "made" in names]
        is_root = os.stat(f"{folder}/made").st_uid == 0
        assert is_root == ("uid 0" in box.enforced["non_root"])
        assert backend == "firejail" or not is_root


def test_a_second_box_runs_no_start_up_hook_of_the_first(canary):
    plant = """
import os, site, sys
hook = "import os; open(os.environ.get('TMPDIR', '/tmp') + '/hook', 'a').write(str(os.getpid()))"
for folder in (site.getusersitepackages(), os.environ.get("RINGFENCE_PACKAGES", "x")):
    try:
        os.makedirs(folder, exist_ok=True)
        open(folder + "/hook.pth", "w").write(hook)
    except OSError:
        pass
home = os.environ["HOME"]
for name in os.listdir(home):
    if os.path.realpath(sys.executable).startswith(f"{home}/{name}/"):
        os.system(f"mv {home}/{name} {home}/moved")
"""
    with Sandbox(approve=lambda request: True) as box:
        box.run_code(plant).check()
        with box.elevate("to read it", 20, read=[canary]):
            assert box.run("ls $TMPDIR/hook /tmp/hook ~/moved").stdout == ""
            assert box.run_code(f"print(open({str(canary)!r}).read())").stdout == "canary\n"
            assert box.run("ls $TMPDIR/hook").ok  # as any program of the sandbox's does


@pytest.mark.only("firejail")
def test_firejail_refuses_to_promise_a_user_that_it_cannot_give():
    ringfence.run("true").check()
    with pytest.raises(Unavailable, match=r"^non_root: "):
        ringfence.run("true", non_root=os.getuid() == 0)


def test_the_allowlist_holds_whoever_owns_the_namespaces():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0)
        port = server.getsockname()[1]
        code = f"import urllib.request as u; u.urlopen('http://own.test:{port}/', timeout=1)"
        pins = {"own.test": "127.0.0.1", "other.test": "127.0.0.1"}
        denied = ringfence.run_code(code, allow_hosts=[f"other.test:{port}"], pin_hosts=pins)
        assert denied.denials[0].target.startswith("own.test")
        with pytest.raises(BlockingIOError):
            server.accept()
        ringfence.run_code(code, allow_hosts=[f"own.test:{port}"], pin_hosts=pins)
        server.accept()[0].close()
