"""A back end whose guest is a function of the test's, on a real channel. Nothing is executed."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from unittest import mock

from ringfence import Policy
from ringfence.backends import selection
from ringfence.backends.blueprint import Blueprint, Driver, Finding
from ringfence.backends.box import Box, Launcher, Transport
from ringfence.guest import wire
from ringfence.plan.network_config import NO_NEEDS, Needs


class Guest:
    """The guest's end. Once the host has hung up, its methods raise `OSError`."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self._frames = self._read()

    def _read(self) -> Iterator[tuple[int, int, bytes]]:
        decoder = wire.Decoder(wire.MAX_SPEC)
        while data := self.channel.recv(1 << 16):
            yield from decoder.feed(data)

    def send(self, kind: int, job: int = 0, payload: bytes = b"") -> None:
        self.channel.sendall(wire.frame(kind, job, payload))

    def expect(self, wanted: int) -> tuple[int, bytes]:
        for kind, job, payload in self._frames:
            if kind == wanted:
                return job, payload
        raise BrokenPipeError

    def begin(self) -> int:
        """Say that it is ready, and wait for the first job."""
        self.send(wire.READY)
        return self.expect(wire.START)[0]

    def wait(self) -> None:
        """Take all that comes, and say nothing."""
        self.expect(-1)


def ending(status: int = 0) -> bytes:
    return wire.ENDING.pack(status, 0.0, -1.0, 0, 0, 0, 0)


class _Thread(Launcher):
    def __init__(self, behave: Callable[[Guest], object]) -> None:
        self.channel, self._theirs = socket.socketpair()
        self._thread = threading.Thread(target=self._live, args=[behave], daemon=True)
        self._thread.start()

    def _live(self, behave: Callable[[Guest], object]) -> None:
        with contextlib.suppress(OSError):
            try:
                behave(Guest(self._theirs))
            finally:
                self._theirs.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def wait(self) -> None:
        self._thread.join()

    def forget(self) -> None:
        self._theirs.close()


class _Box(Box):
    """A class of its own, so that a test can patch it and leave real boxes alone."""

    carried = frozenset[str]()

    def __init__(self, behave: Callable[[Guest], object]) -> None:
        launcher = _Thread(behave)
        super().__init__(launcher, Transport(launcher.channel, self.carried))

    def adopt(self, names: list[str], fds: list[int]) -> None:
        assert not fds
        super().adopt([], [])


class _StandIn(Driver, Blueprint):
    name = backend = "standin"
    level = "vm"
    cwd, python = "/workspace", "python"
    is_billed = True  # so that no spare is made

    def __init__(self, behave: Callable[[Guest], object]) -> None:
        self.enforced = {}
        self._behave = behave

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        return self

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint:
        return self

    def diagnose(self) -> list[Finding]:
        return []

    def start(self, expected: str) -> Box:
        return _Box(self._behave)

    def start_beside(self, other: Box) -> Box:
        return _Box(self._behave)

    def describe(self, policy: Policy | None = None) -> dict[str, list[str]]:
        return {}


@contextlib.contextmanager
def standing_in(behave: Callable[[Guest], object]) -> Iterator[Policy]:
    """A policy whose every guest is `behave`. The channel ends when that returns."""
    backend = _StandIn(behave)
    with mock.patch.object(selection, "load", lambda name: backend):
        yield Policy(backend=backend.name)
