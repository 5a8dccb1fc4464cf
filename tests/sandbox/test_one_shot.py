import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from leftovers import require
from refusals import READ_ONLY, refused

import ringfence
from ringfence import Policy, PolicyError, RunFailed, Unavailable

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.harmless
def test_a_list_is_argv_and_a_string_goes_to_the_shell():
    assert ringfence.run(["echo", "$HOME;", "é"]).stdout == "$HOME; é\n"
    assert ringfence.run("echo $((6 * 7)) ${BASH_VERSION:+bash}").stdout == "42 bash\n"


@pytest.mark.harmless
def test_a_failure_is_a_result():
    result = ringfence.run("echo out; echo err >&2; exit 137")
    assert (result.ok, result.reason, result.exit_code, result.signal) == (
        False,
        "exited",
        137,
        None,
    )
    assert (result.stdout, result.stderr) == ("out\n", "err\n")
    with pytest.raises(RunFailed, match="status 137") as failure:
        result.check()
    assert failure.value.result is result


@pytest.mark.harmless
def test_a_signal_is_told_from_an_exit_code():
    result = ringfence.run("kill -KILL $$")
    assert (result.reason, result.exit_code, result.signal) == ("signaled", None, signal.SIGKILL)


def test_exit_125_is_the_programs_own():
    assert ringfence.run("exit 125").exit_code == 125


@pytest.mark.harmless
def test_a_program_that_cannot_start_exits_as_in_a_shell():
    missing = ringfence.run(["no-such-program"])
    assert missing.exit_code == 127 and "no-such-program: command not found" in missing.stderr
    assert ringfence.run(["./a"], files={"a": "echo hi"}).exit_code == 126


@pytest.mark.harmless
def test_bytes_are_exact_in_both_directions():
    data = os.urandom(9 << 20)
    result = ringfence.run(["cat"], stdin=data, output=None)
    assert result.stdout_bytes == data
    assert ringfence.run("printf 'a\\377'").stdout == "a\ufffd"


@pytest.mark.harmless
def test_input_that_is_never_read_holds_nothing_up():
    assert ringfence.run("head -c 1", stdin=b"x" * (20 << 20)).stdout == "x"


@pytest.mark.harmless
def test_a_command_may_pass_the_kernels_limit_on_arguments():
    assert ringfence.run(f"x={'a' * 300_000}; echo ${{#x}}").stdout == "300000\n"


@pytest.mark.harmless
def test_on_output_gets_whole_characters_as_they_come():
    seen = []
    command = "printf '\\303'; sleep 0.1; printf '\\251'; sleep 0.1; echo e >&2"
    ringfence.run(command, on_output=lambda *chunk: seen.append(chunk))
    assert seen == [("stdout", "é"), ("stderr", "e\n")]


@pytest.mark.harmless
def test_a_failing_callback_ends_the_run():
    with pytest.raises(ZeroDivisionError):
        ringfence.run("echo a; sleep 20", on_output=lambda *_: 1 / 0)


@pytest.mark.harmless
def test_files_go_in_with_their_modes_and_results_come_out(tmp_path):
    tool = tmp_path / "tool"
    tool.write_text("#!/bin/sh\nmkdir -p out/deep; cat d/a b > out/deep/c; touch out/.e")
    tool.chmod(0o755)
    files = {"tool": tool, "d/a": "é", "b": b"\xff"}
    result = ringfence.run(["./tool"], files=files, collect=["out/**", "missing", "b"])
    assert result.files == {"out/deep/c": "é".encode() + b"\xff", "out/.e": b"", "b": b"\xff"}


def test_files_reach_a_read_only_workspace():
    strict = Policy.preset("strict").replace(isolation="process")
    result = ringfence.run("wc -l a.txt", strict, files={"a.txt": "x\n"})
    assert result.stdout == "1 a.txt\n"
    result = ringfence.run("echo y > a.txt", strict, files={"a.txt": "x\n"})
    assert refused(result, READ_ONLY)


@pytest.mark.harmless
@pytest.mark.timing
def test_collect_works_after_a_kill():
    result = ringfence.run("echo partial > log; sleep 20", timeout=1, collect=["log"])
    assert (result.reason, result.files) == ("timeout", {"log": b"partial\n"})


def test_collect_takes_only_regular_files_that_fit():
    # Some back ends refuse a file that is larger than `disk` even if it is sparse.
    big = "truncate -s 100G big || rm big; truncate -s 1500K x y"
    command = f"mkfifo p; ln -s /etc/passwd l; ln -s . loop; {big}; echo a > small"
    result = ringfence.run(command, collect=["**/*"], disk="2MiB")
    assert result.files.pop("small") == b"a\n" and list(result.files) in (["x"], ["y"])
    assert "raise `disk`" in result.denials[0].fix


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"files": {"../a": ""}}, "files: .* is not a path in the workspace"),
        ({"files": {"/a": ""}}, "files: .* is not a path in the workspace"),
        ({"files": {"a": 3}}, "must be text, bytes or a Path"),
        ({"files": {"a": "x" * (2 << 20)}, "disk": "1MiB"}, "raise `disk`"),
        ({"collect": ["../*"]}, "collect: .* is not a path in the workspace"),
        ({"snapshot": 3}, "^snapshot: 3 is not text"),
        ({"stdin": 3}, "stdin: it must be text or bytes"),
        ({"timout": 3}, 'did you mean "timeout"'),
        ({"backend": "nativ"}, 'did you mean "native"'),
        ({"preload": ["no_such_module"]}, "preload: can't import no_such_module"),
        ({"python": "/bin/false"}, "python: /bin/false did not start"),
    ],
)
def test_bad_input_is_named(arguments, says):
    with pytest.raises(PolicyError, match=says):
        ringfence.run("true", **arguments)


@pytest.mark.parametrize("command", [[], None, [3], "a\0b", [""]])
@pytest.mark.once
def test_a_bad_command_is_named(command):
    with pytest.raises(PolicyError, match="command: "):
        ringfence.run(command)


@pytest.mark.once
def test_stronger_isolation_than_there_is_is_refused():
    with pytest.raises(Unavailable, match="isolation"):
        ringfence.run("true", isolation="vm")


@pytest.mark.harmless
def test_only_the_variables_that_the_policy_names_get_in(monkeypatch):
    monkeypatch.setenv("CANARY", "secret")
    assert (
        ringfence.run("echo $CANARY $A", pass_env=["CANARY"], env={"A": "b"}).stdout == "secret b\n"
    )
    assert "CANARY" not in ringfence.run("env; cat /proc/{$$,$PPID}/environ").stdout


@pytest.mark.harmless
def test_javascript_runs_on_deno():
    require("deno")
    assert ringfence.run_code("console.log(6 * 7)", language="javascript").stdout == "42\n"


@pytest.mark.harmless
def test_32_threads_get_their_own_answers():
    barrier = threading.Barrier(32)

    def ask(number):
        barrier.wait()
        return [
            ringfence.run_code("print(input())", stdin=f"{number}.{n}").stdout for n in range(4)
        ]

    with ThreadPoolExecutor(32) as threads:
        answers = list(threads.map(ask, range(32)))
    assert answers == [[f"{number}.{n}\n" for n in range(4)] for number in range(32)]


def test_collect_follows_no_link_that_a_wildcard_matched():
    command = "mkdir -p a/b; touch a/b/c; for i in $(seq 70); do ln -s . l$i; done"
    assert list(ringfence.run(command, collect=["*/*/*"]).files) == ["a/b/c"]


@pytest.mark.harmless
@pytest.mark.timing
def test_collect_works_at_the_end_of_the_lifetime():
    result = ringfence.run("echo a > o; sleep 20", lifetime=1, collect=["o"])
    assert (result.reason, result.files) == ("lifetime", {"o": b"a\n"})
