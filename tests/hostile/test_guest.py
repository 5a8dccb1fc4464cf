"""A guest that has been taken over can't hang, crash or bloat the host, whatever it sends."""

import contextlib
import functools
import json
import os
import queue
import random
import socket
import sys
import time
import tracemalloc

import pytest

import ringfence
from fuzz.standin import ending, standing_in
from fuzz.targets.guest import CALLS
from ringfence import RingfenceError, Sandbox, SandboxError, Unavailable, waiting
from ringfence.guest import wire
from ringfence.guest.files import records
from ringfence.sandbox import connection, interpreter, repl, run
from ringfence.sandbox.files import transfer

pytestmark = pytest.mark.timeout(30)

WINDOW = 1 << 13
LASTING = [name for name in CALLS if name not in ("collect", "javascript")]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """The host's waits are short, and nothing may escape on its own thread."""
    escaped = []
    monkeypatch.setattr(sys, "excepthook", lambda _, error, __: escaped.append(error))
    monkeypatch.setattr(run, "KILL_TIME", 0.05)
    yield
    assert not escaped


@pytest.fixture
def piled_up(monkeypatch):
    """How many more objects the host holds at the guest's second REPORT than at its first."""
    counts = queue.SimpleQueue()
    monkeypatch.setattr("fuzz.standin._Box.hear", lambda *_: counts.put(sys.getallocatedblocks()))
    monkeypatch.setattr(wire, "WINDOW", WINDOW)
    monkeypatch.setattr(run, "MAX_BACKLOG", WINDOW)
    return functools.cache(lambda: -counts.get(timeout=20) + counts.get(timeout=20))


@contextlib.contextmanager
def traced():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def silent(guest):
    guest.begin()
    guest.wait()


def answering(text):
    def behave(guest):
        job, data = guest.begin(), b"1 0 %s\n" % text
        for start in range(0, len(data), wire.MAX_REPLY):
            guest.send(wire.SIDE, job, data[start : start + wire.MAX_REPLY])
        guest.wait()

    return standing_in(behave)


def showing(data):
    return answering(
        b'{"value": "1", "error": null, "displays": [%s], "cut": false, "dropped": false}' % data
    )


@pytest.mark.parametrize("name", LASTING)
def test_random_bytes_are_an_error_and_end_the_sandbox(name, tmp_path):
    def behave(guest):
        guest.begin()
        guest.channel.sendall(random.Random(name).randbytes(4096))
        guest.wait()

    with standing_in(behave) as policy, Sandbox(policy) as box:
        for _ in range(2):
            with pytest.raises(SandboxError, match="broke the protocol"):
                CALLS[name](box, tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", LASTING)
def test_well_formed_frames_in_any_order_give_an_answer_or_an_error(name, tmp_path):
    kinds = [*range(wire.READY, wire.STARTED + 1), wire.CREDIT, wire.REPORT, *wire.TUNNELED[:2]]
    kinds += [wire.STDOUT, wire.STDERR, wire.SIDE, wire.EXIT] * 3
    chance, outcomes = random.Random(name), set()

    def behave(guest):
        guest.begin()
        for kind in chance.choices(kinds, k=4):
            size = {wire.EXIT: wire.ENDING.size, wire.MEASURED: wire.ENDING.size}.get(kind, 4)
            payload = chance.choice([bytes(size), chance.randbytes(size), b""])
            frames.append(wire.frame(kind, chance.choice([0, *[1] * 8, 2]), payload))
        guest.channel.sendall(b"".join(frames))

    with standing_in(behave) as policy:
        for _ in range(20):
            frames = []
            with Sandbox(policy) as box:
                try:
                    outcomes.add(type(CALLS[name](box, tmp_path)))
                except (RingfenceError, OSError) as error:
                    assert str(error).isprintable() and str(error)
                    outcomes.add(type(error))
    assert SandboxError in outcomes


def test_a_guest_that_never_gets_ready_is_given_up(monkeypatch):
    monkeypatch.setattr(connection, "START_TIME", 0.05)
    with (
        standing_in(lambda guest: guest.wait()) as policy,
        pytest.raises(SandboxError, match="did not start in time"),
    ):
        ringfence.run("x", policy)


def test_a_failure_with_no_words_is_a_failure():
    with (
        standing_in(lambda guest: (guest.send(wire.FAILED), guest.wait())) as policy,
        pytest.raises(Unavailable, match="gave no reason"),
    ):
        ringfence.run("x", policy)


def test_a_frame_that_a_back_end_chokes_on_ends_the_sandbox(monkeypatch):
    monkeypatch.setattr("fuzz.standin._Box.adopt", lambda _, names, fds: int(names[0]))
    with standing_in(silent) as policy, pytest.raises(SandboxError, match="IndexError"):
        ringfence.run("x", policy)


def test_descriptors_without_end_are_refused():
    def behave(guest):
        for _ in range(3):
            socket.send_fds(guest.channel, [wire.frame(wire.NOTE)], [guest.channel.fileno()] * 100)
        guest.wait()

    with standing_in(behave) as policy, pytest.raises(SandboxError, match="too many descriptors"):
        ringfence.run("x", policy)


@pytest.mark.parametrize("name", ["run", "shell", "run_cell"])
@pytest.mark.parametrize("noise", [b"", wire.frame(wire.STDOUT, 1) * 1000], ids=["silent", "noisy"])
def test_a_timeout_needs_no_help_from_the_guest(name, noise):
    def behave(guest):
        guest.begin()
        end = time.monotonic() + 20
        while noise and time.monotonic() < end:
            guest.channel.sendall(noise)
        guest.wait()

    with standing_in(behave) as policy, Sandbox(policy) as box:
        assert getattr(box, name)("x", timeout=0.05).reason == "timeout"
        with pytest.raises(SandboxError, match="did not end a run when told to"):
            box.run("x")


def test_killing_a_process_needs_no_help_from_the_guest():
    with standing_in(silent) as policy, Sandbox(policy) as box:
        process = box.spawn("x")
        process.kill()
        assert process.wait().reason == "cancelled"


def test_dismissing_an_interpreter_needs_no_help_from_the_guest(monkeypatch):
    monkeypatch.setattr(repl, "KILL_TIME", 0.05)
    with answering(b"") as policy, Sandbox(policy) as box:
        assert box.run_cell("x").ok
        waiting.block(box._wrapped._repls._interpreter.dismiss())
        with pytest.raises(SandboxError, match="did not end a program when told to"):
            box.run("x")


@pytest.mark.parametrize("name", LASTING[LASTING.index("read") :])
def test_silence_ends_a_file_operation(name, monkeypatch, tmp_path):
    monkeypatch.setattr(transfer, "STALL_TIME", 0.05)
    with (
        standing_in(silent) as policy,
        Sandbox(policy) as box,
        pytest.raises(SandboxError, match="got stuck"),
    ):
        CALLS[name](box, tmp_path)


def collecting(pieces):
    def behave(guest):
        guest.send(wire.EXIT, guest.begin(), ending())
        job = guest.expect(wire.START)[0]
        for piece in pieces:
            guest.send(wire.STDOUT, job, piece)
        guest.send(wire.EXIT, job, ending())
        guest.wait()

    with standing_in(behave) as policy:
        return ringfence.run("x", policy, collect=["*"], disk="1MiB")


def file(name, data=b"", size=0):
    return records.Record(records.FILE, name, size=size or len(data)).pack() + data


def test_a_byte_now_and_then_does_not_keep_a_run_going(monkeypatch):
    def drip():
        yield file("a", size=2000)
        for _ in range(2000):
            time.sleep(0.01)
            yield b"x"

    monkeypatch.setattr(transfer, "SLOW_TIME", 0.1)
    with pytest.raises(SandboxError, match="got stuck"):
        collecting(drip())


@pytest.mark.parametrize(
    "rest",
    [file("../b"), file("/b"), file("b", size=2 << 20), file("b", b"cut", 9), file("a", b"1") * 9],
    ids=["climbing", "absolute", "too big", "cut short", "repeated"],
)
def test_collect_leaves_out_what_is_wrong_and_says_so(rest, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_COLLECTED", 5)
    assert not collecting([file("a", b"1"), file("b")]).denials
    result = collecting([file("a", b"1"), rest])
    assert (result.files, result.denials[0].kind) == ({"a": b"1"}, "collect")


def test_output_beyond_the_window_ends_the_sandbox():
    def behave(guest):
        job = guest.begin()
        for _ in range((wire.WINDOW + wire.OVERDRAFT) // wire.MAX_REPLY + 1):
            guest.send(wire.STDERR, job, bytes(wire.MAX_REPLY))

    with (
        standing_in(behave) as policy,
        Sandbox(policy) as box,
        pytest.raises(SandboxError, match="more output than was asked for"),
    ):
        box.files.read("a")


def flooding(frames):
    """A guest that reads nothing after its first job spec."""

    def behave(guest):
        job, report = guest.begin(), wire.frame(wire.REPORT)
        guest.channel.sendall(report + frames * WINDOW + report)
        guest.send(wire.EXIT, job, ending())

    return standing_in(behave)


def test_tiny_frames_for_a_slow_reader_do_not_pile_up(piled_up):
    texts = {"stdout": "", "stderr": ""}

    def read(stream, text):
        piled_up()
        texts[stream] += text

    with flooding(wire.frame(wire.STDOUT, 1, b"a") + wire.frame(wire.STDERR, 1, b"b")) as policy:
        assert ringfence.run("x", policy, on_output=read).ok
    assert texts == {"stdout": "a" * WINDOW, "stderr": "b" * WINDOW}
    assert piled_up() < WINDOW // 4


def test_tiny_frames_of_a_file_do_not_pile_up(piled_up):
    with (
        flooding(wire.frame(wire.STDOUT, 1, b"ab")) as policy,
        Sandbox(policy) as box,
        transfer.Operation(box._wrapped._session.connection, "read", "a") as job,
    ):
        assert piled_up() < WINDOW // 4
        assert waiting.block(job.answer(2 * WINDOW)) == b"ab" * WINDOW


def test_credit_by_the_byte_does_not_pile_input_up(piled_up):
    with flooding(wire.frame(wire.CREDIT, 1, wire.NUMBER.pack(1))) as policy:
        assert ringfence.run("x", policy, stdin=bytes(3 * WINDOW)).ok
    assert piled_up() < WINDOW // 4


def _abandon_an_operation(box):
    with transfer.Operation(box._wrapped._session.connection, "read", "a"):
        pass


def _abandon_a_connection(box):
    with socket.create_connection(box.expose(8000)) as client:
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1) == b""


@pytest.mark.parametrize("abandon", [_abandon_an_operation, _abandon_a_connection])
def test_nothing_is_kept_for_a_job_that_was_told_to_end(abandon, piled_up):
    def behave(guest):
        job = guest.begin()
        guest.send(wire.STDOUT, job)
        guest.expect(wire.KILL)
        guest.send(wire.REPORT)
        for _ in range(3 * 16):
            guest.send(wire.STDOUT, job, bytes(1 << 16))
        guest.send(wire.REPORT)
        guest.wait()

    with standing_in(behave) as policy, Sandbox(policy) as box, traced() as peak:
        abandon(box)
        piled_up()
        assert peak() < 2 << 20


def test_a_flood_of_lines_on_the_side_channel_costs_little_and_hides_no_answer():
    def behave(guest):
        guest.send(wire.SIDE, guest.begin(), b"a\n" * 400_000 + b"1 0 \n")
        guest.wait()

    with standing_in(behave) as policy, Sandbox(policy) as box, traced() as peak:
        assert box.run_cell("x").ok
        assert peak() < 8 << 20


def test_a_display_of_countless_values_is_left_out_before_it_is_built(monkeypatch):
    monkeypatch.setattr(interpreter, "MAX_VALUES", 1000)
    text = json.dumps({"text/plain": '\\",[{' * 2000}).encode()
    with showing(text) as policy, Sandbox(policy) as box:
        assert box.run_cell("x").displays == [json.loads(text)]
    with showing(b"{}," * 200_000 + b"{}") as policy, Sandbox(policy) as box, traced() as peak:
        result = box.run_cell("x")
        assert peak() < 8 << 20
    assert (result.value, result.displays, result.denials[0].kind) == ("1", [], "display")


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        (b'{"a+json": [1.5, {"b": null}]}', [{"a+json": [1.5, {"b": None}]}]),
        (
            b'{"a+json": [NaN, 1e999, {"\\ud800": "\\udc00"}]}',
            [{"a+json": [None, None, {"?": "?"}]}],
        ),
        (b'{"\\ud800": "a"}', [{"?": "a"}]),
        (b'{"a+json": %s1%s}' % (b'{"a":' * 600, b"}" * 600), []),
    ],
    ids=["plain", "no JSON", "no text", "deep"],
)
def test_a_display_can_be_redacted_and_passed_on_as_json(sent, shown):
    with showing(sent) as policy, Sandbox(policy, redact=True) as box:
        result = box.run_cell("x")
    assert (result.value, result.displays, result.truncated) == ("1", shown, not shown)
    json.dumps(result.to_dict(), ensure_ascii=False, allow_nan=False).encode()


def test_a_guest_that_asks_for_connections_and_never_reads_is_ended(monkeypatch):
    def behave(guest):
        guest.begin()
        for _ in range(1000):  # There is no tool broker, so each is answered with a refusal.
            guest.channel.sendall(wire.frame(wire.CONNECT, 1) * 100)

    monkeypatch.setattr("fuzz.standin._Box.carried", frozenset({"resolver"}))
    monkeypatch.setattr(connection, "_MOST_FRAMES", 1000)
    with standing_in(behave) as policy, pytest.raises(SandboxError, match="stopped reading"):
        ringfence.run("x", policy)
