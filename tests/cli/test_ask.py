"""`--ask`: only the person at the terminal can say yes."""

import shlex
import subprocess
import sys

import leftovers
import pytest
from servers import Web

QUESTION = "Allow it? [y/N]"
ASK = ["run", "--ask", "--pin-hosts", "app.example.com=127.0.0.1"]
FETCH = "curl -s -m 25 http://app.example.com:{}/; echo"


@pytest.fixture
def web():
    leftovers.require("curl")
    with Web() as server:
        server.fetch = FETCH.format(server.port)
        # Beyond 80 and 443, only a port that some rule names is asked about.
        server.ask = [*ASK, "--allow-hosts", f"other.example.com:{server.port}"]
        yield server


@pytest.mark.parametrize("tail", ["", "</dev/null", "| cat"])
@pytest.mark.parametrize(
    ("answer", "allowed"), [("y", True), ("nx\x7f\x7fYes", True), ("", False), ("yn", False)]
)
def test_the_answer_decides(pane, web, tail, answer, allowed):
    pane.start(*web.ask, "sh", "-c", web.fetch, tail=tail)
    pane.prompts(QUESTION)
    assert pane.lines()[-2].endswith(f"app.example.com:{web.port}")
    assert not web.connections
    pane.type(answer)
    pane.ends()
    assert ("hello" in pane.lines(), web.connections) == (allowed, allowed)
    assert pane.state() == pane.found


def test_the_program_gets_the_keys_after_the_answer_and_not_the_answer(pane, web):
    pane.start(*web.ask, "sh", "-c", f'{web.fetch}; read line; echo "got $line"')
    pane.prompts(QUESTION)
    pane.type("y")
    pane.shows("hello")
    pane.type("mine")
    pane.ends()
    assert "got mine" in pane.lines()


def test_what_was_typed_ahead_is_no_answer(pane, web, tmp_path):
    line = f"echo ready; until [ -e go ]; do sleep 0.05; done; {web.fetch}"
    pane.start(*web.ask, "--workspace-mode", "write", "sh", "-c", line, tail="</dev/null")
    pane.shows("ready")
    pane.type("y")
    pane.shows("y")
    (tmp_path / "go").touch()
    pane.prompts(QUESTION)
    pane.type("n")
    pane.ends()
    assert f"{QUESTION} n (refused)" in pane.lines()
    assert not web.connections


def test_the_program_can_neither_answer_nor_draw_over_the_question(pane, web):
    noise = r"for n in $(seq 400); do printf '\033[2J\033[8m\033[6n\033[cy\r\n'; sleep 0.02; done"
    pane.start(*web.ask, "sh", "-c", f"stty -echo; {noise} & sleep 0.2; {web.fetch}; kill $!")
    pane.prompts(QUESTION)
    assert not web.connections
    assert "\x1b[8m" not in pane.lines("-e")[-1]
    pane.type("y")
    pane.ends()
    assert web.connections == 1


def test_a_full_screen_program_is_told_to_draw_again(pane, web):
    line = f"trap 'echo drawn' WINCH; printf '\\033[?1049h'; {web.fetch}; read line || read line"
    pane.start(*web.ask, "sh", "-c", line)
    pane.prompts(QUESTION)
    pane.type("y")
    pane.until(lambda lines: "drawn" in "".join(lines))
    pane.type("\r")
    pane.until(lambda _: pane.state() == pane.found)


def test_the_question_is_withdrawn_when_the_program_ends(pane, web, tmp_path):
    line = f"({web.fetch}) & until [ -e go ]; do sleep 0.05; done; echo last words"
    pane.start(*web.ask, "--workspace-mode", "write", "sh", "-c", line)
    pane.prompts(QUESTION)
    (tmp_path / "go").touch()
    pane.ends()
    assert "last words" in pane.lines()
    assert (web.connections, pane.state()) == (0, pane.found)


def test_ctrl_c_refuses_and_interrupts_the_program(pane, web):
    # A shell that is interrupted just as it starts a command waits for that command.
    naps = f"for n in {' '.join('x' * 100)}; do sleep 0.25; done"
    pane.start(*web.ask, "sh", "-c", f"{web.fetch}; {naps}")
    pane.prompts(QUESTION)
    pane.press("C-c")
    pane.ends(130)
    assert (web.connections, pane.state()) == (0, pane.found)


def test_with_no_terminal_the_answer_is_no_whatever_stdin_says(web):
    def fetch(*flags):
        argv = [sys.executable, "-m", "ringfence", *web.ask, "--workspace", "none", *flags]
        how = {"input": "y\n", "text": True, "capture_output": True, "start_new_session": True}
        return subprocess.run([*argv, "sh", "-c", web.fetch], **how)

    assert fetch("--allow-hosts", f"app.example.com:{web.port}").stdout == "hello\n"
    assert f"--allow-hosts app.example.com:{web.port}" in fetch().stderr
    assert web.connections == 1


def test_a_library_caller_can_ask_too_and_the_request_is_escaped(pane, tmp_path):
    (tmp_path / "ask.py").write_text(
        "from ringfence.approval.terminal import ask_on_terminal\n"
        "from ringfence.events import Request\n"
        "print(ask_on_terminal(Request('network', 'a\\x1b[2Jb')))\n"
    )
    pane.type(shlex.join([sys.executable, "ask.py"]))
    pane.prompts(QUESTION)
    assert pane.lines()[-2].endswith(r"network: a\x1b[2Jb")
    pane.type("yes")
    pane.shows("True")


@pytest.mark.parametrize("tail", ["", "</dev/null"])
@pytest.mark.parametrize(("answer", "status"), [("y", 0), ("n", 125)])
def test_a_refused_command_is_asked_about_before_it_starts(pane, tail, answer, status):
    pane.start("run", "--ask", "--allow-commands", "ls", "expr", "6", "*", "7", tail=tail)
    pane.prompts(QUESTION)
    assert "ringfence: the sandbox asks for command: expr 6 '*' 7" in pane.lines()
    pane.type(answer)
    pane.ends(status)
    assert ("42" in pane.lines()) == (status == 0)
    assert pane.state() == pane.found
