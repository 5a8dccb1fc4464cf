"""Declared values are masked in every spelling."""

import base64
import json
import subprocess
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence.redaction import Redactor

VALUE = 'correct horse/battery+"staple"?>>>~é'
RAW = VALUE.encode()
MARKER = "[REDACTED:KEY]"
redactor = Redactor({"KEY": VALUE}, patterns=False)


@pytest.mark.parametrize(
    "spelling",
    [
        VALUE,
        RAW.hex(),
        RAW.hex().upper(),
        quote(VALUE),
        quote(VALUE, safe=""),
        quote(VALUE, safe="").lower(),
        quote_plus(VALUE),
        "".join(f"%{byte:02X}" for byte in RAW),
        json.dumps(VALUE)[1:-1],
        base64.b64encode(RAW).decode(),
        base64.urlsafe_b64encode(RAW).decode(),
    ],
)
def test_a_spelling_becomes_a_marker_with_the_name(spelling):
    assert redactor.text(f"a {spelling} b") == f"a {MARKER} b"


@given(
    st.binary(max_size=130),
    st.binary(max_size=9),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]),
    st.sampled_from([60, 64, 76, 999]),
    st.sampled_from([b"\n", b"\r\n"]),
)
def test_base64_is_masked_at_any_alignment_and_wrap(before, after, encode, width, newline):
    encoded = encode(before + RAW + after)
    data = b"".join(encoded[at : at + width] + newline for at in range(0, len(encoded), width))
    stream = redactor.stream()
    shown = b"".join(stream.feed(bytes([byte])) for byte in data) + stream.flush()
    assert shown == redactor.value(data)
    left, right = shown.replace(newline, b"").split(MARKER.encode())
    assert len(encoded) - len(left + right) >= len(RAW) * 4 // 3 - 1


def test_what_the_base64_program_prints_is_masked():
    printed = subprocess.run(["base64"], input=b"x" * 45 + RAW, capture_output=True).stdout
    assert printed.count(b"\n") == 2
    assert redactor.value(printed) == b"eHh4" * 15 + MARKER.encode() + b"\n"


def test_a_value_of_several_lines_is_masked_on_a_terminal_too():
    lines = Redactor({"KEY": "first\nsecond\n"}, patterns=False)
    assert lines.text("first\r\nsecond\r\nfirst\nsecond") == f"{MARKER}\r\n{MARKER}"


def test_overlapping_values_leave_nothing_of_either():
    both = Redactor({"A": "abcdef", "B": "defghi"}, patterns=False)
    assert both.text("-abcdefghi-defghi") == "-[REDACTED:A]-[REDACTED:B]"


def test_an_empty_value_masks_nothing():
    assert Redactor({"KEY": ""}, patterns=False).text("text") == "text"


def test_structured_data_is_masked_throughout():
    data = {VALUE: [RAW, (VALUE, 1, None)], "odd": "\ud800"}
    assert redactor.value(data) == {MARKER: [MARKER.encode(), (MARKER, 1, None)], "odd": "\ud800"}
