import itertools
import os
import signal
import subprocess
import sys

import pytest

from ringfence import Policy, PolicyError, run_many
from ringfence.batch import WINDOW


def wait_for(path):
    """A program that ends once `path` exists, and fails if it never does."""
    return (
        "import os, time\n"
        "for _ in range(3000):\n"
        f"    if os.path.exists({str(path)!r}): break\n"
        "    time.sleep(0.01)\n"
        "else: raise SystemExit(1)"
    )


def holder(fifo):
    """A job that holds a FIFO open, so that its reader sees when the job starts and ends."""
    os.mkfifo(fifo)
    code = f"import time; f = open({str(fifo)!r}, 'w'); time.sleep(25); f.write('survived')"
    return {"code": code, "policy": {"write": [str(fifo)]}}


def test_results_come_in_the_order_of_the_jobs():
    jobs = [{"id": n, "command": f"sleep 0.{3 - n}; echo {n}"} for n in range(4)]
    results = list(run_many(jobs, workers=4))
    assert [(r.id, r.stdout) for r in results] == [(n, f"{n}\n") for n in range(4)]


def test_no_jobs_give_no_results():
    assert list(run_many([])) == []


def test_a_job_takes_stdin_and_files_and_gives_files_back():
    job = {"command": "cat a - > b", "stdin": "2", "files": {"a": "1"}, "collect": "b"}
    [result] = run_many([job])
    assert result.files == {"b": b"12"}


def test_a_job_overrides_the_policy_for_itself_only():
    show = "echo $A$B"
    jobs = [
        {"command": show, "policy": {"env": {"B": "b"}}},
        {"command": "sleep 20", "policy": Policy(timeout=0.1)},
        {"command": show},
    ]
    first, second, third = run_many(jobs, env={"A": "a"})
    assert (first.stdout, second.reason, third.stdout) == ("b\n", "timeout", "a\n")


def test_a_generator_may_reuse_its_dict():
    def jobs():
        job = {}
        for n in range(8):
            job.update(id=n, code=f"print({n})")
            yield job

    assert [(r.id, int(r.stdout)) for r in run_many(jobs())] == [(n, n) for n in range(8)]


def test_an_endless_generator_is_read_only_a_window_ahead():
    numbers = itertools.count()
    results = run_many(({"id": n, "command": ["true"]} for n in numbers), workers=2)
    assert [result.id for result in itertools.islice(results, 5)] == [0, 1, 2, 3, 4]
    results.close()
    assert next(numbers) <= 5 + 2 * WINDOW


def test_a_slow_job_is_overtaken_by_a_whole_window_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr("ringfence.batch.WINDOW", window := 4)  # The slow job can't wait for 128.
    taken = []

    def jobs():
        yield {"code": wait_for(tmp_path / "go")}
        for n in itertools.count(2):
            taken.append(n)
            yield {"command": ["touch", str(tmp_path / "go")] if n == 2 * window else ["true"]}

    results = run_many(jobs(), workers=2, write=[tmp_path])
    assert next(results).ok
    results.close()
    assert taken[-1] == 2 * window


def test_no_more_than_workers_run_at_once(tmp_path):
    job = {"command": f"mkdir {tmp_path}/lock && sleep 0.05 && rmdir {tmp_path}/lock"}
    assert [r.ok for r in run_many([job] * 4, workers=1, write=[tmp_path])] == [True] * 4


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        ("print(1)", "is not a job"),
        ({}, "exactly one"),
        ({"code": "1", "command": "true"}, "exactly one"),
        ({"cod": "1"}, 'did you mean "code"'),
        ({"code": "1", "timeout": 1}, "policy field"),
        ({"code": 1}, "code: expected text"),
        ({"code": "\ud800"}, "code: expected text"),
        ({"code": "1", "language": "klingon"}, "klingon"),
        ({"command": []}, "command: expected"),
        ({"command": ["a\0"]}, "command: expected"),
        ({"command": "true", "language": "python"}, "goes with"),
        ({"code": "1", "files": {"a": 1}}, "files: expected"),
        ({"code": "1", "files": {"../a": ""}}, "../a"),
        ({"code": "1", "policy": "strict"}, "policy: expected"),
        ({"code": "1", "policy": {"memory": "lots"}}, "memory"),
    ],
)
def test_a_bad_job_is_invalid_and_the_rest_go_on(job, complaint):
    bad, good = run_many([job, {"code": "pass"}])
    assert (bad.reason, good.ok) == ("invalid", True)
    assert complaint in bad.message


def test_a_policy_that_nothing_can_enforce_is_our_error_and_not_the_programs():
    [result] = run_many([{"id": "a", "code": "1", "policy": {"isolation": "vm"}}])
    assert (result.id, result.reason, result.ok) == ("a", "error", False)


@pytest.mark.parametrize("arguments", [{"memory": "lots"}, {"timout": 1}, {"workers": 0}])
def test_bad_arguments_raise_before_the_first_step(arguments):
    with pytest.raises(PolicyError):
        run_many([], **arguments)


def test_a_generator_that_raises_loses_no_earlier_job():
    def jobs():
        yield {"code": "pass"}
        raise LookupError

    results = run_many(jobs(), workers=4)
    assert next(results).ok
    with pytest.raises(LookupError):
        next(results)


def test_closing_early_ends_the_running_jobs(tmp_path):
    results = run_many([{"code": "pass"}, holder(tmp_path / "fifo")], workers=2)
    assert next(results).ok
    with open(tmp_path / "fifo") as fifo:
        results.close()
        os.set_blocking(fifo.fileno(), False)
        assert os.read(fifo.fileno(), 1) == b""


def test_ctrl_c_ends_the_running_jobs_though_the_caller_lives_on(tmp_path):
    caller = (
        "import ringfence, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"try: list(ringfence.run_many([{holder(tmp_path / 'fifo')!r}]))\n"
        "except KeyboardInterrupt: sys.stdin.read()"
    )
    with (
        subprocess.Popen([sys.executable, "-c", caller], stdin=subprocess.PIPE) as process,
        open(tmp_path / "fifo") as fifo,
    ):
        process.send_signal(signal.SIGINT)
        assert fifo.read() == ""
    assert process.returncode == 0
