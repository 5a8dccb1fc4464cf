"""`native` runs an image with no daemon."""

import functools
import os
import sys
import tarfile
from pathlib import Path

import pytest
import sample_images
from sample_images import entry, tar, write_oci

import ringfence
from ringfence import Policy, PolicyError, Sandbox, images

pytestmark = [pytest.mark.only("native"), pytest.mark.usefixtures("backend")]


@pytest.fixture
def python():
    return Policy(image=sample_images.real("python"))


@pytest.fixture
def busybox():
    return Policy(image=sample_images.real("busybox"))


@functools.cache
def base():
    with tarfile.open(sample_images.real("busybox")) as archive:
        return archive.extractfile(max(archive, key=lambda member: member.size)).read()


@pytest.fixture
def derived(tmp_path):
    def make(*entries, **settings):
        return Policy(image=write_oci(tmp_path / "i.tar", base(), tar(*entries), settings=settings))

    return make


def link(name, aim):
    return entry(name, kind=tarfile.SYMTYPE, linkname=str(aim))


def test_the_images_files_environment_and_folder_apply(busybox):
    line = "cat /etc/test-image; echo $GREETING $PWD $SHELL; ls -d /usr/share 2>/dev/null"
    assert ringfence.run(line, busybox).stdout == "busybox\nhello /app /bin/sh\n"
    assert ringfence.run("echo $GREETING", busybox, env={"GREETING": "hi"}).stdout == "hi\n"


@pytest.mark.parametrize("disk", ["50MiB", "2GiB"])
def test_the_root_is_writable_and_nothing_stays(busybox, disk):
    line = "echo x >/new && echo x >>/etc/test-image && rm /bin/wc && touch ~/x"
    ringfence.run(line, busybox, disk=disk).check()
    again = ringfence.run("cat /etc/test-image | wc -l; ls /new", busybox, disk=disk)
    assert (again.stdout, again.ok) == ("1\n", False)
    assert not os.path.exists(f"{images.resolve(busybox.image).root}/new")


def test_writes_to_the_root_count_as_disk(busybox):
    assert ringfence.run("head -c 20000000 /dev/zero >/big", busybox, disk="5MiB").reason == "disk"


def test_read_only_leaves_only_the_temp_folder(busybox):
    line = "cat given; for f in /x /etc/x x ~/x /tmp/x; do touch $f 2>/dev/null && echo $f; done"
    assert ringfence.run(line, busybox, read_only=True, files={"given": "1"}).stdout == "1/tmp/x\n"


def test_under_noexec_nothing_that_was_written_runs(busybox):
    line = "for d in / /bin /app /tmp ~; do cp /bin/busybox $d/true && $d/true && echo ran; done"
    line = f"rm /bin/true; {line}"
    assert ringfence.run(line, busybox).stdout == "ran\n" * 5
    assert ringfence.run(line, busybox, noexec=True).stdout == ""


def test_grants_and_the_workspace_hold(busybox, tmp_path):
    for name in ("work", "read", "write", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(f"{name}\n")
    (tmp_path / "work/.env").write_text("secret")
    folders = {"read": [tmp_path / "read"], "write": [tmp_path / "write"], "hide": [".env"]}
    with Sandbox(busybox, workspace=tmp_path / "work", **folders) as box:
        assert box.run("cat .env ../*/file").stdout == "read\nwork\nwrite\n"
        box.run("for d in work read write; do echo new >../$d/file; done")
        assert (tmp_path / "work/file").read_text() == "work\n"
        box.commit()
    texts = [(tmp_path / name / "file").read_text() for name in ("work", "read", "write")]
    assert texts == ["new\n", "read\n", "new\n"]


def test_the_images_folder_acts_as_the_workspace(derived):
    policy = derived(entry("srv/old", b"1"), entry("srv/gone"), WorkingDir="/srv")
    result = ringfence.run("cat old given >out", policy, files={"given": "2"}, collect=["out"])
    assert result.files == {"out": b"12"}
    with Sandbox(policy) as box:
        box.run("echo 3 >new; rm gone; ! mv /srv /moved 2>/dev/null || true").check()
        box.rollback()
        box.run("echo 3 >new; rm gone").check()
        assert "new" in [change.path for change in box.changes()]
        with box.fork() as twin:
            assert twin.run("cat old new; ls").stdout == "13\nnew\nold\n"


def test_the_images_own_python_runs_code_and_cells(python):
    where = "import os, sys; print(sys.executable, os.path.exists(%r))" % ringfence.__file__  # noqa: UP031
    assert ringfence.run_code(where, python).stdout == "/usr/bin/python3 False\n"
    assert ringfence.run_code("print(1)", python, allow_commands=["ls"]).stdout == "1\n"
    with Sandbox(python) as box:
        box.run_cell("x = 41").check()
        assert box.run_cell("x + 1").value == "42"
        box.shell("cd /etc").check()
        assert box.shell("cat test-image").stdout == "python\n"
        assert box.files.read_text("/etc/test-image") == "python\n"


def test_an_image_with_no_python_gets_the_hosts(busybox):
    code = "import subprocess, sys, zlib; subprocess.run([sys.executable, '-c', 'print(1)'])"
    assert ringfence.run_code(code, busybox).stdout == "1\n"
    assert (
        ringfence.run(["python3", "-c", "import ssl, sys; print(sys.version)"], busybox).stdout
        == f"{sys.version}\n"
    )


def test_the_hosts_python_does_not_use_the_images_libraries(derived):
    with open("/proc/self/maps") as maps:
        libc = next(line.split()[-1] for line in maps if "/libc.so" in line or "/ld-musl" in line)
    policy = derived(entry(libc, b"junk"), entry(f"{os.path.dirname(libc)}/libz.so.1", b"junk"))
    assert ringfence.run_code("import zlib; print(1)", policy).stdout == "1\n"


def test_tools_and_elevation_work(busybox, tmp_path):
    gate = ringfence.Gate()

    @gate.tool(read_only=True)
    def double(number: int) -> int:
        return 2 * number

    (tmp_path / "file").write_text("host")
    with Sandbox(busybox, grant=gate.grant(), tools="all", approve=lambda request: True) as box:
        assert box.run_cell("from ringfence_tools import double; double(number=2)").value == "4"
        box.run("echo -n image >/made").check()
        with box.elevate("to read", 30, read=[tmp_path]):
            assert box.run(f"cat /made {tmp_path}/file; touch /more").stdout == "imagehost"
        assert box.run(f"ls /more {tmp_path}/file").stdout == "/more\n"


def test_the_images_links_lead_no_mount_astray(derived, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    names = ("etc", "dev", "proc", ".ringfence", "app", str(Path.home()))
    policy = derived(*(link(name, outside) for name in names), WorkingDir="/app")
    result = ringfence.run(
        "pwd; touch made; echo $$ >/dev/null; ls /proc/1/root/; head -c4 /etc/passwd", policy
    )
    assert result.stdout == f"{outside}\nroot"
    assert not os.listdir(outside)


def test_a_working_folder_that_is_not_the_images_to_name_is_passed_over(derived, tmp_path):
    (granted := tmp_path / "granted/below").mkdir(parents=True)
    for folder in ("/proc/sys", "/.ringfence/run", str(granted), "/"):
        policy = derived(WorkingDir=folder).replace(write=[granted.parent])
        assert ringfence.run("pwd", policy).stdout == "/workspace\n"


def test_the_images_variables_and_modules_reach_only_jobs(derived):
    """The guest is the one process that seccomp doesn't hold."""
    variables = ["LD_PRELOAD=/bin/busybox", "PYTHONHOME=/", "PYTHONPATH=/"]
    with Sandbox(derived(entry("sitecustomize.py", b"raise SystemExit"), Env=variables)) as box:
        box.files.write("a", "1")
        assert box.run("cat a; echo $PYTHONHOME").stdout == "1/\n"


@pytest.mark.parametrize(("field", "value"), [("preload", "json"), ("read", "/")])
def test_what_makes_no_sense_with_an_image_is_refused(busybox, field, value):
    with pytest.raises(PolicyError, match=f"^{field}: "):
        ringfence.run("true", busybox, **{field: [value]})
