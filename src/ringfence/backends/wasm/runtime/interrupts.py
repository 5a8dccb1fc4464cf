"""SIGINT for a Python that has no signals.

A signal handler in CPython only sets three flags, which the interpreter looks at between
instructions. We set the same three in its linear memory, so a cell pays nothing for being
interruptible. They are found by the values around them, before any of the user's code has run.
"""

import re
import struct
from dataclasses import dataclass

_SIGNALS_PENDING = 2  # a bit of the eval breaker
_STATE_WORDS = 12
_LOWEST_ADDRESS = 1 << 16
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
    # A thread's state starts with its two neighbours (none here), its interpreter and the eval
    # breaker. A few small numbers on come what is left of the recursion limit, and the limit.
    for found in re.finditer(re.escape(struct.pack("<I", limit)), memory):
        start = max(0, found.start() - 4 * _STATE_WORDS)
        *words, remaining = struct.unpack_from(f"<{_STATE_WORDS}I", memory, start)
        pointers = [n for n, word in enumerate(words) if word >= _LOWEST_ADDRESS]
        if pointers and 0 < limit - remaining < 100:
            interpreter = pointers[-1]
            if words[interpreter - 2 : interpreter] == [0, 0]:
                return Flags(table + entry, any_signal, start + 4 * (interpreter + 1))
    return None
