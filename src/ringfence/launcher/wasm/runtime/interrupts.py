"""SIGINT for a Python that has no signals.

A signal handler in CPython only sets three flags, which the interpreter looks at between
instructions. We set the same three in its linear memory, so a cell pays nothing for being
interruptible. They are found by the values around them, before any of the user's code has run.
"""

import re
import struct
from dataclasses import dataclass

_SIGNALS_PENDING = 2  # a bit of the eval breaker
_BREAKER_TO_LIMIT = 20  # bytes from `eval_breaker` to `py_recursion_limit` in a thread's state
_HANDLER_TABLE = 1024  # bytes; it is no longer, and ends just before `is_tripped`


@dataclass(frozen=True)
class Flags:
    this_signal: int
    any_signal: int
    breaker: int

    def trip(self, memory: memoryview) -> None:
        memory[self.this_signal] = memory[self.any_signal] = 1
        memory[self.breaker] |= _SIGNALS_PENDING


def locate(memory: memoryview, default: int, ignore: int, handler: int, limit: int) -> Flags | None:
    """None for a CPython that is laid out otherwise; an interrupt then ends the interpreter."""
    # `is_tripped` comes just before the addresses of SIG_DFL and SIG_IGN.
    for pair in re.finditer(re.escape(struct.pack("<II", default, ignore)), memory):
        any_signal = pair.start() - 4
        table = max(0, any_signal - _HANDLER_TABLE)
        entry = bytes(memory[table:any_signal]).find(struct.pack("<II", 0, handler))
        if entry >= 0 and not any(memory[any_signal : pair.start()]):
            break
    else:
        return None
    for found in re.finditer(re.escape(struct.pack("<I", limit)), memory):
        breaker = found.start() - _BREAKER_TO_LIMIT
        if breaker < 12:
            continue
        # The only thread has no neighbours in its list, and has used a little of the limit.
        before, after, interpreter = struct.unpack_from("<III", memory, breaker - 12)
        (remaining,) = struct.unpack_from("<I", memory, found.start() - 4)
        if not before and not after and interpreter and 0 < limit - remaining < 100:
            return Flags(table + entry, any_signal, breaker)
    return None
