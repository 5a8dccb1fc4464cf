"""`run` and `shell` on a real terminal: a tmux pane with the user's own shell in it."""

import json
import os
import signal
import sys

import leftovers
import pytest

PROMPT = "outside$"
INSIDE = "(ringfence) "


def test_an_editor_edits_a_file_and_leaves_the_terminal_as_it_was(pane, tmp_path):
    leftovers.require("vim.tiny")
    (tmp_path / "note").write_text("first\n")
    pane.start("run", "--commit", "vim.tiny", "-u", "NONE", "-N", "-n", "note")
    pane.shows("first")
    assert pane.ask("alternate_on") == "1"
    pane.press("osecond", "Escape")
    pane.shows("second")
    pane.type(":wq")
    pane.ends()
    assert (tmp_path / "note").read_text() == "first\nsecond\n"
    assert pane.state() == pane.found


def test_a_python_prompt_answers_and_survives_ctrl_c(pane):
    pane.start("run", sys.executable, "-q")
    pane.prompts(">>>")
    pane.type("import time; print(6 * 7); time.sleep(25)")
    pane.shows("42")
    pane.press("C-c")
    pane.shows("KeyboardInterrupt")
    pane.type("time.gmtime(0).tm_year")
    pane.shows("1970")
    pane.prompts(">>>")
    pane.press("C-d")
    pane.ends()
    assert pane.state() == pane.found


def test_the_program_gets_the_terminals_kind_colours_and_size(pane):
    pane.type("export TERM=screen-256color COLORTERM=truecolor")
    line = r"trap 'stty size; exit' WINCH; printf '\033[31m%s\033[m\n' $TERM,$COLORTERM; stty size; sleep 25 & wait"
    pane.start("run", "bash", "-c", line)
    pane.shows("30 100")
    assert any("\x1b[31mscreen-256color,truecolor" in line for line in pane.lines("-e"))
    pane.tmux("resize-window", "-x", "120", "-y", "40")
    pane.shows("40 120")


def test_the_programs_terminal_is_not_the_users(pane):
    pane.start("run", "stat", "-L", "-c", "on %d:%i", "/dev/stdin")
    pane.ends()
    ours = os.stat(pane.ask("pane_tty"))
    (theirs,) = (line for line in pane.lines() if line.startswith("on "))
    assert theirs != f"on {ours.st_dev}:{ours.st_ino}"


def test_the_shell_is_marked_and_has_job_control(pane):
    pane.start("shell")
    pane.prompts(INSIDE)
    pane.type("sh -c 'echo started; exec sleep 25'")
    pane.shows("started")
    pane.press("C-z")
    pane.until(lambda lines: any("Stopped" in line for line in lines))
    pane.type("bg; jobs")
    pane.until(lambda lines: any("Running" in line for line in lines))
    pane.type("kill %1; sh -c 'echo again; exec sleep 25'")
    pane.shows("again")
    pane.press("C-c", "C-c", "C-c")
    pane.prompts(INSIDE)
    pane.type("exit 3")
    pane.ends(3)
    assert pane.state() == pane.found


@pytest.mark.timing
def test_a_killed_program_leaves_a_usable_screen_and_a_readable_reason(pane):
    mess = r"half\033[?1049h\033[?25l\033[?1;1003;1006;2004h\033=\033[4h\033[?7l\033[5;9r\033[8m\033(0\033]0;cut"
    pane.start("run", "--timeout", "1", "sh", "-c", f"stty raw; printf '{mess}'; sleep 25")
    pane.ends(124)
    assert pane.state() == pane.found
    half, warning, reason = pane.lines("-e")[1:4]
    assert (half, warning) == ("half", "ringfence: warning: nearing the limit --timeout 1s")
    assert reason.startswith("ringfence: ")
    assert "timeout" in reason
    pane.tmux("set-buffer", "echo pasted\n", ";", "paste-buffer", "-p")
    pane.shows("pasted")


@pytest.mark.timing
def test_a_warning_gets_a_line_of_its_own(pane):
    pane.start("run", "--timeout", "1", "sh", "-c", "printf half; sleep 25")
    pane.ends(124)
    half, warning, reason = pane.lines()[1:4]
    assert (half, warning) == ("half", "ringfence: warning: nearing the limit --timeout 1s")
    assert reason.startswith("ringfence: ")


@pytest.mark.parametrize("tail", ["", "</dev/null", "2>/dev/null"])
def test_replies_that_the_program_provoked_never_reach_the_users_shell(pane, tail):
    questions = r"for n in $(seq 200); do printf '\033[5n\033[6n\033[c'; done; printf '\033['"
    pane.start("run", "sh", "-c", f"stty -echo 2>/dev/null; {questions}", tail=tail)
    pane.until(lambda lines: "status 0" in lines)
    pane.type("echo clean")
    pane.shows("clean")
    assert pane.state() == pane.found


def test_ctrl_bracket_three_times_kills_a_program_that_takes_no_notice(pane):
    pane.start("run", "sh", "-c", "stty -isig; echo ready; sleep 25")
    pane.shows("ready")
    pane.press("C-]", "C-]", "C-]")
    pane.ends(137)
    assert pane.state() == pane.found


def test_sigterm_ends_a_shell_and_gives_the_terminal_back(pane):
    pane.start("shell")
    pane.prompts(INSIDE)
    os.kill(pane.ringfence(), signal.SIGTERM)
    pane.ends(137)
    assert pane.state() == pane.found


def test_closing_the_terminal_ends_the_sandbox(pane):
    pane.start("shell")
    pane.prompts(INSIDE)
    pane.type("trap '' HUP; echo ready; sleep 25")
    pane.shows("ready")
    started = leftovers.descendants(pane.ask("pane_pid"))
    pane.tmux("respawn-pane", "-k", "sleep 25")
    assert not leftovers.eventually(lambda: any(map(leftovers.is_running, started)), is_=False)


def test_an_error_of_ours_leaves_the_terminal_as_it_was(pane):
    pane.start("run", "")
    pane.ends(125)
    assert pane.state() == pane.found


@pytest.mark.parametrize(
    ("tail", "kept"), [(">file", b"out\n"), ("2>file", b"err\n"), ("</dev/null >file", b"out\n")]
)
def test_a_redirected_stream_is_exact_and_has_no_terminal(pane, tmp_path, tail, kept):
    pane.start("run", "sh", "-c", "echo out; echo err >&2; ! [ -t 0 -o -t 1 -o -t 2 ]", tail=tail)
    pane.ends()
    assert (tmp_path / "file").read_bytes() == kept


def test_json_on_a_terminal_keeps_the_streams_apart(pane):
    pane.start("run", "--json", "sh", "-c", "echo out; echo err >&2")
    pane.ends()
    result = json.loads(next(line for line in pane.lines() if line.startswith("{")))
    assert (result["stdout"], result["stderr"]) == ("out\n", "err\n")


def test_a_background_run_leaves_the_keyboard_alone(pane):
    pane.start("run", "sh", "-c", "cat; echo done", tail="& wait $!")
    pane.until(lambda lines: {"done", "status 0"} <= set(lines))
    assert pane.state() == pane.found
