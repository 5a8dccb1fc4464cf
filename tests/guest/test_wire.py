from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence.guest import wire
from ringfence.guest.files import records


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


CUTS = st.lists(st.integers(0, 10_000))
FRAMES = st.lists(st.tuples(st.integers(0, 255), st.integers(0, 2**32 - 1), st.binary(max_size=50)))


@given(FRAMES, CUTS)
def test_frames_come_out_whole_however_they_are_split(frames, cuts):
    decoder = wire.Decoder(50)
    stream = b"".join(wire.frame(*frame) for frame in frames)
    assert [frame for piece in pieces(stream, cuts) for frame in decoder.feed(piece)] == frames


def test_a_frame_above_the_limit_is_refused_from_its_header_alone():
    assert list(wire.Decoder(10).feed(wire.HEADER.pack(10, 1, 1))) == []
    with pytest.raises(wire.ProtocolError, match="above the limit"):
        list(wire.Decoder(10).feed(wire.HEADER.pack(11, 1, 1)))


@given(st.dictionaries(st.text(st.characters(codec="utf-8"), max_size=9), st.binary()), CUTS)
def test_records_come_out_whole_however_they_are_split(files, cuts):
    stream = b"".join(
        records.Record(records.FILE, name, size=len(data)).pack() + data
        for name, data in files.items()
    )
    reader, found, name = records.Reader(), {}, None
    for piece in pieces(stream, cuts):
        for item in reader.feed(piece):
            if isinstance(item, records.Record):
                found[name := item.name] = b""
            else:
                found[name] += item
    assert found == files and reader.at_boundary
