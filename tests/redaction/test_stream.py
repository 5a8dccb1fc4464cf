"""A stream gives the same result however it is split, and holds back little."""

import base64
import hashlib
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence.redaction import Redactor
from ringfence.redaction.tokens import FORMATS, LONGEST

VALUE = b"open-sesame-open"
HEADER, FOOTER = (b"-----%b PRIVATE" % word + b" KEY-----" for word in (b"BEGIN", b"END"))
redactor = Redactor({"KEY": VALUE.decode(), "OTHER": "aaaa"}, patterns=True)

ENCODED = base64.b64encode(VALUE)
PIECES = [
    *(VALUE, VALUE[:12], VALUE[4:], VALUE.hex().encode(), ENCODED[:9], ENCODED[9:]),
    *(HEADER, FOOTER, b"Q" * 60, b"A1" * 10, b"a", b"://me:", b"@", b"eyJ" + b"x" * 9, b".ey"),
    *(b"\n", b"\r\n", b"\r", b" ", b"-", b"\xff", b" " * 250),
]
LEADS = [lead for form in FORMATS for lead in form.leads[:2]]
outputs = st.lists(
    st.one_of(st.sampled_from(PIECES), st.sampled_from(PIECES[6:]), st.sampled_from(LEADS)),
    min_size=5,
    max_size=40,
).map(b"".join)


def through(pieces):
    stream = redactor.stream()
    return b"".join(map(stream.feed, pieces)) + stream.flush()


@settings(max_examples=300)
@given(outputs, st.lists(st.integers(0, 999)))
def test_the_result_does_not_depend_on_the_split(data, cuts):
    whole = redactor.value(data)
    assert VALUE not in whole
    edges = sorted([0, len(data), *(cut % len(data) for cut in cuts)])
    assert through(data[start:end] for start, end in pairwise(edges)) == whole
    assert through(bytes([byte]) for byte in data) == whole


@given(outputs.filter(lambda data: b"PRIVATE" not in data), st.text("abos-_:/. AeyJ", max_size=50))
def test_nothing_is_held_after_an_ordinary_line(before, line):
    stream = redactor.stream()
    stream.feed(before + b" " + line.encode() + b"\n")
    assert stream.flush() == b""


def test_a_line_with_a_digest_is_not_taken_for_wrapped_data():
    lines = [hashlib.sha256(bytes([n])).hexdigest().encode() + b"\n" for n in range(64)]
    assert [redactor.stream().feed(line) for line in lines] == lines


@pytest.mark.parametrize("prompt", [b"$ ", b">>> ", b"Password:", b"Loading", b"l", b"\x1b[2J"])
def test_a_prompt_is_shown_at_once(prompt):
    assert redactor.stream().feed(prompt) == prompt


def test_only_the_tail_that_could_begin_a_match_waits():
    stream = redactor.stream()
    assert stream.feed(b"say open-ses") == b"say "
    assert stream.feed(b"sion!") == b"open-session!"


@pytest.mark.parametrize(
    ("start", "unit", "bound"),
    [
        (b"", b"-eyJ", 1030),
        (b"://me:", b"x", 1030),
        (b"", b"://:", 1030),
        (b"", b"sk-ant-", 1030),
        (b"", b"a", 1030),
        (b"", HEADER, 1030),
        (HEADER, b"Q" * 64 + b"\n", LONGEST + 100),
        (HEADER, b" ", LONGEST + 100),
    ],
)
def test_endless_near_matches_do_not_pile_up(start, unit, bound):
    stream = redactor.stream()
    stream.feed(start)
    for _ in range(8):
        stream.feed(unit * (2**14 // len(unit)))
        assert len(stream._data) <= bound + 256
