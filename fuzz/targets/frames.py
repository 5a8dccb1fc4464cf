"""The channel's frames: any split gives the same ones, within the limit, and no byte is lost."""

from fuzz import shapes
from ringfence.guest import wire

LIMIT = 300


def seeds() -> list[bytes]:
    return [
        wire.frame(wire.READY) + wire.frame(wire.STDOUT, 1, b"hello"),
        wire.frame(1, 2, bytes(301)),
    ]


def check(data: bytes) -> None:
    frames, refused = shapes.drain(wire.Decoder(LIMIT).feed, [data], wire.ProtocolError)
    split = shapes.drain(wire.Decoder(LIMIT).feed, shapes.pieces(data), wire.ProtocolError)
    assert split == (frames, refused)
    assert all(len(payload) <= LIMIT for _, _, payload in frames)
    taken = b"".join(wire.frame(*frame) for frame in frames)
    assert data.startswith(taken)
    assert refused or len(data) - len(taken) < wire.HEADER.size + LIMIT
