"""Has a caller make its call again with another path. Landlock judges that like any other."""

from __future__ import annotations

import errno
import os
import struct
import time
from typing import Callable  # noqa: UP035

from ringfence.guest import process_list
from ringfence.guest.supervisor.call import ANSWERED, Call
from ringfence.linux import notify, ptrace

_RED_ZONE = 128
_MOST_ARGUMENTS = 10_000  # They have to fit in what the stack has to spare.
_MOST_PUSHED = 8 * _MOST_ARGUMENTS + 4096
# The places of the stack pointer and of the first two arguments among the registers.
_REGISTERS = {"x86_64": (19, (14, 13)), "aarch64": (31, (0, 1))}
_STOPPING_TIME = 1  # second

rewritten: dict[int, dict[int, tuple[int, int]]] = {}
"""For a thread that `restarting` traces: by register, the value that we put there and its own."""


def repeat(call: Call, place: int, path: bytes) -> int:
    """With `path` as its argument number `place`."""
    if _again(call, lambda stack: {place: stack.push(path + b"\0")}):
        return ANSWERED
    return _overwrite(call, place, path)


def interpret(call: Call, words: list[bytes]) -> int:
    """Turn the exec of a script into that of `words`, with the arguments that the kernel gives."""
    script, old = call.arguments[:2]
    others: list[int] = []
    while old and (pointer := struct.unpack("Q", call.read(old + 8 * len(others), 8))[0]):
        if len(others) >= _MOST_ARGUMENTS:
            return -errno.E2BIG
        others.append(pointer)

    def arguments(stack: _Stack) -> dict[int, int]:
        new = [*(stack.push(word + b"\0") for word in words), script, *others[1:], 0]
        return {0: new[0], 1: stack.push(struct.pack(f"{len(new)}Q", *new))}

    return ANSWERED if _again(call, arguments) else -errno.EACCES


class _Stack:
    """The unused part of a stopped thread's stack."""

    def __init__(self, thread: int, top: int) -> None:
        self._thread, self._top = thread, top & ~7

    def push(self, data: bytes) -> int:
        data += bytes(-len(data) % 8)
        self._top -= len(data)
        for n, (word,) in enumerate(struct.iter_unpack("Q", data)):
            ptrace.request(ptrace.POKE, self._thread, word, self._top + 8 * n)
        return self._top


def _again(call: Call, arguments: Callable[[_Stack], dict[int, int]]) -> bool:
    """Restart the call with some of its first two arguments replaced, unless a debugger has it."""
    thread = call.thread
    call.confirm()
    is_seized = ptrace.request(ptrace.SEIZE, thread)  # If not, `restarting` may have it already.
    if not ptrace.request(ptrace.INTERRUPT, thread):
        return False
    try:
        notify.answer(call.listener, call.ticket, -ptrace.RESTART)
    finally:
        stop = _wait(thread, is_seized)
    if not stop:  # It will make its call again as it was, if it lives.
        return True
    try:
        stack, places = _REGISTERS[os.uname().machine]
        with ptrace.registers(thread) as registers:
            top = registers[stack] - _RED_ZONE
            if top - _MOST_PUSHED < call.arguments[1] < top:  # `interpret` has put those there.
                top = call.arguments[1]
            changes = {} if is_seized else rewritten.setdefault(thread, {})
            for place, value in arguments(_Stack(thread, top)).items():
                now = registers[at := places[place]]
                ours, own = changes.get(at, (None, now))
                registers[at], changes[at] = value, (value, own if now == ours else now)
    finally:
        if is_seized:
            ptrace.request(ptrace.DETACH, thread, stop.si_status if stop.si_status < 256 else 0)
    return True


def _wait(thread: int, is_only_tracee: bool) -> os.waitid_result | None:
    """Until it stops. If it has died instead, it is left for the guest to reap."""
    flags = os.WEXITED | os.WSTOPPED | os.WNOWAIT | ptrace.ANY_THREAD
    if is_only_tracee:
        return os.waitid(os.P_PID, thread, flags)
    deadline = time.monotonic() + _STOPPING_TIME
    while not (stop := os.waitid(os.P_PID, thread, flags | os.WNOHANG)):
        if time.monotonic() > deadline:
            break
        process_list.reap_threads(
            thread
        )  # The end of a process shows only after that of its threads.
        os.sched_yield()
    return stop


def _overwrite(call: Call, place: int, path: bytes) -> int:
    """For a traced caller: put a relative path in place of its own, if that is no longer."""
    address, short = call.arguments[place], os.path.relpath(path, os.readlink(call.link(-100)))
    given = call.text(address)
    if not given.startswith(b"/") or len(short) > len(given):
        return -errno.EACCES
    call.write(address, short + b"\0")
    return notify.CONTINUE
