"""Keeps a timer's signal from failing a call that waits for the supervisor.

Before Linux 7.4, a signal ends that wait with EINTR unless its handler has SA_RESTART, and no
program expects that of `stat` or `mkdir`. So a process that sets a timer is traced, and where a
signal has ended such a call, the kernel is told to make it again after the handler. Only x86-64
lets a tracer do that.
"""

from __future__ import annotations

import contextlib
import os
import stat

from ringfence.guest import process_list
from ringfence.guest.signals import signal
from ringfence.guest.supervisor import rewrite
from ringfence.guest.supervisor.call import Call, Later, signed
from ringfence.guest.supervisor.finder import CWD, Finder
from ringfence.linux import ptrace
from ringfence.linux.notify import CONTINUE

_RESULT, _NUMBER, _ARGUMENTS = 10, 15, (14, 13)  # rax, orig_rax, rdi and rsi
_EVENT_STOP = 128
_NO_CALL = (1 << 64) - 1
_MOST_STALLS = 16
# These may wait without a supervisor too, and a signal has to end that.
_MAY_WAIT = ("connect", "sendto", "sendmsg", "sendmmsg", "fcntl")
_OPENS = ("open", "openat", "creat")


class Restarter:
    def __init__(self, names: dict[int, str], finder: Finder) -> None:
        """`names` are those of the supervised calls, by number."""
        self._names, self._finder = names, finder
        self._wanted: set[int] = set()  # the threads that a debugger waits for
        self._stalls: dict[int, tuple[bytes, int]] = {}  # registers, and how often in a row

    def follow(self, call: Call) -> int:
        """Trace each thread of a process that sets a timer. A child inherits no timer."""
        process_list.tracer = self.attend
        threads = [call.thread]
        while sum(ptrace.request(ptrace.SEIZE, each, ptrace.FOLLOW_THREADS) for each in threads):
            threads = [int(name) for name in process_list.threads(call.thread)]
        return CONTINUE

    def give_way(self, call: Call, kind: int, target: int) -> int:
        """Let go of a thread that a debugger or a sanitizer asks for, since it has one tracer."""
        thread = call.thread if kind == ptrace.TRACE_ME else signed(target)
        if not ptrace.request(ptrace.INTERRUPT, thread):
            return CONTINUE
        self._wanted.add(thread)
        if thread == call.thread:  # It can't stop until this call is over.
            return -ptrace.RESTART
        raise Later

    def attend(self, event: os.waitid_result) -> bool:
        """Take what `waitid` has shown, unless it is the end of one of the guest's own children."""
        thread = event.si_pid
        lets_go, stall = thread in self._wanted, self._stalls.pop(thread, (b"", 0))
        self._wanted.discard(thread)
        if event.si_code != os.CLD_TRAPPED:
            rewrite.rewritten.pop(thread, None)
            if _is_own_child(thread):
                return False
            os.waitpid(thread, ptrace.ANY_THREAD)  # Only now does its parent learn of its end.
            return True
        kind, number = divmod(event.si_status, 256)
        if not kind:  # It is about to get the signal `number`.
            with contextlib.suppress(OSError), ptrace.registers(thread) as registers:
                # The handler's frame would overwrite the arguments that we left on the stack.
                for place, (ours, own) in rewrite.rewritten.pop(thread, {}).items():
                    if registers[place] == ours:
                        registers[place] = own
                if registers[_NUMBER] == _NO_CALL:
                    lets_go |= self._has_stalled(thread, bytes(registers), *stall)
                elif self._was_waiting_for_us(thread, registers[:]):
                    registers[_RESULT] = -ptrace.RESTART
        if lets_go:
            rewrite.rewritten.pop(thread, None)
            ptrace.request(ptrace.DETACH, thread, 0 if kind else number)
        elif kind == _EVENT_STOP and number != signal.SIGTRAP:
            ptrace.request(ptrace.LISTEN, thread)  # It stays stopped until SIGCONT.
        else:
            ptrace.request(ptrace.CONTINUE, thread, 0 if kind else number)
        return True

    def _has_stalled(self, thread: int, registers: bytes, before: bytes, count: int) -> bool:
        """Whether its timer is quicker than we are, so that it runs nothing but the handler."""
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
        call, finder = _Stopped(-1, (0, thread, 0)), self._finder
        try:
            found = finder.find(call, finder.spot(call, folder, call.text(address)), True)
            return stat.S_ISFIFO(os.fstat(found.fd).st_mode)
        except (OSError, OverflowError, ValueError):
            return False
        finally:
            call.release()


class _Stopped(Call):
    def confirm(self) -> None:
        """A traced thread keeps its id until we have waited for it."""


def _is_own_child(thread: int) -> bool:
    status = process_list.read(f"/proc/{thread}/status")
    return b"\nTgid:\t%d\n" % thread in status and b"\nPPid:\t%d\n" % os.getpid() in status
