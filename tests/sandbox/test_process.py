import signal
import threading

import pytest

from ringfence import PolicyError, Sandbox

pytestmark = pytest.mark.usefixtures("backend")

WATCH_SIZE = """
import os, signal, time
def show(*_): print(*reversed(os.get_terminal_size()))
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.signal(signal.SIGWINCH, show)
show()
for _ in range(400): time.sleep(0.05)
"""


@pytest.fixture
def box():
    with Sandbox(timeout=0.2) as box:
        yield box


def until(output, text):
    seen = ""
    while text not in seen:
        seen += next(output)
    return seen


@pytest.mark.harmless
def test_input_and_output_stream_with_no_limit_unless_given(box):
    process = box.spawn("sleep 0.4; cat")
    output = process.output()
    process.write("é\n")
    assert next(output) == "é\n"
    process.close_stdin()
    assert list(output) == []
    assert process.wait().ok
    assert box.spawn("sleep 20", timeout=0.1).wait().reason == "timeout"


@pytest.mark.harmless
def test_a_terminal_has_a_size_that_can_change_and_a_ctrl_c(box):
    process = box.spawn(["python", "-c", WATCH_SIZE], pty=(30, 100), timeout=20)
    output = process.output()
    until(output, "30 100")
    process.resize(40, 120)
    until(output, "40 120")
    process.write("\x03")
    assert process.wait().signal == signal.SIGINT
    with pytest.raises(PolicyError, match="pty=True"):
        box.spawn("true").resize(1, 1)


@pytest.mark.harmless
def test_closing_a_terminals_input_is_end_of_file(box):
    process = box.spawn("wc -c", pty=True, timeout=20)
    process.write("abc")
    process.close_stdin()
    assert process.wait().stdout == "abc3\r\n"


@pytest.mark.harmless
def test_many_run_at_once_and_a_kill_takes_only_its_own(box):
    processes = [box.spawn(["cat"]) for _ in range(20)]
    processes[0].kill()
    for number, process in enumerate(processes[1:]):
        process.write(str(number))
        process.close_stdin()
    assert [process.wait().stdout for process in processes[1:]] == list(map(str, range(19)))
    assert processes[0].wait().reason == "cancelled"


def test_a_reader_that_stalls_holds_up_its_own_program_only_and_loses_nothing(box):
    process = box.spawn("read; head -c 60M /dev/zero; touch done")
    process.write("\n")
    chunks = process.chunks()
    total = len(next(chunks)[1])
    assert box.run("sleep 0.5; ls", timeout=10).stdout == ""
    assert total + sum(len(data) for _, data in chunks) == 60 << 20


def test_output_that_nobody_reads_is_bounded_and_holds_nothing_up(box):
    process = box.spawn("echo first; head -c 100M /dev/zero; echo last")
    result = process.wait()
    assert result.ok and result.truncated and len(result.stdout_bytes) == 4 << 20
    assert result.stdout.startswith("first\n") and result.stdout.endswith("last\n")
    assert sum(map(len, process.output())) <= 16 << 20


def test_a_suspended_iterator_holds_up_neither_wait_nor_write(box):
    process = box.spawn("seq 2000000; wc -c", timeout=20)
    output = process.output()
    first = next(output)
    process.write(bytes(10 << 20))
    process.close_stdin()
    assert process.wait().ok
    assert (first + "".join(output)).endswith(f"2000000\n{10 << 20}\n")


def test_a_wait_on_another_thread_costs_the_reader_nothing(box):
    process = box.spawn("echo; read; head -c 60M /dev/zero", timeout=20)
    chunks = process.chunks()
    next(chunks)
    process.write("\n")
    waiter = threading.Thread(target=process.wait)
    waiter.start()
    waiter.join(0.5)
    assert sum(len(data) for _, data in chunks) == 60 << 20
    waiter.join()


def test_input_that_was_never_sent_is_a_broken_pipe(box):
    with pytest.raises(BrokenPipeError):
        box.spawn("head -c 1").write(bytes(20 << 20))


@pytest.mark.harmless
def test_a_kill_after_the_end_takes_what_was_left(box):
    processes = [box.spawn("sleep 25 & echo $!") for _ in range(2)]
    pids = [int(process.wait().stdout) for process in processes]
    processes[0].kill()
    gone = f"while kill -0 {pids[0]}; do :; done; kill -0 {pids[1]}"
    assert box.run(gone, timeout=10).ok


def test_wrong_arguments_are_refused_before_anything_runs(box):
    process = box.spawn(["cat"])
    for number in (15.0, [], True):
        with pytest.raises(PolicyError, match="no signal"):
            process.signal(number)
    with pytest.raises(PolicyError, match="text or bytes"):
        box.files.write("a", 5)
    for call, code in ((box.shell, "touch a"), (box.run_cell, "open('a', 'w')")):
        with pytest.raises(PolicyError, match="on_output"):
            call(code, on_output=5)
    assert box.files.list() == []
