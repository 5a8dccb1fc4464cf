"""Keeps a `native` sandbox from the host's unix sockets, where Landlock is older than ABI 9.

A program names a socket in `connect`, or in each datagram that it sends. Another thread could
change the address, or the descriptor's socket, after a check. So the supervisor fetches the socket
with `pidfd_getfd` and makes the call itself, unless a lone thread uses a socket that takes no path.
"""

from __future__ import annotations

import _socket as socket
import contextlib
import ctypes
import errno
import os
import stat
import struct

from ringfence.guest.signals import signal
from ringfence.guest.supervisor import socket_calls
from ringfence.guest.supervisor.call import Call, RetryLater, failure, signed
from ringfence.guest.supervisor.dispatch import Handler
from ringfence.guest.supervisor.paths import CWD
from ringfence.guest.supervisor.resolution import PathResolver
from ringfence.guest.supervisor.sockets import UnixSockets, read_address
from ringfence.linux import calls
from ringfence.linux.calls import check, libc
from ringfence.linux.notify import CONTINUE

MAX_DATAGRAM = 1 << 22
_STREAM_PIECE = 1 << 18
_MOST_BUFFERS, _MOST_CONTROL, _MOST_DESCRIPTORS, _MOST_SENT = 1024, 1 << 16, 253, 0x7FFFF000
_PIDFD_GETFD, _ZERO_COPY = 438, 0x4000000
_UNIX = struct.pack("=H", socket.AF_UNIX)
_HEADER = struct.Struct("QI4x4Q8x")  # msghdr: the name, the buffers and the control data
_CONTROL = struct.Struct("Qii")  # cmsghdr

Spans = list[tuple[int, int]]  # addresses and sizes in the caller


class SocketAddresses:
    def __init__(self, resolver: PathResolver, local: UnixSockets) -> None:
        self._resolver, self._local = resolver, local
        self._has_shared_descriptors = False

    def handlers(self) -> dict[str, Handler]:
        return {
            "clone": lambda d, c, a: self.share_descriptors(),
            "bind": lambda d, c, a: self.bind(c, *a[:3]),
            "connect": lambda d, c, a: self.connect(c, *a[:3]),
            "sendto": lambda d, c, a: self.send_to(c, *a),
            "sendmsg": lambda d, c, a: self.send_message(c, *a[:3]),
            "sendmmsg": lambda d, c, a: self.send_messages(c, *a[:4]),
        }

    def share_descriptors(self) -> int:
        """A `clone` is about to give two processes one table of descriptors."""
        self._has_shared_descriptors = True
        return CONTINUE

    def bind(self, call: Call, number: int, address: int, size: int) -> int:
        """Record the sandbox's own sockets in the host's folders. A race here gains nothing."""
        name = read_address(call, address, size)
        if not (path := _path(name)):
            return CONTINUE
        resolver = self._resolver
        if resolver.ownership.is_private(
            resolver.entry(call, resolver.resolve(call, CWD, path, False)).real
        ):
            return CONTINUE
        self._local.bind(call, _Caller(call).fetch(number), 0, name)
        return 0

    def connect(self, call: Call, number: int, address: int, size: int) -> int:
        is_alone, fd = self._is_alone(call), _Caller(call).fetch(number)
        is_unix = socket_calls.option(fd, socket.SO_DOMAIN) == socket.AF_UNIX
        if is_alone and not is_unix:
            return CONTINUE
        name = read_address(call, address, size)
        problem = socket_calls.connect(fd, self._checked(call, name) if is_unix else name)
        waiting = (errno.EAGAIN,) if is_unix else (errno.EINPROGRESS, errno.EALREADY)
        if problem in waiting and os.get_blocking(fd):
            raise RetryLater
        return -problem

    def send_to(self, call: Call, number: int, *arguments: int) -> int:
        data, length, flags, address, size = arguments
        if (fd := self._at_risk(call, number)) is None:
            return CONTINUE
        name = read_address(call, address, size) if signed(size) else b""
        return self._send(call, fd, name, [(data, length)], b"", signed(flags))

    def send_message(self, call: Call, number: int, header: int, flags: int) -> int:
        if (fd := self._at_risk(call, number)) is None:
            return CONTINUE
        return self._send(call, fd, *_read_message(call, header), signed(flags))

    def send_messages(self, call: Call, number: int, header: int, count: int, flags: int) -> int:
        """sendmmsg may send fewer messages than it is given, so this sends one."""
        if not count & 0xFFFFFFFF or (fd := self._at_risk(call, number)) is None:
            return CONTINUE
        sent = self._send(call, fd, *_read_message(call, header), signed(flags))
        call.write(header + _HEADER.size, struct.pack("I", sent))
        return 1

    def _is_alone(self, call: Call) -> bool:
        """Whether nothing can replace a descriptor of the caller's while it waits."""
        threads = os.stat(b"/proc/%d/task" % call.thread).st_nlink - 2
        return threads == 1 and not self._has_shared_descriptors

    def _at_risk(self, call: Call, number: int) -> int | None:
        """The socket, unless the kernel can be left to send."""
        is_alone, fd = self._is_alone(call), _Caller(call).fetch(number)
        return None if is_alone and not (call.progress or _takes_paths(fd)) else fd

    def _checked(self, call: Call, name: bytes) -> bytes:
        """An address that can only lead to the file that was judged."""
        if not (path := _path(name)):
            return name
        resolver = self._resolver
        found = resolver.find(call, resolver.resolve(call, CWD, path), True)
        if stat.S_ISSOCK(os.fstat(found.fd).st_mode) and not resolver.ownership.allows(found):
            call.note = b"r" + found.real
            raise failure(errno.EACCES)
        return _UNIX + found.fd_path

    def _send(
        self, call: Call, fd: int, name: bytes, spans: Spans, control: bytes, flags: int
    ) -> int:
        is_stream = socket_calls.option(fd, socket.SO_TYPE) == socket.SOCK_STREAM
        total = min(sum(size for _, size in spans), _MOST_SENT)
        if flags & _ZERO_COPY or (total > MAX_DATAGRAM and not is_stream):
            raise failure(errno.ENOBUFS if flags & _ZERO_COPY else errno.EMSGSIZE)
        name = self._checked(call, name) if _takes_paths(fd) else name
        control = b"" if call.progress else _translated(call, control)
        waits = os.get_blocking(fd) and not flags & socket.MSG_DONTWAIT
        data = _gather(call, spans, call.progress, _STREAM_PIECE if is_stream else total)
        call.confirm()
        try:
            call.progress += _send_now(fd, name, data, control, flags)
        except BlockingIOError:
            if not waits:
                raise
        except OSError as error:
            if call.progress:
                return call.progress
            if error.errno == errno.EPIPE and is_stream and not flags & socket.MSG_NOSIGNAL:
                with contextlib.suppress(OSError):
                    os.kill(call.thread, signal.SIGPIPE)
            raise
        else:
            if not waits or call.progress >= total:
                return call.progress
        raise RetryLater


class _Caller:
    """Fetches copies of a caller's descriptors, which are closed when the call is dealt with."""

    def __init__(self, call: Call) -> None:
        self._call = call
        try:
            self._process = call.hold(calls.pidfd_open(call.thread))
        except OSError:  # It isn't its process's first thread.
            self._process = call.hold(calls.pidfd_open(int(call.status(b"Tgid")[0])))
        call.confirm()

    def fetch(self, number: int) -> int:
        fd = libc.syscall(_PIDFD_GETFD, self._process, signed(number), 0)
        return self._call.hold(check(fd, "pidfd_getfd"))


def _path(name: bytes) -> bytes:
    """Empty for an abstract address, which the network namespace holds, and for other families."""
    return name[2:].partition(b"\0")[0] if name.startswith(_UNIX) else b""


def _takes_paths(fd: int) -> bool:
    is_unix = socket_calls.option(fd, socket.SO_DOMAIN) == socket.AF_UNIX
    return is_unix and socket_calls.option(fd, socket.SO_TYPE) == socket.SOCK_DGRAM


def _read_message(call: Call, header: int) -> tuple[bytes, Spans, bytes]:
    name, size, buffers, count, control, length = _HEADER.unpack(call.read(header, _HEADER.size))
    if count > _MOST_BUFFERS or length > _MOST_CONTROL:
        raise failure(errno.EMSGSIZE if count > _MOST_BUFFERS else errno.ENOBUFS)
    return (
        read_address(call, name, size) if name and size else b"",
        list(struct.iter_unpack("QQ", call.read(buffers, 16 * count))),
        call.read(control, length),
    )


def _gather(call: Call, spans: Spans, skipped: int, most: int) -> bytes:
    pieces = []
    for address, size in spans:
        if (wanted := min(size - skipped, most)) > 0:
            pieces.append(call.read(address + skipped, wanted))
            most -= wanted
        skipped = max(0, skipped - size)
    return b"".join(pieces)


def _translated(call: Call, control: bytes) -> bytes:
    """Control data built anew, so that no number in it can name a descriptor of ours."""
    built, at, room = [], 0, _MOST_DESCRIPTORS
    while at + _CONTROL.size <= len(control):
        length, level, kind = _CONTROL.unpack_from(control, at)
        if not _CONTROL.size <= length <= len(control) - at:
            raise failure(errno.EINVAL)
        body = control[at + _CONTROL.size : at + length]
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            count, caller = len(body) // 4, _Caller(call)
            if not count or (room := room - count) < 0:
                raise failure(errno.EINVAL)
            ours = [caller.fetch(number) for number in struct.unpack_from(f"{count}i", body)]
            body = struct.pack(f"{count}i", *ours)
        elif (level, kind) == (socket.SOL_SOCKET, socket.SCM_CREDENTIALS):
            body = struct.pack("i", os.getpid()) + body[4:]  # The kernel takes no other.
        built += [
            _CONTROL.pack(_CONTROL.size + len(body), level, kind),
            body,
            bytes(-len(body) % 8),
        ]
        at += length + -length % 8
    return b"".join(built)


def _send_now(fd: int, name: bytes, data: bytes, control: bytes, flags: int) -> int:
    def span(content: bytes) -> tuple[int, int]:
        return (ctypes.cast(content, ctypes.c_void_p).value or 0) * bool(content), len(content)  # type: ignore[arg-type]

    buffers = struct.pack("QQ", *span(data))
    header = _HEADER.pack(*span(name), span(buffers)[0], 1, *span(control))
    flags |= socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
    return check(libc.sendmsg(fd, header, flags), "sendmsg")
