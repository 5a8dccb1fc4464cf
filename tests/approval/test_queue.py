"""A queued request is answered from another process, once, and leaves nothing behind."""

import json
import os
import pty
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import ringfence
from ringfence import PolicyError
from ringfence.approval import Queue, sockets
from ringfence.approval.waiting import all_waiting, answer
from ringfence.events import Request

APPROVE = [sys.executable, "-m", "ringfence", "approve"]
REQUEST = Request("command", "rm \x1b[2K\rls\n\u202e" + "x" * 5000, {"cwd": "/a", "argv": ["rm"]})


def approve(*arguments):
    command = [*APPROVE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, start_new_session=True)


def until_waiting(count=1):
    while len(found := all_waiting()) < count:
        time.sleep(0.01)
    return found


@pytest.fixture
def ask():
    """Queues a request, and gives its entry and its future answer."""
    with ThreadPoolExecutor(4) as threads:

        def start(request=REQUEST):
            count = len(all_waiting())
            outcome = threads.submit(Queue(timeout=100), request)
            return until_waiting(count + 1)[-1], outcome

        yield start
        for waiting in all_waiting():
            answer(waiting, False)
    assert os.listdir(sockets.folder()) == []


@contextmanager
def at_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    process = subprocess.Popen([sys.executable, "-c", login, *APPROVE, *arguments], stdin=theirs)

    def exchange(prompt, keys=b""):
        shown = b""
        while prompt not in shown:
            shown += os.read(ours, 65536)
        os.write(ours, keys)
        return shown.decode()

    try:
        yield process, exchange
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize(("flag", "yes"), [("--yes", True), ("--no", False)])
def test_an_answer_goes_to_its_own_request_and_only_once(ask, flag, yes):
    (other, other_outcome), (waiting, outcome) = ask(), ask()
    assert approve(waiting.id, flag).returncode == 0
    assert outcome.result() is yes
    assert "no request is waiting" in approve(waiting.id, "--yes").stderr
    assert all_waiting() == [other]
    assert not other_outcome.done()


def test_a_request_is_listed_whole_with_control_characters_escaped(ask):
    waiting, _ = ask()
    shown = approve("--list").stdout
    assert waiting.id in shown
    assert "rm \\x1b[2K\\rls\\n\\u202e" + "x" * 5000 + "\n  cwd: /a\n" in shown
    [entry] = json.loads(approve("--json").stdout)
    assert (entry["target"], entry["details"]) == (REQUEST.target, REQUEST.details)


def test_a_person_answers_at_a_terminal_and_follows_for_more(ask):
    _, first = ask()
    with at_a_terminal("--follow") as (process, exchange):
        assert "rm \\x1b[2K" in exchange(b"[y/N]", b"y\n")
        assert first.result() is True
        _, second = ask(Request("tool", "mail"))
        assert "tool: mail" in exchange(b"[y/N]", b"\n")
        assert second.result() is False
        third, _ = ask()
        exchange(b"[y/N]", b"\x03")
        assert process.wait() == 130
        assert all_waiting() == [third]


def test_a_question_is_taken_back_when_its_request_ends(ask):
    waiting, _ = ask()
    with at_a_terminal() as (process, exchange):
        exchange(b"[y/N]")
        assert answer(waiting, False)
        exchange(b"had ended already")
        assert process.wait() == 0


def test_with_no_terminal_nothing_is_answered(ask):
    waiting, _ = ask()
    assert "no terminal" in approve().stderr
    assert all_waiting() == [waiting]


def test_no_answer_in_time_is_a_no():
    assert Queue(timeout="20ms")(REQUEST) is False
    assert os.listdir(sockets.folder()) == []


def test_a_killed_asker_s_request_cannot_be_answered_and_is_swept():
    code = "from ringfence.approval import Queue; from ringfence.events import Request; Queue(30)(Request('tool', 'a'))"
    with subprocess.Popen([sys.executable, "-c", code]) as asker:
        [waiting] = until_waiting()
        asker.kill()
    assert not answer(waiting, True)
    assert all_waiting() == []
    assert os.listdir(sockets.folder()) == []


def test_nonsense_and_answers_to_other_requests_do_not_count(ask):
    waiting, outcome = ask()
    for message in (
        b"yes\n",
        b"[" * 5000 + b"\n",
        sockets.encode({"version": 1, "id": "0" * 12, "answer": True}),
        sockets.encode({"version": 2, "id": waiting.id, "answer": True}),
    ):
        with sockets.connect(waiting.id) as peer:
            peer.sendall(message)
            assert peer.recv(1) == b""
    assert answer(waiting, True)
    assert outcome.result() is True


def test_a_request_too_long_to_show_and_one_too_many_are_refused(ask, monkeypatch, caplog):
    ask()
    assert Queue()(Request("command", "x" * 2**20)) is False
    monkeypatch.setattr("ringfence.approval.queue._MOST_WAITING", 1)
    assert Queue()(REQUEST) is False
    assert "too long to show" in caplog.text
    assert "waiting already" in caplog.text


def test_the_queue_is_private_however_long_its_path(tmp_path, monkeypatch, ask):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ("long" * 40)))
    waiting, _ = ask()
    assert stat.S_IMODE(os.stat(sockets.folder()).st_mode) == 0o700
    assert stat.S_IMODE(os.stat(sockets.path_of(waiting.id)).st_mode) == 0o600


def test_a_sandbox_cannot_reach_the_queue(ask, state_home):
    waiting, _ = ask()
    code = f"import os; print(os.path.exists({state_home!r}), os.path.exists({sockets.path_of(waiting.id)!r}))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"True True\n"
    assert ringfence.run_code(code, read=[state_home]).stdout == "True False\n"


@pytest.mark.parametrize(
    "arguments", ["--yes", "a --yes --no", "../a --yes", "--follow --json", "000000000000"]
)
def test_a_mistake_gets_one_line(arguments):
    done = approve(*arguments.split())
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert "unknown command" not in done.stderr


@pytest.mark.parametrize("timeout", [None, 0, "soon"])
def test_the_wait_must_be_bounded(timeout):
    with pytest.raises(PolicyError, match="timeout"):
        Queue(timeout=timeout)
