import json
import os
import pty
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

BATCH = [sys.executable, "-m", "ringfence", "batch", "jobs.jsonl", "-o", "results.jsonl"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_jobs(*jobs):
    with open("jobs.jsonl", "w") as file:
        file.writelines(f"{job if isinstance(job, str) else json.dumps(job)}\n" for job in jobs)


def batch(*flags):
    done = subprocess.run([*BATCH, *flags], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def results():
    with open("results.jsonl") as file:
        return [json.loads(line) for line in file]


@contextmanager
def stalled_batch(folder):
    """A batch of 20 jobs with clashing and missing ids, whose eleventh waits for a file."""
    (folder / "shared").mkdir()
    os.mkfifo(folder / "shared/started")
    jobs = [{"id": "same" if n % 2 else None, "command": f"echo {n}"} for n in range(20)]
    stall = f"cd {folder}/shared; test -e go || {{ : > started; sleep 25; }}; echo 10"
    written = [str(folder / "shared"), str(folder / "shared/started")]
    jobs[10] = {"command": stall, "policy": {"write": written}}
    write_jobs(*jobs)
    with subprocess.Popen([*BATCH, "--workers", "1"]) as process:
        try:
            (folder / "shared/started").read_text()
            yield process
        finally:
            process.kill()
    (folder / "shared/go").touch()


def test_each_job_gets_a_line_and_the_summary_counts_by_reason():
    slow = {"command": "sleep 20", "policy": {"timeout": 0.1}}
    write_jobs({"id": "a", "code": "print(1)"}, "", "{oops", {"command": "exit 3"}, slow)
    done = batch("--json")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["total"], summary["ok"]) == (0, 4, 1)
    assert summary["reasons"] == {"exited": 2, "invalid": 1, "timeout": 1}
    good, bad, failed, _ = results()
    assert (good["version"], good["id"], good["stdout"]) == (1, "a", "1\n")
    assert (bad["line"], failed["exit_code"]) == (3, 3)
    assert bad["message"].startswith("line 3: not JSON")


def test_our_own_failure_shows_in_the_exit_status():
    write_jobs({"code": "1", "policy": {"isolation": "vm"}})
    assert batch().returncode == 1


def test_after_sigkill_no_job_is_lost_or_doubled(folder):
    with stalled_batch(folder):
        pass
    before = (folder / "results.jsonl").read_bytes()
    assert json.loads(batch("--json").stdout)["resumed"] == before.count(b"\n") >= 9
    assert (folder / "results.jsonl").read_bytes().startswith(before)
    assert [result["stdout"] for result in results()] == [f"{n}\n" for n in range(20)]


@pytest.mark.parametrize("kept", [1, 40, -1])
def test_a_torn_last_line_is_run_again(folder, kept):
    write_jobs({"code": "print(0)"}, {"code": "print(1)"})
    batch()
    first, second = (folder / "results.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "results.jsonl").write_bytes(first + second[:kept])
    assert json.loads(batch("--json").stdout)["resumed"] == 1
    assert [result["stdout"] for result in results()] == ["0\n", "1\n"]


def test_two_batches_cannot_write_one_file(folder):
    with stalled_batch(folder):
        done = batch()
    assert done.returncode == 125
    assert "another batch" in done.stderr


@pytest.mark.parametrize("jobs", [[{"id": "a", "code": "print(2)"}], []])
def test_results_of_other_jobs_are_refused_and_kept(jobs):
    write_jobs({"id": "a", "code": "print(1)"})
    batch()
    write_jobs(*jobs)
    done = batch()
    assert (done.returncode, "can't resume" in done.stderr) == (125, True)
    assert [result["stdout"] for result in results()] == ["1\n"]


@pytest.mark.parametrize("text", ["my notes", '{"code": "1"}\n', '{"version":2}\n'])
def test_a_file_that_is_not_ours_is_left_alone(folder, text):
    write_jobs({"code": "1"})
    (folder / "results.jsonl").write_text(text)
    assert batch().returncode == 125
    assert (folder / "results.jsonl").read_text() == text


def test_a_terminal_gets_a_progress_bar_and_no_control_codes_of_a_jobs():
    write_jobs({"code": "pass"}, {"\x1b]0;title\x07": 1})
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(BATCH, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"2/2" in shown
    assert b"title" in shown
    assert b"\x1b]0;" not in shown


@pytest.mark.timeout(300)
def test_memory_does_not_grow_with_the_number_of_jobs():
    # In a new process, since tracemalloc also counts what the threads of earlier tests allocate.
    code = """
import json, tracemalloc
from pathlib import Path
from ringfence import Policy
from ringfence.batch.files import run_file
for count in (1, 500, 5000):  # The first pays for the imports.
    Path("jobs.jsonl").write_text("".join(json.dumps({"id": n}) + "\\n" for n in range(count)))
    tracemalloc.start()
    for _ in ("run", "resume"):
        with open("jobs.jsonl", "rb") as jobs:
            assert run_file(jobs, f"{count}.jsonl", Policy(), 2, lambda _: None).total == count
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
"""
    _, few, many = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert many < few + 500_000
