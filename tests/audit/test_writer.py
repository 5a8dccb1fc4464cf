"""The file: private, whole, shared and rotated."""

import fcntl
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringfence import SandboxError, Unavailable
from ringfence.audit import Recorder, locate, writer

START = "import os, sys; from ringfence.audit import Recorder; r = Recorder(sys.argv[1])\n"


def python(code, log):
    command = [sys.executable, "-c", START + code, str(log.path)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output(process):
    text = process.communicate(timeout=60)[0]
    assert process.returncode == 0
    return text


def test_the_default_log_is_in_the_state_folder(state_home):
    assert locate(True) == locate("default")
    assert locate(True).startswith(os.path.realpath(state_home))


def test_a_log_is_private_to_its_owner(log):
    log.recorder().ready()
    assert (log.path.stat().st_mode & 0o777, log.path.parent.stat().st_mode & 0o777) == (
        0o600,
        0o700,
    )
    log.path.chmod(0o644)
    log.recorder().ready()
    assert log.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("plant", [os.symlink, os.link])
def test_nothing_is_written_through_a_planted_link(log, tmp_path, plant):
    log.fill(1)
    canary = tmp_path / "canary"
    canary.touch()
    log.path.unlink()
    plant(canary, log.path)
    with pytest.raises(Unavailable, match="it is a link; remove the link"):
        log.recorder().ready()
    with pytest.raises(SandboxError, match="it is a link"):
        log.fill(1)
    assert canary.read_bytes() == b""


@pytest.mark.parametrize("text", ["my notes", "my\nnotes\n", "x" * 2_000_000], ids=len)
def test_a_file_that_is_no_log_is_left_alone(tmp_path, text):
    notes = tmp_path / "notes"
    notes.write_text(text)
    before = notes.stat().st_mode
    with pytest.raises(Unavailable, match="other than an audit log"):
        Recorder(notes).ready()
    assert (notes.read_text(), notes.stat().st_mode) == (text, before)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Unavailable, match="not a plain file"):
        Recorder(tmp_path / "pipe").ready()


def test_a_removed_log_is_made_again_or_refused(log):
    log.fill(3)
    shutil.rmtree(log.path.parent)
    log.fill(1)
    assert (log.verify().fault, log.verify().records) == (None, 1)
    shutil.rmtree(log.path.parent)
    log.path.parent.touch()
    with pytest.raises(Unavailable, match="Not a directory"):
        log.recorder().ready()


def test_without_room_nothing_starts_and_no_half_record_stays(log):
    code = """
import resource
r.ready(); r.event("tool", {})
hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
resource.setrlimit(resource.RLIMIT_FSIZE, (400, hard))
for step in (r.ready, lambda: r.event("tool", {"text": "x" * 1000})):
    try: step()
    except Exception as error: print(type(error).__name__, os.path.getsize(r.path) < 400)
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
r.ready(); r.event("tool", {})
"""
    assert output(python(code, log)) == "Unavailable True\nSandboxError True\n"
    assert (log.verify().fault, log.verify().records) == (None, 2)


def test_a_lock_that_is_never_released_is_an_error(log, monkeypatch):
    monkeypatch.setattr(writer, "PATIENCE", 0.05)
    log.fill(1)
    with open(log.path) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        with pytest.raises(SandboxError, match="keeps it locked"):
            log.fill(1)
    log.fill(1)
    assert log.verify().records == 2


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("kept", [1, 30, -2, -1])
def test_a_log_cut_short_keeps_every_whole_record_and_goes_on(log, before, kept):
    log.fill(before + 1)
    *whole, last = log.path.read_bytes().splitlines(keepends=True)
    log.path.write_bytes(b"".join(whole) + last[:kept])
    lacks_only_newline = kept == -1
    assert (log.verify().fault, log.verify().records) == (None, before + lacks_only_newline)
    log.fill(1)
    kinds = ["tool"] * before + ["tool" if lacks_only_newline else "repair", "tool"]
    assert [record["kind"] for record in log.records()] == kinds
    assert log.verify().fault is None


def test_threads_share_one_chain(log):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(log.fill, [100] * 8))
    assert (log.verify().fault, log.verify().records) == (None, 800)


def test_processes_and_their_forks_share_one_chain_across_rotation(log, monkeypatch):
    monkeypatch.setenv("RINGFENCE_AUDIT_SIZE", "64KiB")
    code = """
r.ready(); child = os.fork()
for i in range(200): r.ready(); r.event("tool", {"pid": os.getpid(), "i": i})
if child: assert os.wait()[1] == 0
"""
    for process in [python(code, log) for _ in range(4)]:
        output(process)
    assert len({tuple(record["data"].values()) for record in log.records("tool")}) == 1600
    assert len(log.files()) > 4
    assert (log.verify().fault, log.verify().first) == (None, 1)


def test_rotation_bounds_the_log_and_keeps_it_verifiable(log, small_files):
    log.fill(1000)
    assert len(log.files()) == 10
    assert all(file.stat().st_size < 9000 for file in log.files())
    verdict = log.verify()
    assert verdict.fault is None
    assert verdict.first > 1


def test_a_crash_in_the_middle_of_rotation_loses_nothing(log, small_files):
    log.fill(100)
    count = len(log.files())
    for age in range(count - 1, 0, -1):
        os.rename(f"{log.path}.{age}", f"{log.path}.{age + 1}")
    log.fill(50)
    assert (log.verify().fault, len(log.records("tool"))) == (None, 150)


def test_many_logs_keep_few_descriptors(tmp_path):
    before = len(os.listdir("/dev/fd"))
    for index in range(100):
        Recorder(tmp_path / str(index)).event("tool", {})
    assert len(os.listdir("/dev/fd")) <= before + 16
