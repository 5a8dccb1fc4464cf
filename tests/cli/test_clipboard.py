"""A program can't set or read the clipboard through the user's terminal."""

import contextlib
import os
import pty
import random
import re
import subprocess
import sys

import pytest

from ringfence.cli.clipboard import ClipboardFilter

COPY = b"\x1b]52;c;c3RvbGVu\x07"
DROPPED = [
    COPY,
    b"\x1b]52;c;?\x1b\\",
    b"\x1b]0052;;c3RvbGVu\x07",
    b"\x1b]" + b"0" * 999 + b"52;c;c3RvbGVu\x07",
    b"\x1b]4294967348;c;c3RvbGVu\x07",
    b"\x1b\x00\x7f]5\r\n2;c;c3RvbGVu\x07",
    b"\x1b\x1b]52;c;" + b"QUFB" * 999 + b"\x18",
    b"\x9d52;c;c3RvbGVu\x9c",
    "\x9d52;c;c3RvbGVu\x9c".encode(),
    b"\x1bPtmux;\x1b" + COPY + b"\x1b\\",
    b"\x1bPtmux;\x1b\x1b]52;c;c3RvbGVu\x1b\x1b\\\x1b\\",
    b"\x1bP" + COPY + b"\x1b\\",
    b"\x1b]5522;type=read;Lg==\x1b\\",
    b"\x1b]1337;Copy=:c3RvbGVu\x07",
    b"\x1b]1337;CopyToClipboard=\x07",
    b"\x1b]50;CopyToClipboard=\x07",
    b"\x1b]7721;1\x07",
]
KEPT = [
    b"\x1b[1;31mred\x1b[0m\x1b7\x1b(B\x1b\x1b[A",
    b"\x1b]0;title\x07\x1b]2;\x07\x1b]0;\x07\x1b]104\x1b\\\x1b]112\x07\x1b]520;x\x07\x1b]5;0;red\x07",
    b"\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x1b\\",
    b"\x1b]1337;File=inline=1:QUFB\x07\x1b]50;font\x07\x1b]133;A\x07",
    b"\x1bP0;1q#0~~\x1b\\\x1bP+q544e\x1b\\\x1b_Gi=1;QUFB\x1b\\",
    "“a”52;c;x ═tmux; ѝ52; 😝52; ]52;c;x\x07".encode(),
    b"\xff\xfe caf\xe9",
]


def filtered(*chunks):
    each = ClipboardFilter()
    return b"".join(map(each.feed, chunks)) + each.finish()


def splittings(data):
    yield [data[n : n + 1] for n in range(len(data))]
    yield from ([data[:n], data[n:]] for n in range(min(len(data), 300) + 1))


@pytest.mark.parametrize("sequence", DROPPED, ids=range(len(DROPPED)))
def test_a_clipboard_sequence_is_dropped_however_it_is_split(sequence):
    for chunks in splittings(b"a" + sequence + b"\x1b[0mb"):
        assert filtered(*chunks) == b"a\x1b[0mb"


@pytest.mark.parametrize("data", KEPT, ids=range(len(KEPT)))
def test_all_else_is_kept_however_it_is_split(data):
    for chunks in splittings(data):
        assert filtered(*chunks) == data


def test_nothing_that_is_left_joins_up_to_a_clipboard_sequence():
    """Not around a dropped one, nor across two streams, nor out of screen's passthrough."""
    chance = random.Random(0)
    pieces = [b"\x1b", b"]", b"\x1b]", b"\x1b]5", b"5", b"2;", b"]52;", b"52;", b"\x00", b"\xc2"]
    pieces += [b"\x9d", b"\x90", b"\x1bP", b"\x1bPx", b"\x1b\\", b"\x07", COPY]
    for _ in range(20_000):
        streams = ClipboardFilter(), ClipboardFilter()
        sent = [b"".join(chance.choices(pieces, k=chance.randint(1, 4))) for _ in range(4)]
        shown = b"".join(chance.choice(streams).feed(data) for data in sent)
        shown += b"".join(stream.finish() for stream in streams)
        for seen in (shown, shown.replace(b"\x1b\\", b"")):
            found = re.search(rb"(\x1b[\0\x07\x80-\xff]*\]|\x9d)\0*5\0*2\0*;", seen)
            assert not found, sent


def on_a_terminal(arguments, streams, cwd):
    """What the terminal got, and what stdout got if it was a pipe."""
    ours, theirs = pty.openpty()
    given = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-m", "ringfence", *arguments]
    given |= dict.fromkeys(streams.split(), theirs)
    with subprocess.Popen(command, cwd=cwd, start_new_session=True, **given) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
        return shown, process.stdout and process.stdout.read()


@pytest.mark.parametrize("streams", ["stdin stdout stderr", "stdout stderr", "stderr"])
def test_a_terminal_gets_none_and_a_pipe_gets_all(tmp_path, backend, streams):
    code = f"""import os, time
for fd in (1, 2):
    os.write(fd, {b"<" + COPY[:3]!r}); time.sleep(0.1); os.write(fd, {COPY[3:] + b">"!r})"""
    run = ["run", "--backend", backend, "--workspace", "none", "--", "python", "-c", code]
    shown, piped = on_a_terminal(run, streams, tmp_path)
    assert shown == b"<>" * min(2, len(streams.split()))
    assert piped == (None if "stdout" in streams else b"<" + COPY + b">")


def test_a_diff_and_a_replay_show_it_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (project := tmp_path / "project").mkdir()
    line = f"echo '{COPY.decode()}' | tee '{COPY.decode()}'"
    for arguments in (
        ["run", "sh", "-c", line],
        ["diff"],
        ["audit", "replay", "-y"],
        ["audit", "show"],
    ):
        shown, _ = on_a_terminal(arguments, "stdout stderr", project)
        assert b"52;c;" in shown and b"\x1b]" not in shown
