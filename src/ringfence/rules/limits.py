"""Bounds the work of judging one line."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ringfence.rules.refusal import Refusal

LONGEST_LINE = 256 * 2**10
DEEPEST = 100
_MOST_PARSED = 4 * LONGEST_LINE  # Nested text is parsed again at each level.
_CPU_TIME = 5.0


class Budget:
    def __init__(self, line: str) -> None:
        self._line, self._left, self._depth = line, _MOST_PARSED, 0
        self._deadline = time.thread_time() + _CPU_TIME
        if len(line) > LONGEST_LINE or len(line.encode(errors="replace")) > LONGEST_LINE:
            raise Refusal(line, "the command is over 256 KiB; pass long text as a file or on stdin")

    def spend(self, size: int) -> None:
        self._left -= size + 16
        if self._left < 0:
            raise self.too_deep()
        if self.is_late():
            raise Refusal(self._line, "the command takes too long to judge; split it")

    def is_late(self) -> bool:
        return time.thread_time() > self._deadline

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > DEEPEST:
            raise self.too_deep()
        yield
        self._depth -= 1

    def too_deep(self) -> Refusal:
        return Refusal(self._line, "the command is nested too deeply; split it into simpler ones")
