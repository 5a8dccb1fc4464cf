import tomllib
from pathlib import Path

import pytest
from leftovers import sleepers

from ringfence import Sandbox

pytestmark = pytest.mark.usefixtures("backend")

CASES = tomllib.loads((Path(__file__).parents[1] / "cases/shell.toml").read_text())["case"]


@pytest.fixture
def box():
    with Sandbox(timeout=20) as box:
        yield box


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.harmless
def test_case(box, case):
    for line, status, output in case["steps"]:
        result = box.shell(line)
        assert (result.reason, result.exit_code) == ("exited", status)
        assert output in ("*", result.stdout)


@pytest.mark.harmless
def test_it_is_on_a_terminal_and_remembers_the_last_status(box):
    assert box.shell("[ -t 0 ] && [ -t 1 ] && [ -t 2 ] && echo yes >/dev/tty").stdout == "yes\n"
    box.shell("(exit 3)")
    assert box.shell("echo $? >&2").stdout == "3\n"


@pytest.mark.harmless
def test_a_virtual_environment_lasts(box):
    box.shell("python -m venv --without-pip v && . v/bin/activate").check()
    assert box.shell("python -c 'import sys; print(sys.prefix)'").stdout == f"{box.cwd}/v\n"


@pytest.mark.parametrize(
    "line",
    [
        "cat; cat; cat",
        "read a; read b",
        "python",
        "python -c 'import getpass; getpass.getpass()'",
        "seq 999 | more",
    ],
)
@pytest.mark.harmless
def test_what_waits_for_input_gets_end_of_file(box, line):
    assert box.shell(line).reason == "exited"
    assert box.shell("echo next").stdout == "next\n"


@pytest.mark.harmless
def test_a_line_may_have_any_length_and_any_character(box):
    text = "é!'\\$`\t\x03\x04\x1b" * 10 + "x" * 300_000
    assert box.shell(f"cat <<'END'\n{text}\nEND").stdout == f"{text}\n"


@pytest.mark.parametrize(
    "line",
    [
        "printf '1 0\\n2 0\\n'; for fd in $(seq 3 20); do (echo 2 0 >&$fd) 2>/dev/null; done; sleep 0.1",
        "PROMPT_COMMAND='echo noise'; PS0=a PS2=b; alias printf=false eval=false",
        "stty sane; exec 3>/dev/null 0</dev/null; IFS=0; PATH=/bin; break 2>/dev/null",
    ],
)
def test_nothing_that_a_line_prints_or_sets_confuses_the_next(box, line):
    box.shell("true")
    assert box.shell(f"{line}; (exit 7)").exit_code == 7
    assert box.shell("echo a; echo b").stdout == "a\nb\n"


@pytest.mark.parametrize(
    "line",
    [
        "sleep 20; touch later",
        "while [ $SECONDS -lt 25 ]; do :; done",
        "(setsid sleep 20 &); sleep 20 & sh -c 'trap \"\" INT; sleep 20'; touch later",
    ],
)
@pytest.mark.harmless
@pytest.mark.timing
def test_a_timeout_ends_the_line_and_keeps_the_shell_and_its_older_jobs(box, line):
    box.shell("kept=1; sleep 25 &")
    result = box.shell(f"echo before; {line}", timeout=0.4)
    assert (result.reason, result.restarted) == ("timeout", False)
    assert result.stdout.startswith("before\n")
    assert (box.shell("echo $kept; ls").stdout, sleepers(box)) == ("1\n", 1)


@pytest.mark.harmless
@pytest.mark.timing
def test_a_shell_that_will_not_be_interrupted_is_replaced(box):
    result = box.shell("trap '' INT; while [ $SECONDS -lt 25 ]; do :; done", timeout=0.2)
    assert (result.reason, result.restarted) == ("timeout", True)
    assert not box.shell("true").check().restarted


@pytest.mark.harmless
def test_exit_is_reported_by_the_call_that_lost_the_state(box):
    assert not box.shell("a=1").restarted
    assert box.shell("exit 9").restarted
    result = box.shell("echo [$a]")
    assert (result.stdout, result.restarted) == ("[]\n", False)


@pytest.mark.timing
def test_limits_hold_for_each_line():
    with Sandbox(memory="64MiB") as box:
        box.shell("kept=1; timeout 20 sh -c 'while :; do :; done' &")
        assert box.shell("sleep 1", cpu_time=0.4).ok
        assert box.shell("timeout 20 sh -c 'while :; do :; done'", cpu_time=0.4).reason == "cpu"
        assert box.shell("timeout --foreground 20 yes", output=1000).reason == "output"
        hog = "python -c 'import time; x = b\"x\" * (200 << 20); time.sleep(1)'"
        assert box.shell(hog).reason == "memory"
        assert box.shell("echo $kept").stdout == "1\n"


@pytest.mark.harmless
def test_output_streams(box):
    seen = []

    def answer(*chunk):
        seen.append(chunk)
        box.files.write("seen", "")

    box.shell("echo a; until [ -e seen ]; do sleep 0.02; done; echo b >&2", on_output=answer)
    assert seen == [("stdout", "a\n"), ("stdout", "b\n")]


@pytest.mark.harmless
@pytest.mark.timing
def test_set_e_exits_only_where_bash_would(box):
    box.shell("set -eu")
    for line in ("[ -f nope ] && echo y", "! true"):
        result = box.shell(line)
        assert (result.exit_code, result.restarted) == (1, False)
    for line in ("sleep 20; echo no", "f() { sleep 20; }; f", "while :; do :; done"):
        result = box.shell(line, timeout=0.2)
        assert (result.reason, result.restarted, "no" in result.stdout) == ("timeout", False, False)
    result = box.shell("false; echo no")
    assert (result.exit_code, result.restarted, result.stdout) == (1, True, "")


@pytest.mark.parametrize("line", ["exec bash", "exec bash -l"])
def test_a_shell_that_replaces_it_gets_end_of_file(box, line):
    result = box.shell(line)
    assert (result.reason, result.restarted) == ("exited", True)
    assert box.shell("echo a").stdout == "a\n"


def test_line_editing_does_no_harm(box):
    assert box.shell("x=1; set -o vi; echo a").stdout == "a\n"
    assert box.shell("echo $x").stdout == "1\n"
    assert box.shell("set +o vi; set -o emacs; echo $x").stdout == "1\n"


def test_the_last_argument_lasts(box):
    box.shell("mkdir foo # here")
    assert box.shell("cd $_; pwd; false a").stdout == f"{box.cwd}/foo\n"
    assert box.shell("echo $? $_").stdout == "1 a\n"
