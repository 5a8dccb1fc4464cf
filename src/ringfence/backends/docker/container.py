"""A thread in the caller that creates one container, relays its streams, and then removes it."""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import selectors
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Mapping

import docker.errors

from ringfence.backends.docker import removal
from ringfence.backends.docker.client import FAILURES, Engine
from ringfence.backends.docker.roots import Root, new_name
from ringfence.guest import wire

END_TIME = 20.0
_HEADER = struct.Struct(">B3xI")  # of each piece of a container's output
_STDOUT = 1
_CHUNK = 256 << 10
_MOST_HELD = 1 << 20
_MOST_SAID = 900
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_living: set[Container] = set()


class Container:
    """Closing the socket `peer` ends the container, and the container's end closes `peer`.

    `peer` gets a FAILED frame if there is a reason to give. With a `greeting`, that and all that is
    sent on `peer` go to the container's standard input, and its standard output comes back.
    """

    def __init__(
        self, engine: Engine, root: Root, settings: Mapping[str, object], greeting: bytes = b""
    ) -> None:
        self._engine, self._root, self._settings = engine, root, settings
        self._name = new_name()
        self._line, self.peer = socket.socketpair()
        self._stream: socket.socket | None = None
        self._carries = bool(greeting)
        self._inward, self._outward = bytearray(greeting), bytearray()
        self._header, self._left, self._kind = b"", 0, 0
        self._said = b""
        self._thread = threading.Thread(target=self._live, name=self._name, daemon=True)
        _living.add(self)
        try:
            self._thread.start()
        except RuntimeError as error:
            self._forget()
            raise OSError(str(error)) from None

    def end(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)

    def wait(self, patience: float = END_TIME) -> None:
        self._thread.join(patience)

    def _live(self) -> None:
        engine = self._engine
        try:
            with contextlib.ExitStack() as undo:
                undo.callback((guard := removal.Guard(engine.address, self._name)).dismiss)
                undo.callback(removal.remove, engine.api, self._name)
                undo.callback(self.end)
                try:
                    self._start()
                    if not self._carries:  # A remote image's Python could ignore the channel's end.
                        guard.dismiss()
                    problem = self._why_it_ended() if self._relay() else ""
                except FAILURES as error:
                    problem = engine.explain(error)
                self._finish(problem)
        finally:
            self._forget(keep_peer=True)

    def _start(self) -> None:
        api = self._engine.api
        try:
            api.create_container_from_config(self._settings, self._name)
        except docker.errors.NotFound:
            self._root.provide(self._engine)
            api.create_container_from_config(self._settings, self._name)
        wanted = {"stdin": int(self._carries), "stdout": 1, "stderr": 1, "stream": 1}
        self._attachment = api.attach_socket(self._name, wanted)  # It keeps the socket open.
        self._stream = getattr(self._attachment, "_sock", self._attachment)
        api.start(self._name)

    def _relay(self) -> bool:
        """Whether the container ended first."""
        line, stream = self._line, self._stream
        assert stream
        with selectors.PollSelector() as selector:
            for end in (line, stream):
                end.setblocking(False)
            while True:
                _watch(selector, line, self._inward, self._outward)
                _watch(selector, stream, self._outward, self._inward)
                is_held = len(self._inward) >= _MOST_HELD  # Then reading can't find the line's end.
                found = selector.select(0.1 if is_held else None)
                ready = {key.fileobj for key, events in found if events & 1}
                if is_held and _has_hung_up(line):
                    return False
                if line in ready and not _take(line, self._inward.extend):
                    return False
                if stream in ready and not _take(stream, self._split):
                    return True
                if not _give(line, self._outward):
                    return False
                if not _give(stream, self._inward):
                    self._inward.clear()  # Reading finds the end, after its last words.

    def _split(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if not self._left:
                count = _HEADER.size - len(self._header)
                self._header, rest = self._header + rest[:count], rest[count:]
                if len(self._header) == _HEADER.size:
                    (self._kind, self._left), self._header = _HEADER.unpack(self._header), b""
                continue
            piece, rest = rest[: self._left], rest[self._left :]
            self._left -= len(piece)
            if self._kind == _STDOUT and self._carries:
                self._outward += piece
            else:
                self._said = (self._said + piece)[-_MOST_SAID:]

    def _why_it_ended(self) -> str:
        self._engine.api.ping()
        said = self._said.decode(errors="replace").strip().rpartition("\n")[2]
        return f"the sandbox died: {said or 'something outside ended its container'}"

    def _finish(self, problem: str) -> None:
        if problem:
            self._outward += wire.frame(wire.FAILED, 0, problem.encode()[:_MOST_SAID])
            with contextlib.suppress(OSError):
                self._line.settimeout(1)
                self._line.sendall(self._outward)

    def _forget(self, keep_peer: bool = False) -> None:
        _living.discard(self)
        for end in (self._line, self._stream, None if keep_peer else self.peer):
            if end and (fd := end.detach()) >= 0:  # The HTTP library would put off a `close`.
                os.close(fd)


def _watch(
    selector: selectors.BaseSelector, end: socket.socket, fills: bytearray, drains: bytearray
) -> None:
    events = selectors.EVENT_READ * (len(fills) < _MOST_HELD) | selectors.EVENT_WRITE * bool(drains)
    with contextlib.suppress(KeyError):
        selector.unregister(end)
    if events:
        selector.register(end, events)


def _has_hung_up(end: socket.socket) -> bool:
    poll = select.poll()
    poll.register(end, select.POLLHUP)
    return bool(poll.poll(0))


def _take(end: socket.socket, keep: Callable[[bytes], object]) -> bool:
    """Whether it is still open. One read takes a whole TLS record, so none waits unseen."""
    try:
        keep(data := end.recv(_CHUNK))
    except _NOT_YET:
        return True
    except OSError:
        return False
    return bool(data)


def _give(end: socket.socket, held: bytearray) -> bool:
    try:
        del held[: end.send(held[:_CHUNK]) if held else 0]
    except _NOT_YET:
        pass
    except OSError:
        return False
    return True


@atexit.register
def _remove_all() -> None:
    deadline = time.monotonic() + END_TIME
    for container in (living := list(_living)):
        container.end()
    for container in living:
        container.wait(max(0, deadline - time.monotonic()))


def _forget_in_child() -> None:
    for container in list(_living):
        container._forget()


os.register_at_fork(after_in_child=_forget_in_child)
