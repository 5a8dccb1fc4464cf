import base64
import contextlib
import ssl
import struct

from hypothesis import given
from hypothesis import strategies as st

from ringfence.network import dns, sniff
from ringfence.network.secrets import Secret, Swapper

NAMES = st.lists(st.text("abc", min_size=1, max_size=9), min_size=1, max_size=4).map(".".join)
DAMAGE = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), max_size=4)


def damaged(data, damage):
    data = bytearray(data)
    for place, value in damage:
        data[place % len(data)] = value
    return bytes(data)


def query(name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + b"\0\0\1\0\1"


def hello(name):
    out = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
            ssl.MemoryBIO(), out, False, name
        ).do_handshake()
    return out.read()


@given(NAMES, DAMAGE, st.integers(0, 60))
def test_a_query_parses_and_a_damaged_one_never_raises(name, damage, cut):
    assert dns.parse(query(name))[:3] == (7, name, dns.A)
    packet = damaged(query(name), damage)[: cut or None]
    if parsed := dns.parse(packet):
        assert len(dns.answer(parsed, bytes(4))) <= len(packet) + 16


@given(NAMES, st.integers(1, 300), st.integers(0, 2000))
def test_a_real_hello_gives_its_name_however_it_is_cut_into_records(name, size, cut):
    body = hello(name)[5:]
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    records = b"".join(b"\x16\3\1" + len(piece).to_bytes(2) + piece for piece in pieces)
    assert sniff.classify(records) == sniff.TLS
    assert sniff.server_name(records) == name
    assert sniff.server_name(records[: cut % len(records)]) is None


@given(DAMAGE)
def test_a_damaged_hello_is_only_ever_malformed(damage):
    try:
        name = sniff.server_name(damaged(hello("a.example.com"), damage))
    except sniff.Malformed as error:
        assert "TLS hello" in str(error)
    else:
        assert name is None or name.isascii()


@given(
    st.sampled_from([b"", b"\r\n", b"\n\n "]),
    st.sampled_from([b"GET", b"get", b"BREW"]),
    st.sampled_from([b" ", b"\t", b"  "]),
    st.integers(1, 30),
)
def test_no_start_of_a_request_passes_for_another_protocol(before, method, gap, cut):
    line = before + gap.join([method, b"/\xff", b"HTTP/1.1\r\n"])
    assert sniff.classify(line) == sniff.HTTP
    assert sniff.classify(line[:cut]) in (sniff.HTTP, sniff.UNDECIDED)


def test_other_protocols_are_left_alone():
    for start in (
        b"SSH-2.0-OpenSSH_9.2\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"*1\r\n$4\r\nPING\r\n",
        b"GET key\r\n",
    ):
        assert sniff.classify(start) == sniff.OTHER


@given(st.lists(st.text("abc", max_size=7)))
def test_secrets_are_swapped_the_same_however_the_stream_is_split(pieces):
    swapper = Swapper([Secret("A", "<1>", "abab", []), Secret("B", "<2>", "ababcab", [])])
    streamed = b"".join(swapper.feed(piece.encode()) for piece in pieces) + swapper.flush()
    assert streamed == swapper.whole("".join(pieces).encode())
    assert b"abab" not in streamed


def test_a_secret_is_taken_out_of_a_reply_in_each_spelling_that_redaction_knows():
    value = b"k?>~/+secret?>~"
    swapper = Swapper([Secret("A", "<1>", value.decode(), [])])
    for form in (
        base64.urlsafe_b64encode(value),
        value.hex().upper().encode(),
        rb"k?>~\/+secret?>~",
    ):
        assert swapper.whole(b"saw " + form + b".") == b"saw <1>."
