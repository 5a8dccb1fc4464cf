"""Takes a sandbox's tool calls from its socket to the gate, in the caller's process.

Only JSON crosses the socket, and the grant's token never enters the sandbox.
"""

from __future__ import annotations

import contextlib
import json
import socket
from functools import partial
from typing import TYPE_CHECKING, Any

from ringfence import loop, waiting
from ringfence.errors import RingfenceError
from ringfence.gate import MAX_REQUEST, Binding, Grant
from ringfence.loop import ThreadPool
from ringfence.result import Denial

if TYPE_CHECKING:
    from ringfence.sandbox.session import Session

MAX_CALLS = 16  # at once; more wait in the kernel's queue
_STALL_TIME = 10.0  # seconds that a client in the sandbox may stall a read or a write

# A pool of its own, since a tool may block for any time.
_callers = ThreadPool("ringfence-tool", most=4096)


class ToolBroker:
    """Make it and close it with the loop's lock held."""

    def __init__(self, session: Session, grant: Grant, listener: int | None) -> None:
        self._session = session
        recorder = session.reporter.recorder
        self._binding = Binding(
            grant,
            session.policy.tools,
            self._report,
            blocking=waiting.is_blocking(),
            log=recorder.path if recorder else "",
        )
        self._calls, self._open = 0, True
        self._listener: socket.socket | None = None
        if listener is None:
            session.connection.box.answer_tool = self._answer_line
            return
        self._listener = socket.socket(fileno=listener)
        self._listener.setblocking(False)
        loop.watch(listener, self._accept)

    def close(self) -> None:
        if self._listener and self._listener.fileno() >= 0:
            loop.unwatch(self._listener.detach())  # The box closes it.
        if self._open:
            self._open = False
            self._binding.abandon()

    def _accept(self, events: int) -> None:
        assert self._listener
        try:
            connection = self._listener.accept()[0]
            _callers.submit(partial(self._serve, connection))
        except (OSError, RuntimeError):
            loop.unwatch(self._listener.fileno())
            loop.later(0.05, self._listen)
            return
        self._calls += 1
        if self._calls >= MAX_CALLS:
            loop.unwatch(self._listener.fileno())

    def _listen(self) -> None:
        if self._listener and self._listener.fileno() >= 0:
            loop.watch(self._listener.fileno(), self._accept)

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                connection.settimeout(_STALL_TIME)
                request = bytearray()
                while len(request) <= MAX_REQUEST and (part := connection.recv(1 << 16)):
                    request += part
                connection.sendall(self._answer_line(bytes(request)))
        finally:
            with loop.lock:
                self._calls -= 1
                if self._calls == MAX_CALLS - 1:
                    self._listen()

    def _answer_line(self, request: bytes) -> bytes:
        return self._answer(request).rstrip(b"\n") + b"\n"

    def _answer(self, request: bytes) -> bytes:
        try:
            self._session.require_open()
            self._session.reporter.require_log()
        except RingfenceError as error:
            return json.dumps({"denied": str(error)}).encode()
        return self._binding.answer(request)

    def _report(self, kind: str, /, **data: Any) -> None:
        with loop.lock:
            if kind == "denial":
                self._session.deny(Denial(data["kind"], data["target"], data["fix"]))
            else:
                self._session.reporter.emit(kind, **data)
