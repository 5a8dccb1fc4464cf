"""seccomp's user notification: a filter hands a call to another process, which answers it."""

from __future__ import annotations

import _socket
import contextlib
import os
import struct
from fcntl import ioctl

from ringfence.linux import passing, privilege

CONTINUE = -(1 << 20)
"""The answer that lets the kernel make the call, with whatever its arguments have become."""

ENROLLING = 0x884  # MSG_CONFIRM, MSG_EOR and MSG_DONTROUTE, which a unix socket ignores
"""The flags of the `sendmsg` that delivers a listener, and so can't wait for its answer."""

_RECEIVE, _ANSWER, _IS_VALID = 0xC0502100, 0xC0182101, 0x40082102
_ADD_DESCRIPTOR, _SET_FLAGS = 0x40182103, 0x40082104
_IN_PLACE, _AND_ANSWER = 1, 2
_SAME_CPU = 1
_BLANK = bytes(80)
_unpack_notice = struct.Struct("QI4xi12x6Q").unpack
_pack_answer = struct.Struct("QqiI").pack


def mailbox() -> tuple[int, int]:
    """A socket pair for seccomp listeners: the guest's end to collect, and the jobs' to send."""
    inbox, outbox = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    return inbox.detach(), outbox.detach()


def enrol(program: bytes, outbox: int, label: bytes = b"l") -> None:
    """In a job: install a filter, send its listener to the guest, and close `outbox`."""
    sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM, 0, outbox)
    listener = privilege.filter_calls_with_listener(program)
    # Not `send_fds`: the filter lets a sendmsg through only with exactly these flags.
    sender.sendmsg([label], passing.rights([listener]), ENROLLING)
    sender.close()
    os.close(listener)


def collect(inbox: int) -> tuple[bytes, list[int]]:
    receiver = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM, 0, inbox)
    try:
        label, listeners, _ = passing.receive_fds(receiver, 1, 1)
    finally:
        receiver.detach()
    for listener in listeners:
        # From Linux 6.6 the two sides can alternate on one CPU, which is several times quicker.
        with contextlib.suppress(OSError):
            ioctl(listener, _SET_FLAGS, _SAME_CPU)
    return label, listeners


def receive(listener: int) -> tuple[int, ...]:
    """A ticket, the caller's thread id, the call's number and its six arguments."""
    return _unpack_notice(ioctl(listener, _RECEIVE, _BLANK))


def answer(listener: int, ticket: int, result: int) -> None:
    """`result` is the call's value, a negated errno, or CONTINUE."""
    if result == CONTINUE:
        ioctl(listener, _ANSWER, _pack_answer(ticket, 0, 0, 1))
    else:
        ioctl(listener, _ANSWER, _pack_answer(ticket, max(result, 0), min(result, 0), 0))


def answer_with(listener: int, ticket: int, fd: int, flags: int) -> None:
    """Have the call return a copy of `fd`, closed on exec if `flags` say so."""
    ioctl(listener, _ADD_DESCRIPTOR, bytearray(_addition(ticket, _AND_ANSWER, fd, flags)))


def give(listener: int, ticket: int, fd: int, flags: int) -> int:
    """Put a copy of `fd` in the caller, which goes on waiting, and return its number there."""
    return int(ioctl(listener, _ADD_DESCRIPTOR, bytearray(_addition(ticket, 0, fd, flags))))


def replace(listener: int, ticket: int, fd: int, number: int, flags: int) -> None:
    """Put a copy of `fd` in place of the caller's descriptor `number`."""
    ioctl(listener, _ADD_DESCRIPTOR, bytearray(_addition(ticket, _IN_PLACE, fd, flags, number)))


def _addition(ticket: int, how: int, fd: int, flags: int, number: int = 0) -> bytes:
    return struct.pack("Q4I", ticket, how, fd, number, flags & os.O_CLOEXEC)


def require_waiting(listener: int, ticket: int) -> None:
    """Raise if the caller is gone, since its id may then be another process's."""
    ioctl(listener, _IS_VALID, struct.pack("Q", ticket))
