"""The exception that refuses a command line, and the limits on the work of judging one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ringfence.result import Denial

_LONGEST_TARGET = 200


class Refusal(Exception):
    """Unwinds the parser with a denial. `allow` is the name to add to the policy, if that helps."""

    def __init__(self, target: str, fix: str = "", *, allow: str | None = None) -> None:
        if len(target) > _LONGEST_TARGET:
            target = target[:_LONGEST_TARGET] + "…"
        self.denial = (
            Denial("command", target, fix)
            if allow is None
            else Denial.fixed_by("command", target, "allow_commands", allow)
        )


def unknowable(target: str) -> Refusal:
    return Refusal(
        target,
        "what this runs can't be known beforehand; write the command out, with no variable, "
        "substitution, glob, brace or ~ in or before its name",
    )


def unreadable(target: str) -> Refusal:
    return Refusal(
        target,
        "this can't be parsed with certainty; correct its syntax, or write it more plainly "
        "(one command a line, arguments quoted, $(...) for backquotes)",
    )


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
