"""Just enough DNS to answer a stub resolver. No query is ever passed on."""

import struct
from typing import NamedTuple

A = 1
NO_SUCH_NAME = 3
MAX_QUERY = 512
_HEADER = struct.Struct("!HHHHHH")
_TIME_TO_LIVE = 60


class Query(NamedTuple):
    id: int
    name: str
    kind: int
    question: bytes


def parse(packet: bytes) -> Query | None:
    """The question in a standard query, or None if the packet is anything else."""
    if not _HEADER.size < len(packet) <= MAX_QUERY:
        return None
    number, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & 0xF800 or questions != 1:
        return None
    labels, position = [], _HEADER.size
    while position < len(packet) and (size := packet[position]):
        label = packet[position + 1 : position + 1 + size]
        if size > 63 or b"." in label or not label.isascii():
            return None
        labels.append(label.decode())
        position += 1 + size
    if position + 5 > len(packet):
        return None
    kind = int.from_bytes(packet[position + 1 : position + 3])
    return Query(number, ".".join(labels), kind, packet[_HEADER.size : position + 5])


def answer(query: Query, address: bytes = b"", code: int = 0) -> bytes:
    header = _HEADER.pack(query.id, 0x8580 | code, 1, bool(address), 0, 0)
    record = struct.pack("!HHHIH", 0xC00C, A, 1, _TIME_TO_LIVE, 4) + address if address else b""
    return header + query.question + record
