"""Messages on a stream, where there is no SEQPACKET: each comes whole, or the stream has ended."""

import socket
import struct

from ringfence.platform import packets


def seeds() -> list[bytes]:
    return [struct.pack("=I2sI3s", 2, b"ab", 3, b"cde"), struct.pack("=I2s", 9, b"ab")]


def check(data: bytes) -> None:
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data[: 1 << 15])
    with packets._Framed(fileno=ours.detach()) as end:
        messages = list(iter(lambda: end.recv(1 << 16), b""))
    assert data.startswith(b"".join(struct.pack("=I", len(each)) + each for each in messages))
