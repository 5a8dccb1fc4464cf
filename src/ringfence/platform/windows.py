"""Windows versions of waiting, connecting, opening and measuring, selected by `portable`."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import select
import selectors
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

_MOST_SOCKETS = 512  # in one call of `select`
_LOOK_AGAIN = 0.002
_MOST_HANDLES = 1 << 20
_HANDLES_AT_ONCE = 256


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """A TCP connection on loopback, checked because any local program could connect first."""
    one, other = socket.socketpair()
    try:
        if (one.getsockname(), one.getpeername()) != (other.getpeername(), other.getsockname()):
            raise ConnectionError("another program took a private connection's place")
        for end in (one, other):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except BaseException:
        one.close()
        other.close()
        raise
    return one, other


class Selector(selectors.SelectSelector):
    """As with epoll, another thread may change what is watched during a wait, and close it."""

    def __init__(self) -> None:
        super().__init__()
        self._alarm, self._button = socket_pair()
        self._button.setblocking(False)
        self._is_waiting = False

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = super().register(fileobj, events, data)
        self._look_again()
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        key = super().unregister(fileobj)
        self._look_again()
        return key

    def _look_again(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self._button.send(b"!")

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._is_waiting = True
        keys: dict[int, selectors.SelectorKey] = self._fd_to_key.copy()  # type: ignore[attr-defined]
        alarm, ready = self._alarm.fileno(), dict[int, int]()
        every = [alarm, *keys]
        wait = 0 if len(every) > _MOST_SOCKETS else timeout
        for start in range(0, len(every), _MOST_SOCKETS):
            some = every[start : start + _MOST_SOCKETS]
            readers = [fd for fd in some if fd == alarm or keys[fd].events & selectors.EVENT_READ]
            writers = [fd for fd in some if fd != alarm and keys[fd].events & selectors.EVENT_WRITE]
            try:
                readers, writers, _ = select.select(readers, writers, [], wait)
            except OSError:  # One was closed since the copy was made.
                wait = 0
                continue
            ready |= dict.fromkeys(readers, selectors.EVENT_READ)
            ready |= {fd: ready.get(fd, 0) | selectors.EVENT_WRITE for fd in writers}
        self._is_waiting = False
        if ready.pop(alarm, 0):
            self._alarm.recv(4096)
        elif not ready and wait != timeout:
            time.sleep(_LOOK_AGAIN)
        return [(keys[fd], events) for fd, events in ready.items()]


def open_unfollowed(path: str) -> int:
    """Open a file for reading, and fail if it is a link. Windows has no flag for that, so this
    checks afterwards.
    """
    fd = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        if not os.path.samestat(os.fstat(fd), os.lstat(path)):
            raise OSError(errno.ELOOP, "It is a link", path)
    except BaseException:
        os.close(fd)
        raise
    return fd


if sys.platform == "win32":

    @functools.cache
    def kernel32() -> Any:
        """A private handle on kernel32, so that these argument types affect no other code."""
        import ctypes

        library = ctypes.WinDLL("kernel32", use_last_error=True)
        library.CreateFileW.restype = library.OpenProcess.restype = ctypes.c_void_p
        return library

    def nameless_files(pid: int) -> Iterator[os.stat_result]:
        """The deleted files that a process of ours holds open, which still take space."""
        import msvcrt

        on_disk = 1
        for handle in _copied_handles(pid):
            if kernel32().GetFileType(handle) != on_disk:
                kernel32().CloseHandle(handle)
                continue
            fd = msvcrt.open_osfhandle(handle.value, os.O_NOINHERIT)
            try:
                with contextlib.suppress(OSError):
                    if not (found := os.fstat(fd)).st_nlink:
                        yield found
            finally:
                os.close(fd)

    def _copied_handles(pid: int) -> Iterator[Any]:
        """Copies of a process's handles. Handles are multiples of four, so each is tried until all
        are found.
        """
        from ctypes import byref, c_uint32, c_void_p, get_last_error

        calls, copying_and_counting, same_access, no_such_handle = kernel32(), 0x1040, 2, 6
        if not (process := c_void_p(calls.OpenProcess(copying_and_counting, False, pid))):
            return
        seen, count, ours = 0, c_uint32(), c_void_p(-1)
        try:
            for index in range(1, _MOST_HANDLES):
                theirs, copy = c_void_p(4 * index), c_void_p()
                if calls.DuplicateHandle(process, theirs, ours, byref(copy), 0, False, same_access):
                    seen += 1
                    yield copy
                else:
                    seen += get_last_error() != no_such_handle
                if not index % _HANDLES_AT_ONCE and (
                    not calls.GetProcessHandleCount(process, byref(count)) or seen >= count.value
                ):
                    break
        finally:
            calls.CloseHandle(process)
