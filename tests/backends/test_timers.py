"""A timer's signal fails no call that waits for the supervisor, and changes nothing else."""

import platform
import shutil
import textwrap

import pytest

from ringfence import Sandbox

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("native", "landlock", "bubblewrap"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="a tracer can't restart a call"),
]

TICKING = """
import os, signal, subprocess, sys, threading, time
ticks = []
signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
def tick(seconds=0.001):
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
import atexit; atexit.register(tick, 0)
"""
FILE_WORK = """
import ctypes
libc = ctypes.CDLL(None)
def work():
    while len(ticks) < 300:
        os.mkdir("folder")
        os.close(libc.open(b"folder/file", os.O_CREAT | os.O_WRONLY, 0o644))
        os.rename("folder/file", "folder/other")
        assert os.path.exists("folder/other")
        os.unlink("folder/other")
        os.rmdir("folder")
    print("done")
"""


@pytest.fixture
def box(tmp_path):
    with Sandbox(workspace=tmp_path, workspace_mode="write") as opened:
        yield opened


def output(box, *parts):
    result = box.run_code("\n".join(map(textwrap.dedent, (TICKING, *parts))), timeout=25)
    assert result.ok, result.stderr or result.message
    return result.stdout.split()


@pytest.mark.parametrize("mode", ["write", "overlay"])
def test_file_calls_succeed_under_a_timer(tmp_path, mode):
    (tmp_path / ".env").write_text("hidden, so that opens are supervised")
    with Sandbox(workspace=tmp_path, workspace_mode=mode) as box:
        assert output(box, FILE_WORK, "tick(); work()") == ["done"]


@pytest.mark.parametrize("order", ["thread.start(); tick()", "tick(); thread.start()"])
def test_so_do_those_of_another_thread(box, order):
    code = f"""
        go = threading.Event()
        thread = threading.Thread(target=lambda: go.wait() and work())
        {order}
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        go.set()
        while thread.is_alive():
            thread.join(0.001)
    """
    assert output(box, FILE_WORK, code) == ["done"]


def test_a_program_gets_on_however_quick_its_timer(box):
    code = "tick(0.00002); print(sum(range(3_000_000)), flush=True); os._exit(0)"
    assert output(box, code) == ["4499998500000"]


@pytest.mark.parametrize(
    "wait", ["open('/tmp/pipe')", "open('pipe', 'w')", "os.read(os.pipe()[0], 1)"]
)
def test_an_alarm_still_ends_a_real_wait(box, wait):
    code = f"""
        os.mkfifo("pipe"); os.mkfifo("/tmp/pipe")
        signal.signal(signal.SIGALRM, lambda *_: (print("woken"), sys.exit()))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        {wait}
    """
    assert output(box, code) == ["woken"]


def test_a_parent_sees_its_child_stop_go_on_and_end(box):
    code = """
        if not (pid := os.fork()):
            tick(0.01)
            threading.Thread(target=time.sleep, args=[20], daemon=True).start()
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(7)
        print(os.WSTOPSIG(os.waitpid(pid, os.WUNTRACED)[1]) == signal.SIGSTOP)
        time.sleep(0.1)
        print(os.waitpid(pid, os.WNOHANG))
        os.kill(pid, signal.SIGCONT)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    assert output(box, code) == ["True", "(0,", "0)", "7"]


def test_paths_lead_where_they_did(box):
    code = """
        tick(0.01)
        os.mkdir("/tmp/folder"); os.chdir("/tmp/folder")
        with open("script", "w") as file:
            file.write("#!/bin/sh\\necho ran")
        os.chmod("script", 0o755)
        tick(0)
        os.execv("/tmp/folder/script", ["script"])
    """
    assert output(box, code) == ["ran"]


def test_a_timeout_ends_every_thread_beside_another_job(box):
    other = box.spawn("sleep 25")
    code = "tick(0.01)\nfor _ in range(3): threading.Thread(target=time.sleep, args=[25]).start()"
    assert box.run_code(TICKING + code, timeout=1).reason == "timeout"
    assert box.run("echo alive").stdout == "alive\n"
    other.kill()


@pytest.mark.timing
def test_the_time_of_threads_and_children_counts_once(box):
    code = """
        def spin():
            while time.process_time() < 0.5:
                pass
        if not (pid := os.fork()):
            tick(5)
            spin()
            for _ in range(10):
                threading.Thread(target=int).start()
            os._exit(0)
        os.waitpid(pid, 0)
    """
    result = box.run_code(TICKING + textwrap.dedent(code))
    assert result.ok and 0.5 <= result.usage.cpu_time < 1


def test_a_child_with_a_timer_can_ask_to_be_traced(box):
    code = """
        import ctypes
        if not (pid := os.fork()):
            signal.alarm(20)
            os._exit(-ctypes.CDLL(None).ptrace(0, 0, 0, 0))
        print(os.waitpid(pid, 0)[1])
    """
    assert output(box, code) == ["0"]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_leak_sanitizer_can_trace_a_program_with_a_timer(box):
    box.files.write("a.c", "#include <unistd.h>\nint main(void) { alarm(20); return 0; }\n")
    result = box.run("gcc -fsanitize=leak a.c && ./a.out")
    assert result.ok, result.stderr


def test_a_call_that_is_led_elsewhere_arrives_under_a_timer(box):
    code = """
        os.mkdir(place := os.path.abspath(".vscode"))
        tick(0.005)
        while len(ticks) < 100:
            os.chdir(place)
        print(os.getcwd() == place)
    """
    assert output(box, code) == ["True"]


def test_another_thread_may_end_the_process_during_such_a_call(box):
    code = """
        os.mkdir(place := os.path.abspath(".vscode"))
        for _ in range(10):
            if not (pid := os.fork()):
                signal.alarm(20)
                threading.Timer(0.02, os._exit, [3]).start()
                while True:
                    os.chdir(place)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    assert output(box, code) == ["3"] * 10
