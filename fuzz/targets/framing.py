"""The server's envelopes: any split gives the same messages, and every byte is accounted for."""

from fuzz import shapes
from ringfence.server.e2b.envd import framing

LIMIT = 300


def seeds() -> list[bytes]:
    return [framing.frame(b"{}") + framing.frame(b""), framing.frame(b"x", framing.COMPRESSED)]


def check(data: bytes) -> None:
    whole, split = framing.Decoder(LIMIT), framing.Decoder(LIMIT)
    messages, refused = shapes.drain(whole.feed, [data], framing.FramingError)
    assert shapes.drain(split.feed, shapes.pieces(data), framing.FramingError) == (
        messages,
        refused,
    )
    assert all(len(message) <= LIMIT for message in messages)
    assert b"".join(map(framing.frame, messages)) == data[: len(data) - whole.held]
    assert refused or whole.held < framing.HEADER.size + LIMIT
