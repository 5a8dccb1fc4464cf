import os
import subprocess
import sys

import pytest

from ringfence.linux import proc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")


def test_a_process_cannot_forge_its_fields_by_its_name():
    code = "open('/proc/self/comm', 'w').write(') Z 1\\nPPid: 1'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        stat = proc.stat(child.pid)
        status = proc.read(f"{child.pid}/status")
        children = proc.children(os.getpid())
        child.communicate(b"\n")
    assert (stat.parent, stat.threads, stat.is_running) == (os.getpid(), 1, True)
    assert proc.field(status, b"PPid") == b"%d" % os.getpid()
    assert child.pid in children


def test_a_process_that_has_gone_reads_as_empty():
    gone = 1 << 23  # above the kernel's highest pid
    assert proc.stat(gone) is None
    assert proc.read(f"{gone}/status") == b""
    assert proc.threads(gone) == proc.children(gone) == []


def test_a_mount_table_that_cannot_be_read_is_an_error(tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    try:
        with pytest.raises(FileNotFoundError):
            proc.mountinfo(folder)
    finally:
        os.close(folder)


def test_mount_points_are_unescaped():
    (mount,) = proc.mounts(b"3 0 0:3 /a /my\\040files ro,nosuid shared:9 - tmpfs none rw,size=4k\n")
    assert (mount.root, mount.point, mount.read_only) == ("/a", "/my files", True)
    assert (mount.filesystem, mount.super_options) == ("tmpfs", ["rw", "size=4k"])
