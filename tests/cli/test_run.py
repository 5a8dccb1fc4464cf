import json
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack
from subprocess import PIPE

import pytest

RUN = [sys.executable, "-m", "ringfence", "run"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RINGFENCE_POLICY", raising=False)
    return tmp_path


def run(*arguments, stdin=b""):
    return subprocess.run([*RUN, *arguments], input=stdin, capture_output=True, timeout=60)


@pytest.fixture
def start():
    """Start `ringfence run` on a shell line, and return once it has printed "ready"."""

    def reset_signals():  # A test runner in the background has some of them ignored.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    def start(line):
        command = [*RUN, "--timeout", "25", "--output", "none", "sh", "-c", line]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), PIPE)
        process = stack.enter_context(
            subprocess.Popen(command, preexec_fn=reset_signals, **streams)
        )
        stack.callback(process.kill)
        assert process.stdout.readline() == b"ready\n"
        return process

    with ExitStack() as stack:
        yield start


def test_streams_and_status_are_the_programs_own():
    done = run("--", "sh", "-c", "echo out; echo err >&2; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, b"out\n", b"err\n")


def test_bytes_pass_through_exactly_in_both_directions():
    data = random.Random(0).randbytes(5 * 2**20)
    assert run("--output", "none", "cat", stdin=data).stdout == data


def test_a_long_stream_arrives_whole_and_without_comment():
    done = run("--output", "none", "head", "-c", "100000000", "/dev/zero")
    assert (len(done.stdout), done.stderr) == (100_000_000, b"")


def test_output_and_input_flow_while_the_program_runs(start):
    process = start("echo ready; read line; echo got $line")
    process.stdin.write(b"it\n")
    process.stdin.flush()
    assert process.stdout.readline() == b"got it\n"
    assert process.wait(10) == 0  # With our end of stdin still open.


def test_input_that_the_program_never_reads_does_no_harm():
    done = run("true", stdin=bytes(2**22))
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_closed_stdin_reads_as_empty():
    done = subprocess.run(["sh", "-c", '"$@" <&-', "-", *RUN, "wc", "-c"], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"0\n")


def test_flags_after_the_programs_name_are_its_own():
    assert run("printf", "%s ", "--json", "--", "--cpu_time").stdout == b"--json -- --cpu_time "


def test_changes_reach_the_current_folder_only_in_write_mode(project):
    (project / "note").write_text("old\n")
    assert run("sh", "-c", "echo new >> note; cat note").stdout == b"old\nnew\n"
    assert (project / "note").read_text() == "old\n"
    run("--workspace-mode", "write", "sh", "-c", "echo new >> note")
    assert (project / "note").read_text() == "old\nnew\n"


def test_commit_applies_the_changes_only_on_success(project):
    assert run("--commit", "sh", "-c", "touch bad; exit 1").returncode == 1
    assert run("--commit", "touch", "good").returncode == 0
    assert os.listdir(project) == ["good"]


@pytest.mark.parametrize("flags", ["--preset dev", "--workspace none", "--workspace-mode read"])
def test_commit_without_an_overlay_is_refused_before_anything_runs(flags):
    done = run("--commit", *flags.split(), "echo", "ran")
    assert (done.returncode, done.stdout) == (125, b"")
    assert done.stderr.startswith(b"ringfence: --commit: ")


def test_json_lists_the_changes_that_are_kept():
    done = run("--json", "touch", "made")
    assert [change["path"] for change in json.loads(done.stdout)["changes"]["pending"]] == ["made"]
    assert done.stderr == b""


def test_a_hidden_file_cannot_be_read(project):
    (project / "private").write_text("canary")
    assert run("cat", "private").stdout == b"canary"
    assert run("--hide", "private", "sh", "-c", "cat private; echo done").stdout == b"done\n"


@pytest.mark.timing
def test_a_timeout_is_124_and_keeps_the_output_so_far():
    done = run("--timeout", "1s", "sh", "-c", "echo early; sleep 20")
    assert (done.returncode, done.stdout) == (124, b"early\n")
    assert b"timeout" in done.stderr.splitlines()[-1]


def test_another_limit_is_137_and_names_its_field():
    flood = ("head", "-c", "100000", "/dev/zero")
    assert len(run(*flood).stdout) == 100_000
    done = run("--output", "1k", *flood)
    assert done.returncode == 137
    assert len(done.stdout) <= 1024
    assert b"output" in done.stderr.splitlines()[-1]


def test_truncated_output_keeps_its_head_and_tail():
    done = run("--output", "1k", "--overflow", "truncate", "seq", "100000")
    assert done.returncode == 0
    assert done.stdout.startswith(b"1\n2\n")
    assert done.stdout.endswith(b"99999\n100000\n")
    assert b"left out" in done.stderr


def test_a_program_that_cannot_start_is_reported_as_shells_do(project):
    (project / "plain").write_text("text")
    assert run("./plain").returncode == 126
    done = run("ls -l")
    assert done.returncode == 127
    assert b"sh -c" in done.stderr


def test_json_is_one_result_with_the_same_status():
    done = run("--json", "sh", "-c", r"cat; printf '\033[2J' >&2; exit 3", stdin=b"hi")
    result = json.loads(done.stdout)
    assert (result["stdout"], result["stderr"], result["exit_code"]) == ("hi", "\x1b[2J", 3)
    assert (done.returncode, done.stderr) == (3, b"")
    assert b"\x1b" not in done.stdout


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_signals_reach_the_program(start, name):
    process = start(f"trap 'echo caught; exit 9' {name}; echo ready; sleep 20 & wait")
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.stdout.readline() == b"caught\n"
    assert process.wait(10) == 9


def test_a_signal_that_ends_the_program_is_128_plus_its_number(start):
    process = start("echo ready; exec sleep 20")
    process.terminate()
    assert process.wait(10) == 128 + signal.SIGTERM


def test_a_third_ctrl_c_kills_a_program_that_will_not_stop(start):
    process = start("trap 'echo no' INT; n=$(seq 200); echo ready; for i in $n; do sleep 0.1; done")
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"no\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 137


@pytest.mark.parametrize("prelude", ["", "trap '' PIPE;"])
def test_a_reader_that_leaves_ends_the_run_quietly(start, prelude):
    process = start(f"{prelude} exec yes ready")
    process.stdout.close()
    assert process.wait(10) == 128 + signal.SIGPIPE
    assert process.stderr.read() == b""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_stored_is_our_error():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*RUN, "echo", "hi"], input=b"", stdout=full, stderr=PIPE)
    assert done.returncode == 125
    assert b"No space left" in done.stderr
