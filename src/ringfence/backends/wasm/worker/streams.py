"""One job's input, output and tool calls, as blocking calls over its worker's channel."""

import threading
from collections import deque
from collections.abc import Callable

from ringfence.guest import wire

_PIECE = 1 << 18


class Streams:
    def __init__(self, send: Callable[[int, bytes], None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._inbox: deque[memoryview] = deque()
        self._input_ends = False
        self._unacknowledged = 0
        self._credit = wire.WINDOW
        self._answer: bytes | None = None

    def hear(self, kind: int, payload: bytes) -> None:
        with self._changed:
            if kind == wire.INPUT and payload:
                self._inbox.append(memoryview(payload))
            elif kind == wire.END_INPUT:
                self._input_ends = True
            elif kind == wire.CREDIT:
                self._credit += wire.NUMBER.unpack(payload)[0]
            elif kind == wire.CARRY:
                self._answer = payload
            self._changed.notify_all()

    def read(self, size: int) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or self._input_ends or not size)
            if not self._inbox:
                return b""
            data = self._inbox.popleft()
            if len(data) > size:
                self._inbox.appendleft(data[size:])
            self._unacknowledged += min(size, len(data))
            due = self._unacknowledged if self._unacknowledged >= _PIECE else 0
            self._unacknowledged -= due
        if due:
            self._send(wire.CREDIT, wire.NUMBER.pack(due))
        return bytes(data[:size])

    def write(self, kind: int, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            piece = bytes(data[start : start + _PIECE])
            with self._changed:
                self._changed.wait_for(lambda: self._credit > 0)
                self._credit -= len(piece)
            self._send(kind, piece)

    def ask_tool(self, request: bytes) -> bytes:
        # The gate refuses far less than this, and says so.
        self._send(wire.CONNECT, request[: wire.MAX_SPEC])
        with self._changed:
            self._changed.wait_for(lambda: self._answer is not None)
            answer, self._answer = self._answer or b"", None
        return answer
