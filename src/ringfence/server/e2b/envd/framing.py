"""The envelopes of a Connect stream: a byte of flags, a length, a message. There is no I/O here."""

from __future__ import annotations

import struct
from collections.abc import Iterator

MAX_MESSAGE = 8 << 20
HEADER = struct.Struct(">BI")
COMPRESSED, END_OF_STREAM = 1, 2


class FramingError(Exception):
    """The bytes are no stream of requests."""


class TooLarge(FramingError):
    pass


def frame(message: bytes, flags: int = 0) -> bytes:
    return HEADER.pack(flags, len(message)) + message


class Decoder:
    """Turns a client's bytes, split anywhere, into messages of at most `limit` bytes."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self._limit = limit
        self._held = bytearray()

    @property
    def held(self) -> int:
        """The bytes that wait for the rest of their message."""
        return len(self._held)

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._held += data
        return iter(self._take, None)

    def _take(self) -> bytes | None:
        if len(self._held) < HEADER.size:
            return None
        flags, length = HEADER.unpack_from(self._held)
        if flags == COMPRESSED:
            raise FramingError("a message is compressed; send it as it is")
        if flags:
            raise FramingError(f"a message has the flags {flags:#04x}; a request has none")
        if length > self._limit:
            raise TooLarge(f"a message of {length} bytes is over the limit of {self._limit}")
        if len(self._held) < (end := HEADER.size + length):
            return None
        message = bytes(self._held[HEADER.size : end])
        del self._held[:end]
        return message

    def finish(self) -> None:
        """The client has sent its last byte."""
        if self._held:
            raise FramingError("the stream ends in the middle of a message")
