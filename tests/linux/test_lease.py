import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ringfence.linux.lease import Lease, abandoned

TAKE = "import os, sys; from ringfence.linux.lease import Lease; lease = Lease(sys.argv[1])\n"


def owner(parent, then):
    """A process that takes a lease in `parent`, and then runs some code."""
    command = [sys.executable, "-c", TAKE + then, parent]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_folder_is_abandoned_only_once_its_owner_is_killed(tmp_path):
    with owner(tmp_path, "print(lease.path, flush=True); input()") as process:
        path = process.stdout.readline().strip()
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o700
        assert list(abandoned(str(tmp_path))) == []
        process.kill()
    assert list(abandoned(str(tmp_path))) == [path]


@pytest.mark.parametrize(
    "linger",
    [
        "if os.fork() == 0: print(lease.path, flush=True); sys.stdin.read()",
        "os.posix_spawn('/bin/sh', ['sh', '-c', f'echo {lease.path}; read x'], {})",
    ],
    ids=["forked", "executed"],
)
def test_a_child_that_outlives_the_owner_does_not_keep_the_lease(tmp_path, linger):
    with owner(tmp_path, linger) as process:
        path = process.stdout.readline().strip()
        process.wait()
        assert list(abandoned(str(tmp_path))) == [path]


def test_a_forked_child_cannot_release_its_parents_lease(tmp_path):
    code = "if os.fork() == 0: lease.release(); os._exit(0)\n"
    with owner(tmp_path, code + "os.wait(); print(lease.path, flush=True); input()") as process:
        assert os.path.isdir(process.stdout.readline().strip())
        assert list(abandoned(str(tmp_path))) == []
        process.kill()


def test_release_removes_an_empty_folder_and_abandons_a_full_one(tmp_path):
    empty, full = Lease(str(tmp_path)), Lease(str(tmp_path))
    Path(full.path, "left").touch()
    for lease in (empty, full, empty):
        lease.release()
    assert not os.path.exists(empty.path)
    assert list(abandoned(str(tmp_path))) == [full.path]


def test_only_leases_are_ever_offered_for_sweeping(tmp_path):
    (tmp_path / "ringfence-notes").mkdir()
    (tmp_path / "ringfence-0123456789ab").symlink_to("ringfence-notes")
    (tmp_path / "ringfence-0123456789ac").touch()
    ours = tmp_path / "ringfence-0123456789ad"
    ours.mkdir()
    assert list(abandoned(str(tmp_path))) == [str(ours)]
    assert list(abandoned(str(tmp_path / "missing"))) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_left_alone(tmp_path):
    folder = tmp_path / "ringfence-0123456789ab"
    folder.mkdir()
    assert list(abandoned(str(tmp_path))) == [str(folder)]
    os.chown(folder, 12345, 12345)
    assert list(abandoned(str(tmp_path))) == []


def test_a_folder_whose_maker_died_before_locking_it_is_swept_in_time(tmp_path):
    folder = tmp_path / "ringfence-0123456789ab"
    folder.mkdir(stat.S_ISVTX | 0o700)
    assert list(abandoned(str(tmp_path))) == []
    os.utime(folder, (0, 0))
    assert list(abandoned(str(tmp_path))) == [str(folder)]


def test_a_sweeper_never_takes_a_lease_that_is_being_made(tmp_path):
    taken, done = [], threading.Event()

    def sweep():
        while not done.is_set():
            taken.extend(abandoned(str(tmp_path)))

    sweeper = threading.Thread(target=sweep)
    sweeper.start()
    try:
        for _ in range(500):
            Lease(str(tmp_path)).release()
    finally:
        done.set()
        sweeper.join()
    assert taken == []
