"""Ctrl-C at random moments, in the library and at the command."""

import os
import signal
import subprocess
import sys
import time
from random import Random

import pytest

import ringfence


@pytest.mark.parametrize(
    ("isolation", "how", "rounds"),
    [("landlock", "ctrl-c", 5), ("native", "ctrl-c-step", 15)],
    indirect=["isolation"],
)
def test_it_is_raised_and_leaves_nothing_and_no_half_commit(caller, isolation, how, rounds):
    assert set(caller("struck", isolation, how, rounds).splitlines()) == {"KeyboardInterrupt:"}


@pytest.mark.once
@pytest.mark.parametrize("presses", [1, 2])
def test_it_reaches_a_callback_that_blocks(backend, presses):
    reached = []

    def block(*_):
        for press in range(presses):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)
        time.sleep(25)
        reached.append("the end")

    with pytest.raises(KeyboardInterrupt):
        ringfence.run("echo; sleep 25", on_output=block)
    assert reached == [0] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.once
@pytest.mark.timing
def test_the_command_exits_130_in_silence_and_commits_all_or_nothing(backend, tmp_path):
    # Before `main`, an interrupt is Python's to report.
    main = "from ringfence.cli import main; print(flush=True); main()"
    argv = [sys.executable, "-c", main, "run", "--commit", "sh", "-c", "touch a b; sleep 0.05"]

    def run(folder, moment):
        folder.mkdir()
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(argv, cwd=folder, text=True, process_group=0, **pipes) as command:
            command.stdout.readline()
            began = time.monotonic()
            try:
                command.wait(moment)
            except subprocess.TimeoutExpired:
                os.killpg(command.pid, signal.SIGINT)
            said = command.communicate(timeout=60)[1]
        assert all(line.startswith("ringfence: ") for line in said.strip().splitlines()), said
        assert sorted(os.listdir(folder)) in ([], ["a", "b"])
        return command.returncode, time.monotonic() - began

    status, length = run(tmp_path / "first", None)
    chance = Random(os.environ.get("FAULT_SEED", "0"))
    rounds = range(4 * int(os.environ.get("FAULT_ROUNDS", 1)))
    statuses = {run(tmp_path / str(n), chance.uniform(0.002, length))[0] for n in rounds}
    assert statuses - {0} and statuses <= {0, 130, -signal.SIGINT}
    assert status == run(tmp_path / "last", None)[0] == 0


def test_ctrl_c_in_the_midst_of_an_import_is_neither_lost_nor_left_holding_its_lock():
    code = """
import _imp, signal, sys, time
from ringfence import waiting

def press(frame, event, function):
    if event == "c_return" and function is _imp.acquire_lock and frame.f_code.co_name == "cb":
        sys.setprofile(None)
        signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

if sys.argv[1:]:
    waiting.spare_imports()
try:
    sys.setprofile(press)
    import colorsys
    time.sleep(20 if sys.argv[1:] else 0.3)  # The interrupt that was put off ends it.
except KeyboardInterrupt:
    print("interrupted")
print(_imp.lock_held())
"""
    bare, ours = (
        subprocess.run([sys.executable, "-c", code, *more], capture_output=True, text=True)
        for more in ([], ["spare"])
    )
    assert "KeyboardInterrupt" in bare.stderr and "interrupted" not in bare.stdout
    assert (ours.stdout, ours.stderr) == ("interrupted\nFalse\n", "")
