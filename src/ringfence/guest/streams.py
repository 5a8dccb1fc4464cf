"""The guest's end of a job's input and output."""

from __future__ import annotations

import _socket
import contextlib
import errno
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringfence.guest import wire
from ringfence.platform import CAN_RESIZE_PIPES, HAS_TERMIOS

if TYPE_CHECKING:
    from ringfence.plan.spec import ProcessOptions

if HAS_TERMIOS:  # The file jobs of `wasm` load this module on every system.
    import fcntl
    import termios

_SMALL_READ = 65536
_IUTF8 = 0x4000  # Backspace erases a whole character.
_F_SETPIPE_SZ = 1031


class Streams:
    """The descriptors of one job. `theirs` go to the worker, under the numbers it expects."""

    input: int
    theirs: dict[int, int]

    def __init__(self) -> None:
        self.terminal = -1
        self.outputs: dict[int, int] = {}  # descriptor to frame kind
        self.inbox: list[memoryview] = []
        self.input_ends = False
        self._read_size = _SMALL_READ
        self._held = -1  # the job's end of a terminal that nobody types on
        self._offered = 0.0
        self.typed = False

    def open(self, spec: ProcessOptions) -> None:
        """Make the pipes, or the terminal, that `spec` asks for."""
        if spec.get("terminal") is None:
            their_input, self.input = os.pipe()
            self.theirs = {0: their_input, 1: self._output(wire.STDOUT)}
            self.theirs[2] = self._output(wire.STDERR)
        else:
            self.terminal, their_end = os.openpty()
            modes = termios.tcgetattr(their_end)
            modes[0] |= _IUTF8
            termios.tcsetattr(their_end, termios.TCSANOW, modes)
            os.set_blocking(self.terminal, False)
            self.resize(*spec["terminal"])
            self.input = os.dup(self.terminal)
            self.outputs[self.terminal] = wire.STDOUT
            self.theirs = dict.fromkeys((0, 1, 2), their_end)
        self.typed = self.terminal >= 0 and not spec.get("side")
        if spec.get("side"):
            if self.terminal >= 0:
                self._hold_terminal()
            os.close(self.input)
            self.theirs[wire.SIDE_IN], self.input = os.pipe()
        if spec.get("side") or spec.get("notes"):
            self.theirs[wire.SIDE_OUT] = self._output(wire.SIDE)
        os.set_blocking(self.input, False)

    def _output(self, kind: int) -> int:
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self.outputs[ours] = kind
        return theirs

    def _hold_terminal(self) -> None:
        self._held = os.dup(self.theirs[0])
        self._modes = termios.tcgetattr(self._held)
        self._modes[1] &= ~termios.OPOST
        self._modes[3] &= ~termios.ECHO

    def reset_terminal(self) -> bool:
        """Undo what the last request did to its modes. False if there is no such terminal."""
        if self._held >= 0:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self._held, termios.TCSANOW, self._modes)
            self._offered = 0.0
            self.offer_end_of_file()
        return self._held >= 0

    def offer_end_of_file(self) -> None:
        """Keep one Ctrl-D waiting, for whichever program reads next."""
        if (now := time.monotonic()) - self._offered > 0.015:
            self._offered = now
            with contextlib.suppress(OSError, termios.error):
                termios.tcflush(self._held, termios.TCIFLUSH)
                os.write(self.terminal, b"\x04")

    def foreground(self) -> int:
        """The terminal's foreground process group, or 0."""
        with contextlib.suppress(OSError):
            return max(os.tcgetpgrp(self.terminal), 0)
        return 0

    def release_terminal(self) -> None:
        if self._held >= 0:
            os.close(self._held)
            self._held = -1

    def close_theirs(self) -> None:
        for fd in set(self.theirs.values()):
            os.close(fd)

    def read(self, fd: int) -> bytes | None:
        """What `fd` has now: None if nothing yet, empty at its end."""
        try:
            data = os.read(fd, self._read_size)
        except BlockingIOError:
            return None
        except OSError:  # a terminal that nobody holds any more
            return b""
        if len(data) == _SMALL_READ:
            # Big pipes come out of the user's allowance, so only a busy one gets to be big.
            self._read_size = wire.MAX_REPLY
            widen(fd)
        return data

    def write(self) -> int:
        """Pass on as much input as the job takes now, and return how much that was."""
        written = 0
        with contextlib.suppress(BlockingIOError):
            while self.inbox:
                count = os.write(self.input, self.inbox[0])
                written += count
                self.inbox[0] = self.inbox[0][count:]
                if not self.inbox[0]:
                    del self.inbox[0]
        return written

    def end_input(self) -> None:
        self.input_ends = True
        if self.typed:
            # A terminal can't be half closed. The first of these may only end a partial line.
            with contextlib.suppress(termios.error):
                self.inbox.append(memoryview(termios.tcgetattr(self.input)[6][termios.VEOF] * 2))

    def shut_input(self) -> None:
        """Called before `input` is closed."""

    def resize(self, rows: int, columns: int) -> None:
        if self.terminal >= 0:
            fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, wire.SIZE.pack(rows, columns) + bytes(4))


def widen(pipe: int) -> None:
    """Enlarge a pipe's buffer, where the kernel allows it."""
    if CAN_RESIZE_PIPES:
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, wire.MAX_REPLY)


class PortStreams(Streams):
    """The streams of a "dial" job. `connect` is `Setup.connect_inside`."""

    def __init__(self, port: int, connect: Callable[[int, int], int] | None) -> None:
        super().__init__()
        places = [(_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1")]
        for family, address in places[:1] if connect else places:
            connection = _socket.socket(family)
            connection.setblocking(False)
            if connect:
                problem = connect(connection.fileno(), port)
            else:
                connection.connect_ex((address, port))
                # On loopback a refusal is known at once.
                problem = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
            if problem in (0, errno.EINPROGRESS):
                break
            connection.close()
        else:
            raise ConnectionRefusedError(f"nothing listens on port {port}")
        connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self.input = connection.detach()
        self.outputs[os.dup(self.input)] = wire.STDOUT

    def shut_input(self) -> None:
        connection = _socket.socket(fileno=self.input)
        with contextlib.suppress(OSError):
            connection.shutdown(_socket.SHUT_WR)
        connection.detach()


def write_all(fd: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]
