"""A run's output: kept within the limit that its two streams share, queued, and decoded."""

import codecs
from collections import deque

MAX_BACKLOG = 16 << 20
_CHUNK_COST = 100
STREAMS = ("stdout", "stderr")


class Capture:
    """With `keep_tail`, half of the limit goes to the start and half to the end."""

    def __init__(self, limit: int | None, keep_tail: bool) -> None:
        self.total = 0
        self.truncated = False
        self._tail_room = limit // 2 if limit is not None and keep_tail else 0
        self._head_room = None if limit is None else limit - self._tail_room
        self._heads = {name: bytearray() for name in STREAMS}
        self._tails = {name: bytearray() for name in STREAMS}

    def add(self, stream: str, data: bytes) -> bytes:
        """Return the part of `data` that belongs to the start."""
        self.total += len(data)
        if self._head_room is not None:
            data, rest = data[: self._head_room], data[self._head_room :]
            self._head_room -= len(data)
            if rest:
                self._add_to_tail(stream, rest)
        self._heads[stream] += data
        return data

    def tail(self) -> list[tuple[str, bytes]]:
        return [(name, bytes(data)) for name, data in self._tails.items() if data]

    def content(self, stream: str) -> bytes:
        return b"".join((self._heads[stream], self._tails[stream]))

    def _add_to_tail(self, stream: str, data: bytes) -> None:
        self._tails[stream] += data
        short, long = sorted(self._tails.values(), key=len)
        if len(short) + len(long) > self._tail_room:
            self.truncated = True
            # A flood on one stream mustn't push out the other's last words.
            del short[: max(0, len(short) - self._tail_room // 2)]
            del long[: max(0, len(long) + len(short) - self._tail_room)]


class Backlog:
    """Output that waits to be read. If the program isn't held up for it, the oldest is dropped."""

    _JOINED = 1 << 16

    def __init__(self) -> None:
        self._chunks: deque[tuple[str, bytes | bytearray]] = deque()
        self.size = 0

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add(self, stream: str, data: bytes, *, keep_all: bool) -> None:
        chunks = self._chunks
        # Past the limit, the order between the streams gives way, or each byte could be a chunk.
        at = -2 if self.size > MAX_BACKLOG and len(chunks) > 1 and chunks[-1][0] != stream else -1
        # Every chunk has a cost of its own, or a byte at a time would slip under the limit.
        if chunks and chunks[at][0] == stream and len(chunks[at][1]) + len(data) < self._JOINED:
            if not isinstance(last := chunks[at][1], bytearray):
                chunks[at] = stream, (last := bytearray(last))
            last += data
            self.size += len(data)
        else:
            chunks.append((stream, data))
            self.size += len(data) + _CHUNK_COST
        while not keep_all and self.size > MAX_BACKLOG:
            self.size -= len(chunks.popleft()[1]) + _CHUNK_COST

    def take(self) -> tuple[str, bytes]:
        stream, data = self._chunks.popleft()
        self.size -= len(data) + _CHUNK_COST
        return stream, bytes(data)


class TextStreams:
    """Decodes each stream on its own, so that a character split between chunks stays whole."""

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("replace") for name in STREAMS}

    def decode(self, stream: str, data: bytes) -> tuple[str, str]:
        return stream, self._decoders[stream].decode(data)

    def finish(self) -> list[tuple[str, str]]:
        return [(name, decoder.decode(b"", True)) for name, decoder in self._decoders.items()]
