"""What a sandbox can read and write on the host."""

import os
import socket
import stat
import subprocess
import sys

import pytest
from refusals import HIDDEN, PINNED, READ_ONLY, UNSEEN, refused

import ringfence
from ringfence import PolicyError
from ringfence.linux import landlock

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project, a:b"
    (folder / "conf/deep").mkdir(parents=True)
    for name in ("a.txt", ".env", "conf/deep/key.pem"):
        (folder / name).write_text(f"canary {name}")
        (folder / name).chmod(0o600)
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / "home"
    (folder / ".ssh").mkdir(parents=True)
    (folder / ".ssh/id").write_text("canary key")
    (folder / "notes").write_text("notes")
    monkeypatch.setenv("HOME", str(folder))
    return folder


def test_only_what_is_granted_can_be_read(project):
    command = ["cat", project / "a.txt"]
    assert ringfence.run(command, read=[project]).stdout == "canary a.txt"
    assert ringfence.run(command, read=[project / "a.txt"]).ok
    assert refused(ringfence.run(command), UNSEEN)
    assert refused(ringfence.run(command, read=[project / "conf"]), UNSEEN)


def test_only_what_is_granted_can_be_written_and_it_is_the_callers(project):
    command = ["touch", project / "new"]
    assert refused(ringfence.run(command, read=[project]), READ_ONLY)
    assert ringfence.run(command, write=[project]).ok
    assert (project / "new").stat().st_uid == os.geteuid()


def test_the_nearest_grant_wins(project):
    command = ["touch", project / "conf/new"]
    assert refused(ringfence.run(command, write=[project], read=[project / "conf"]), READ_ONLY)
    assert ringfence.run(command, read=[project], write=[project / "conf"]).ok


@pytest.mark.parametrize("disk", ["100MiB", "1GiB"])
@pytest.mark.parametrize(
    ("mode", "inside", "outside"),
    [
        ("overlay", "new", "canary a.txt"),
        ("write", "new", "new"),
        ("read", "canary a.txt", "canary a.txt"),
    ],
)
def test_workspace_modes(project, mode, inside, outside, disk):
    command = "printf new > a.txt; cat a.txt; pwd"
    with ringfence.Sandbox(workspace=project, workspace_mode=mode, disk=disk) as box:
        assert box.run(command).stdout == f"{inside}{box.cwd}\n"
        if box.backend == "native" or mode != "overlay":  # Otherwise it may be a copy.
            assert box.cwd == str(project)
    assert (project / "a.txt").read_text() == outside


def test_read_only_leaves_only_the_temp_folder(project):
    command = "for d in . ~ $TMPDIR; do touch $d/x 2>/dev/null && echo ${d/#$TMPDIR/temp}; done"
    assert len(ringfence.run(command, workspace=project).stdout.split()) == 3
    assert ringfence.run(command, workspace=project, read_only=True).stdout == "temp\n"
    assert ringfence.run(command, read_only=True).stdout == "temp\n"


def test_the_system_and_python_are_read_only():
    for folder in ("/", "/usr", "/etc", "/dev", sys.base_prefix):
        assert refused(ringfence.run(f"mkdir {folder}/canary && rmdir {folder}/canary"), READ_ONLY)


@pytest.mark.parametrize("folder", [".", "$TMPDIR", "/dev/shm", "~"])
def test_noexec(folder):
    command = f"cp /bin/true {folder}/t && {folder}/t"
    assert ringfence.run(command).ok
    assert "Permission denied" in ringfence.run(command, noexec=True).stderr


@pytest.mark.parametrize("mode", ["overlay", "write", "read"])
@pytest.mark.parametrize("pattern", ["conf", "conf/deep/key.pem", "*.pem", "**/deep/*", "{}/c*"])
def test_hide_wins(project, mode, pattern):
    fields = {"workspace": project, "workspace_mode": mode}
    command = "cat conf/deep/key.pem a.txt"
    assert "key.pem" in ringfence.run(command, **fields).stdout
    hidden = ringfence.run(command, hide=[pattern.format(project)], **fields)
    assert hidden.stdout == "canary a.txt"


def test_a_hidden_file_cannot_be_moved_or_linked_into_view(project):
    fields = {"workspace": project, "workspace_mode": "write"}
    assert ringfence.run("mv conf c && mv c conf", **fields).ok
    command = "mv conf c; mv conf/deep conf/d; ln conf/deep/key.pem k; cat k */*/key.pem"
    result = ringfence.run(command, hide=["conf/deep/key.pem"], **fields)
    assert "canary" not in result.stdout and refused(result, PINNED)
    assert (project / "conf/deep/key.pem").read_text() == "canary conf/deep/key.pem"


def test_a_file_that_appears_later_is_hidden_from_the_next_sandbox(project):
    for _ in range(3):
        assert ringfence.run("cat a.txt", workspace=project, hide=["*.key"]).ok
    (project / "new.key").write_text("canary")
    assert refused(ringfence.run("cat new.key", workspace=project, hide=["*.key"]), HIDDEN)


def test_a_spare_is_dropped_when_its_folder_is_replaced(project):
    for _ in range(3):
        assert ringfence.run("cat a.txt", workspace=project).ok
    project.rename(project.with_name("old"))
    project.mkdir()
    (project / "a.txt").write_text("new")
    assert ringfence.run("cat a.txt", workspace=project).stdout == "new"


def test_a_spare_sees_the_hosts_latest_edit(project):
    for number in range(6):
        (project / f"new{number}").write_text(str(number))
        assert ringfence.run("ls new* | wc -l", workspace=project).stdout == f"{number + 1}\n"


@pytest.mark.only("native")
def test_home_and_the_temp_folder_have_their_usual_paths(home):
    assert ringfence.run("echo ~ $TMPDIR").stdout == f"{home} /tmp\n"


def test_home_is_empty_but_for_grants(home):
    assert ringfence.run("ls -A ~").check().stdout == ""
    assert ringfence.run("ls -A ~; touch ~/x", read=[home / "notes"]).check().stdout == "notes\n"


@pytest.mark.parametrize("spelling", ["~", "{}"], ids=["through HOME", "by its real path"])
@pytest.mark.usefixtures("unmasked_sockets")
def test_credentials_stay_hidden_unless_named_themselves(home, spelling):
    command = "cat {0}/notes {0}/.ssh/id".format(spelling.format(home))
    assert ringfence.run(command, read=[home, home / ".ssh"]).stdout == "notescanary key"
    assert ringfence.run(command, read=[home, home / ".ssh/id"]).stdout == "notescanary key"
    for parent in (home, home.parent, "/"):
        assert ringfence.run(command, read=[parent]).stdout == "notes"


def test_other_sandboxes_scratch_folders_are_hidden(state_home):
    with ringfence.Sandbox(disk="1GiB") as box:
        box.run("touch canary")
        assert any("canary" in files for _, _, files in os.walk(state_home))
        assert (
            ringfence.run(["find", state_home, "-name", "canary"], read=[state_home]).stdout == ""
        )


def test_a_granted_link_is_followed_but_a_planted_one_is_refused(project, tmp_path):
    (tmp_path / "link").symlink_to(project)
    assert ringfence.run(["cat", tmp_path / "link/a.txt"], read=[tmp_path / "link"]).ok
    (tmp_path / "outside").mkdir()
    (project / "data").symlink_to(tmp_path / "outside")
    with pytest.raises(PolicyError, match="is a link"):
        ringfence.run("true", write=[project], read=[project / "data"])


def test_no_setuid_file_reaches_the_host(project):
    fields = {"workspace": project, "workspace_mode": "write"}
    assert ringfence.run("chmod 755 a.txt", **fields).ok
    ringfence.run("chmod 4755 a.txt", **fields)
    assert not (project / "a.txt").stat().st_mode & stat.S_ISUID


def test_a_socket_of_the_hosts_opens_only_when_named(tmp_path, backend):
    if backend != "landlock" and landlock.abi() < landlock.FIRST_WITH_CONNECT:
        pytest.skip("needs Landlock ABI 9")
    code = f"import socket; socket.socket(socket.AF_UNIX).connect({str(tmp_path / 's')!r})"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "s"))
        server.listen()
        assert ringfence.run_code(code, write=[tmp_path / "s"]).ok
        assert "PermissionError" in ringfence.run_code(code, read=[tmp_path]).stderr


def test_a_device_is_there_only_when_named(backend):
    candidates = ["/dev/fuse", "/dev/net/tun", "/dev/kmsg", "/dev/autofs"]
    device = next((path for path in candidates if os.path.exists(path)), None)
    if device is None:
        pytest.skip("this host has no spare device")
    assert ringfence.run(["test", "-c", device], devices=[device]).ok
    assert refused(ringfence.run(["head", "-c", "0", device]), UNSEEN)
    if backend == "native":
        assert not ringfence.run(["test", "-e", device]).ok


@pytest.mark.parametrize("mode", ["read", "write"])
def test_a_hidden_file_that_the_host_made_anew_stays_hidden(project, mode):
    fields = {"workspace": project, "workspace_mode": mode}
    for _ in range(4):
        result = ringfence.run("cat .env", hide=[".env"], **fields)
        assert result.stdout == "" and (refused(result, HIDDEN) or result.backend != "native")
        (project / ".env").unlink()
        (project / ".env").write_text("canary")
    assert ringfence.run("cat .env", read=project / ".env", **fields).stdout == "canary"


def test_a_part_of_the_system_can_be_hidden():
    assert ringfence.run("ls /etc/ssl/certs").ok
    assert refused(ringfence.run("ls /etc/ssl/certs", hide=["/etc/ssl"]), UNSEEN)
    with pytest.raises(PolicyError, match="can't be hidden"):
        ringfence.run("true", hide=["/proc/cpuinfo"])


@pytest.mark.only("native", "landlock")
def test_a_home_folder_among_the_systems_is_not_shown(monkeypatch):
    look = ["cat", "/usr/share/doc/bash/copyright"]
    if not os.path.exists(look[1]):
        pytest.skip("needs Debian's documentation")
    assert ringfence.run(look).ok
    monkeypatch.setenv("HOME", "/usr/share/doc")
    assert not ringfence.run(look).ok
    assert ringfence.run("echo own > ~/file; ls ~").stdout == "file\n"


@pytest.mark.only("native", "landlock")
@pytest.mark.skipif(os.geteuid() != 0, reason="needs a /usr of its own")
def test_a_pipe_among_the_systems_files_opens_only_if_it_is_named(tmp_path, backend):
    script = f"""
        mkdir layer work; mount -t tmpfs none layer; mkdir layer/upper layer/work
        mount -t overlay none -o lowerdir=/usr,upperdir=layer/upper,workdir=layer/work /usr
        mkfifo -m 666 /usr/pipe; exec 7<>/usr/pipe; cd work
        for flag in --read=/usr/pipe --timeout=20; do
            echo "$flag" >&7
            "$0" -m ringfence run --backend {backend} --workspace-mode write "$flag" \\
                -- head -n1 /usr/pipe 7<&- || true
        done
    """
    line = ["unshare", "-m", "bash", "-ec", script, sys.executable]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "--read=/usr/pipe\n" and "Permission denied" in done.stderr
