import pytest
import serving
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence.guest import wire
from ringfence.guest.files import records

serving.require("starlette", "python_multipart")
from ringfence.server.e2b.envd import framing  # noqa: E402

quickly = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quickly
@given(st.lists(st.binary(max_size=40)), st.integers(1, 30))
def test_messages_survive_any_split(messages, step):
    data, decoder = b"".join(map(framing.frame, messages)), framing.Decoder(40)
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    assert [message for piece in pieces for message in decoder.feed(piece)] == messages
    decoder.finish()


def test_a_length_is_refused_before_its_bytes_come():
    with pytest.raises(framing.TooLarge):
        list(framing.Decoder(40).feed(framing.HEADER.pack(0, 41)))


@pytest.mark.parametrize("data", [b"\0", b"\0\0\0\0\2x", b"\1\0\0\0\0", b"\2\0\0\0\0"])
def test_a_stream_that_is_cut_or_flagged_is_refused(data):
    decoder = framing.Decoder()
    with pytest.raises(framing.FramingError):
        assert not list(decoder.feed(data))
        decoder.finish()


@quickly
@given(st.lists(st.sampled_from([b"1", b"-5", b"9" * 30, b"\xff", b"", b"1", b"2"]), max_size=12))
def test_a_guests_description_of_a_file_is_bounded_or_refused(fields):
    reader, body = records.DetailReader(), b"\0".join(fields)
    reader.feed(wire.NUMBER.pack(len(body)) + body + wire.NUMBER.pack(records.MAX_DETAIL))
    with pytest.raises(wire.ProtocolError):
        detail = reader.take()
        assert all(0 <= number < 1 << 63 for number in detail[1:4])
        reader.take()
