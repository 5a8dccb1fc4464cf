"""The supervisor's two uses of ptrace, both of which make a caller repeat its system call.

`repeat` and `interpret` replace the path of a call that only the caller can make, such as chdir
or exec. Landlock checks the new path like any other. `Restarter` repeats a call that a timer's
signal has interrupted.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
import time
from typing import Callable  # noqa: UP035

from ringfence.guest import process_list
from ringfence.guest.signals import signal
from ringfence.guest.supervisor.call import ANSWERED, Call, RetryLater, signed
from ringfence.guest.supervisor.paths import CWD
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.linux import notify, proc, ptrace
from ringfence.linux.notify import CONTINUE

_RED_ZONE = 128
_MOST_ARGUMENTS = 10_000  # They have to fit in what the stack has to spare.
_MOST_PUSHED = 8 * _MOST_ARGUMENTS + 4096
# The places of the stack pointer and of the first two arguments among the registers.
_REGISTERS = {"x86_64": (19, (14, 13)), "aarch64": (31, (0, 1))}
_STOPPING_TIME = 1  # second

rewritten: dict[int, dict[int, tuple[int, int]]] = {}
"""For a thread that `Restarter` traces: by register, the value put there and the thread's own."""

_RESULT, _NUMBER, _ARGUMENTS = 10, 15, (14, 13)  # rax, orig_rax, rdi and rsi
_EVENT_STOP = 128
_NO_CALL = (1 << 64) - 1
_MOST_STALLS = 16
# These may wait without a supervisor too, and a signal has to end that.
_MAY_WAIT = ("connect", "sendto", "sendmsg", "sendmmsg", "fcntl")
_OPENS = ("open", "openat", "creat")


def repeat(call: Call, place: int, path: bytes) -> int:
    """Have the caller repeat its call with `path` as argument number `place`."""
    if _restart_with(call, lambda stack: {place: stack.push(path + b"\0")}):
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

    return ANSWERED if _restart_with(call, arguments) else -errno.EACCES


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


def _restart_with(call: Call, arguments: Callable[[_Stack], dict[int, int]]) -> bool:
    """Restart the call with some of its first two arguments replaced, unless a debugger has it."""
    thread = call.thread
    call.confirm()
    is_seized = ptrace.request(ptrace.SEIZE, thread)  # If not, `Restarter` may have it already.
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
                at = places[place]
                now = registers[at]
                ours, own = changes.get(at, (None, now))
                registers[at], changes[at] = value, (value, own if now == ours else now)
    finally:
        if is_seized:
            ptrace.request(ptrace.DETACH, thread, stop.si_status if stop.si_status < 256 else 0)
    return True


def _wait(thread: int, is_only_tracee: bool) -> os.waitid_result | None:
    """Wait until `thread` stops. If it has died instead, it is left for the guest to reap."""
    flags = os.WEXITED | os.WSTOPPED | os.WNOWAIT | ptrace.ANY_THREAD
    if is_only_tracee:
        return os.waitid(os.P_PID, thread, flags)
    deadline = time.monotonic() + _STOPPING_TIME
    while not (stop := os.waitid(os.P_PID, thread, flags | os.WNOHANG)):
        if time.monotonic() > deadline:
            break
        # The end of a process shows only after that of its threads.
        process_list.reap_threads(thread)
        os.sched_yield()
    return stop


def _overwrite(call: Call, place: int, path: bytes) -> int:
    """For a traced caller: put a relative path in place of its own, if that is no longer."""
    address, short = call.arguments[place], os.path.relpath(path, os.readlink(call.link(CWD)))
    given = call.text(address)
    if not given.startswith(b"/") or len(short) > len(given):
        return -errno.EACCES
    call.write(address, short + b"\0")
    return notify.CONTINUE


class Restarter:
    """Keeps a timer's signal from failing a call that waits for the supervisor.

    Before Linux 7.4, a signal ends that wait with EINTR unless its handler has SA_RESTART, and
    no program expects that of `stat` or `mkdir`. So a process that sets a timer is traced, and
    where a signal has ended such a call, the kernel is told to make it again after the handler.
    Only x86-64 lets a tracer do that.
    """

    def __init__(self, names: dict[int, str], resolver: PathResolver) -> None:
        """`names` are those of the supervised calls, by number."""
        self._names, self._resolver = names, resolver
        self._wanted: set[int] = set()  # the threads that a debugger waits for
        self._stalls: dict[int, tuple[bytes, int]] = {}  # registers, and how often in a row

    def follow(self, call: Call) -> int:
        """Trace each thread of a process that sets a timer. A child inherits no timer."""
        process_list.tracer = self.take_event
        threads = [call.thread]
        while sum(ptrace.request(ptrace.SEIZE, each, ptrace.FOLLOW_THREADS) for each in threads):
            threads = proc.threads(call.thread)
        return CONTINUE

    def release_to_debugger(self, call: Call, kind: int, target: int) -> int:
        """Let go of a thread that a debugger or a sanitizer asks for, since it has one tracer."""
        thread = call.thread if kind == ptrace.TRACE_ME else signed(target)
        if not ptrace.request(ptrace.INTERRUPT, thread):
            return CONTINUE
        self._wanted.add(thread)
        if thread == call.thread:  # It can't stop until this call is over.
            return -ptrace.RESTART
        raise RetryLater

    def take_event(self, event: os.waitid_result) -> bool:
        """Handle an event from `waitid`. False if it is the end of one of the guest's children."""
        thread = event.si_pid
        lets_go, stall = thread in self._wanted, self._stalls.pop(thread, (b"", 0))
        self._wanted.discard(thread)
        if event.si_code != os.CLD_TRAPPED:
            rewritten.pop(thread, None)
            if _is_own_child(thread):
                return False
            os.waitpid(thread, ptrace.ANY_THREAD)  # Only now does its parent learn of its end.
            return True
        kind, number = divmod(event.si_status, 256)
        if not kind:  # It is about to get the signal `number`.
            with contextlib.suppress(OSError), ptrace.registers(thread) as registers:
                # The handler's frame would overwrite the arguments that we left on the stack.
                for place, (ours, own) in rewritten.pop(thread, {}).items():
                    if registers[place] == ours:
                        registers[place] = own
                if registers[_NUMBER] == _NO_CALL:
                    lets_go |= self._has_stalled(thread, bytes(registers), *stall)
                elif self._was_waiting_for_us(thread, registers[:]):
                    registers[_RESULT] = -ptrace.RESTART
        if lets_go:
            rewritten.pop(thread, None)
            ptrace.request(ptrace.DETACH, thread, 0 if kind else number)
        elif kind == _EVENT_STOP and number != signal.SIGTRAP:
            ptrace.request(ptrace.LISTEN, thread)  # It stays stopped until SIGCONT.
        else:
            ptrace.request(ptrace.CONTINUE, thread, 0 if kind else number)
        return True

    def _has_stalled(self, thread: int, registers: bytes, before: bytes, count: int) -> bool:
        """Whether the thread's timer outruns the tracing, so that only its handler ever runs."""
        count = count + 1 if registers == before else 0
        if count < _MOST_STALLS:
            self._stalls[thread] = registers, count
        return count >= _MOST_STALLS

    def _was_waiting_for_us(self, thread: int, registers: list[int]) -> bool:
        name = self._names.get(registers[_NUMBER])
        if not name or signed(registers[_RESULT]) != -ptrace.RESTART_IF_ASKED:
            return False
        first, second = (registers[place] for place in _ARGUMENTS)
        path = (first, second) if name == "openat" else (CWD, first)
        return name not in _MAY_WAIT and not (name in _OPENS and self._is_fifo(thread, *path))

    def _is_fifo(self, thread: int, folder: int, address: int) -> bool:
        call, resolver = _Stopped(-1, (0, thread, 0)), self._resolver
        try:
            found = resolver.find(call, resolver.resolve(call, folder, call.text(address)), True)
            return stat.S_ISFIFO(os.fstat(found.fd).st_mode)
        except (OSError, OverflowError, ValueError):
            return False
        finally:
            call.release()


class _Stopped(Call):
    def confirm(self) -> None:
        """A traced thread keeps its id until we have waited for it."""


def _is_own_child(thread: int) -> bool:
    status = proc.read(f"{thread}/status")
    ids = proc.field(status, b"Tgid"), proc.field(status, b"PPid")
    return ids == (b"%d" % thread, b"%d" % os.getpid())
