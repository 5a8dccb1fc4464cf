"""Threads in the caller that create one E2B sandbox, relay its frames, renew it, and kill it."""

from __future__ import annotations

import atexit
import binascii
import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator

import e2b

from ringfence.backends.e2b import shim
from ringfence.backends.e2b.service import REQUEST_TIME, Service
from ringfence.errors import SandboxError, Unavailable
from ringfence.guest import wire

LEASE = 120  # seconds after which the service ends a sandbox whose caller has died
_RENEWALS = 4  # in the time of one lease, so that some may fail
_CHUNK = 512 << 10
_LONGEST_LINE = 2 * shim.PIECE
_MOST_SAID = 500

_living: set[Lease] = set()
_sdk_pid: int | None = None  # the process that first made a lease


class Lease:
    """`peer` carries the guest's frames. Closing it ends the sandbox, and the other way round.

    `peer` gets a FAILED frame if there is a reason to give. Making a lease blocks.
    """

    def __init__(self, service: Service, template: str, command: str, greeting: bytes) -> None:
        _claim_sdk()
        self._service = service
        try:
            self._sandbox = e2b.Sandbox.create(
                template,
                timeout=LEASE,
                metadata={"made_by": "ringfence"},
                allow_internet_access=False,
                # Or anyone could reach its ports, and through one of them our proxy.
                network={"allow_public_traffic": False},
                lifecycle={"on_timeout": "kill"},
                **service.options(),
            )
        except Exception as error:
            raise service.refusal(error, template) from None
        self._ended = threading.Event()
        self._sending = threading.Lock()
        self._said = ""
        self._reader = threading.Thread(target=self._run, args=[command, greeting], daemon=True)
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        try:
            self._line, self.peer = socket.socketpair()
            self._reader.start()
            self._renewer.start()
        except (OSError, RuntimeError) as error:
            self._kill()
            raise SandboxError(f"could not start a sandbox: {error}") from None
        _living.add(self)

    def end(self) -> None:
        self._ended.set()
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)

    def wait(self, patience: float = REQUEST_TIME) -> None:
        self._renewer.join(patience)

    def forget(self) -> None:
        _living.discard(self)
        self._line.close()

    def _renew(self) -> None:
        while not self._ended.wait(LEASE / _RENEWALS):
            with contextlib.suppress(Exception):  # If it has ended, the reader is told.
                self._sandbox.set_timeout(LEASE)
        self._kill()
        self._reader.join(2)
        self.forget()

    def _kill(self) -> None:
        with contextlib.suppress(Exception):  # Its lease runs out all the same.
            self._sandbox.kill()

    def _send(self, greeting: bytes) -> None:
        try:
            for start in range(0, len(greeting), _CHUNK):
                self._command.send_stdin(greeting[start : start + _CHUNK])
            while data := self._line.recv(_CHUNK):
                self._command.send_stdin(data)
        except Exception as error:
            self._reader.join(1)  # If the command has ended, the reader knows why.
            self._fail(self._lost(error))
        self.end()

    def _run(self, command: str, greeting: bytes) -> None:
        decoder = wire.Decoder(wire.MAX_REPLY)
        try:
            # With no time-out, this call could wait for ever, so it isn't the caller's to make.
            self._command = self._sandbox.commands.run(
                command, background=True, stdin=True, timeout=0, retain_output=False
            )
            threading.Thread(target=self._send, args=[greeting], daemon=True).start()
            lines = self._lines()
            if shim.OPENING in lines:
                for line in lines:
                    # Only whole frames are passed on, so that one of ours can follow.
                    frames = decoder.feed(binascii.a2b_base64(line, strict_mode=True))
                    self._pass_on(b"".join(wire.frame(*each) for each in frames))
            said = self._said.strip().rpartition("\n")[2]
            self._fail(f"the sandbox died: {said or 'something ended its first process'}")
        except (ValueError, wire.ProtocolError):
            self._fail("the sandbox broke the protocol with damaged output, and was ended")
        except Exception as error:
            self._fail(self._lost(error))
        finally:
            with contextlib.suppress(Exception):
                self._command.disconnect()

    def _lines(self) -> Iterator[str]:
        rest = ""
        for stdout, stderr, _ in self._command:
            if self._ended.is_set():
                return
            self._said = (self._said + (stderr or ""))[-_MOST_SAID:]
            *whole, rest = (rest + (stdout or "")).split("\n")
            if len(rest) > _LONGEST_LINE:
                raise ValueError
            yield from whole

    def _lost(self, error: Exception) -> str:
        said = self._service.quote(error)
        return f"the connection to the sandbox on {self._service.name} was lost ({said})"

    def _pass_on(self, frames: bytes) -> None:
        with self._sending:
            self._line.sendall(frames)

    def _fail(self, problem: str) -> None:
        with contextlib.suppress(OSError):
            self._pass_on(wire.frame(wire.FAILED, 0, problem.encode(errors="replace")))
        self.end()


def _claim_sdk() -> None:
    """The SDK's HTTP client starts its threads once, so a request in a fork would never end."""
    global _sdk_pid
    if _sdk_pid not in (None, os.getpid()):
        raise Unavailable(
            "backend: E2B's SDK doesn't work in a fork of a process that has used it; start a new "
            'process, as multiprocessing\'s "spawn" does'
        )
    _sdk_pid = os.getpid()


@atexit.register
def _kill_all() -> None:
    deadline = time.monotonic() + REQUEST_TIME
    for lease in (living := list(_living)):
        lease.end()
    for lease in living:
        lease.wait(max(0, deadline - time.monotonic()))


def _forget_in_child() -> None:
    for lease in list(_living):
        lease.forget()


os.register_at_fork(after_in_child=_forget_in_child)
