"""Tampering shows, at the first record that it touched."""

from pathlib import Path

import pytest

from ringfence.audit import chain, reader, replay
from ringfence.audit.verification import verify

SAMPLE = str(Path(__file__).with_name("sample-v1.jsonl"))
SAMPLE_HEAD = "a85dba5f80024891832f37208a8f06b55115427c9a9a3cfd2b23bc10a8a5766c"


def rehashed(lines):
    return chain.append_to('"kind":"tool"', chain.checked(lines[1].rstrip()))[0]


@pytest.mark.parametrize(
    ("tamper", "kind", "number"),
    [
        (lambda x: [*x[:2], x[2].replace(b'"index":2', b'"index":7'), *x[3:]], "edited", 3),
        (lambda x: [*x[:4], x[4].replace(b"tool", b"fool")], "edited", 5),
        (lambda x: [*x[:4], x[4].replace(b"tool", b"fool").rstrip()], "edited", 5),
        (lambda x: [*x[:2], rehashed(x), *x[3:]], "edited", 3),
        (lambda x: [*x[:2], b"\xff\n", *x[2:]], "edited", 3),
        (lambda x: [*x[:2], b"[" * 2_000_000 + b"\n", *x[2:]], "edited", 3),
        (lambda x: x[1:], "removed", 1),
        (lambda x: x[:2] + x[3:], "removed", 3),
        (lambda x: [x[0], x[2], x[1], *x[3:]], "reordered", 2),
        (lambda x: x[:2] + x[1:], "reordered", 3),
    ],
)
def test_the_first_bad_record_is_named(log, tamper, kind, number):
    log.fill(5)
    assert log.verify().fault is None
    log.path.write_bytes(b"".join(tamper(log.path.read_bytes().splitlines(keepends=True))))
    fault = log.verify().fault
    assert (fault.kind, fault.number) == (kind, number)


def test_appending_does_not_hide_an_edit(log):
    log.fill(2)
    log.path.write_bytes(log.path.read_bytes().replace(b'"index":1', b'"index":11'))
    log.fill(2)
    assert log.verify().fault.number == 2


def test_a_missing_file_in_the_middle_shows(log, small_files):
    log.fill(150)
    assert log.verify().fault is None
    log.files()[1].unlink()
    assert log.verify().fault.kind == "removed"


def test_a_head_holds_as_the_log_grows_and_rotates(log, small_files):
    log.fill(3)
    head = log.verify().head
    assert log.verify(head).since_head == 0
    log.fill(100)
    verdict = log.verify(head)
    assert (verdict.fault, verdict.since_head) == (None, verdict.records - 3)
    log.fill(1000)
    assert "rotated out" in log.verify(head).fault.message


@pytest.mark.parametrize("kept", [0, 2])
def test_only_a_head_shows_a_cut_tail_or_a_rewrite(log, kept):
    log.fill(4)
    head = log.verify().head
    log.path.write_bytes(b"".join(log.path.read_bytes().splitlines(keepends=True)[:kept]))
    log.fill(5)
    assert (log.verify().fault, log.verify(head).fault.kind) == (None, "head")


def test_following_misses_nothing_across_rotations(log, small_files):
    log.fill(1)
    lines, seen = reader.follow(str(log.path)), []
    for more in (1, 40, 150, 0):
        while len(seen) < len(log.records()):
            seen.append(next(lines).record())
        log.fill(more)
    lines.close()
    assert seen == log.records()


def test_a_log_of_the_first_release_still_verifies_and_replays():
    # The sample is never regenerated: it stands for the logs that users already have.
    verdict = verify(SAMPLE, SAMPLE_HEAD)
    assert (verdict.fault, verdict.since_head) == (None, 0)
    assert replay.plan(replay.find_run(SAMPLE, 1), SAMPLE).program == "print(6 * 7)"
