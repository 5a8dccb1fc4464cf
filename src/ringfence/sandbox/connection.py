"""The caller's end of the channel to a box's guest: frames, flow control and the box's end.

Nothing that arrives on the channel is trusted. guest/wire.py defines the frames. Call everything
here with the loop's lock held, except the constructor of `Connection`.
"""

from __future__ import annotations

import array
import contextlib
import marshal
import math
import os
import selectors
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ringfence import loop
from ringfence.backends.blueprint import Blueprint
from ringfence.backends.box import Box
from ringfence.errors import PolicyError, SandboxError, printable
from ringfence.guest import wire
from ringfence.platform import CLOSE_ON_EXEC, NO_SIGNAL, portable
from ringfence.policy import format_size
from ringfence.waiting import Condition

if TYPE_CHECKING:
    from ringfence.plan.spec import JobSpec
    from ringfence.sandbox.tunnel import Tunnel

_MOST_FRAMES = 200_000  # waiting to be sent; a tiny frame takes far more memory than its length
START_TIME = 60.0
_PATIENCE = 1.0  # seconds that a box gets to exit after it is told to
_STUCK_TIME = 10.0  # seconds; only a process that is stuck in the kernel takes longer
_PIECE = 1 << 19
_MOST_HANDLES = 253  # descriptors; as many as one message can carry
_STREAMS = (wire.STDOUT, wire.STDERR, wire.SIDE)
_HANDLE_SPACE = portable.descriptor_space(_MOST_HANDLES)

live: set[Connection] = set()


class Ending(NamedTuple):
    """The guest's report on a job: its wait status and what it used."""

    status: int
    cpu_time: float
    others_cpu_time: float  # negative if the job had the sandbox to itself
    peak_memory: int
    written: int
    tasks_started: int
    written_anywhere: int = 0


class Listener(Protocol):
    def output(self, kind: int, data: bytes) -> None: ...
    def measured(self, ending: Ending) -> None: ...
    def ended(self, ending: Ending | None, problem: str) -> None: ...


class GuestJob:
    """One job that the guest is running, with flow control for its input and output."""

    def __init__(self, connection: Connection, number: int, listener: Listener) -> None:
        self.listener = listener
        self.running = True
        self.takes_input = True
        self.condition = Condition()
        self.on_sent: Callable[[], None] | None = None
        self._connection = connection
        self.number = number
        self.pid: int | None = None  # as the guest reports it, so never signal it on the host
        self._unsent: deque[memoryview | None] = deque()  # None ends the input
        self._input_credit = wire.WINDOW
        self._unacknowledged = self._consumed = 0

    @property
    def input_sent(self) -> bool:
        return not self._unsent

    def send(self, kind: int, payload: bytes = b"") -> None:
        if self.running:
            self._connection.send(kind, self.number, payload)

    def write(self, data: bytes | None) -> None:
        if self.takes_input:
            self.takes_input = data is not None
            self._unsent.append(None if data is None else memoryview(data))
            self._send_input()

    def consumed(self, count: int) -> None:
        """Note that `count` bytes of output were dealt with, so the guest may send as many more."""
        self._consumed += count
        if self._consumed >= wire.WINDOW // 4:
            self.send(wire.CREDIT, wire.NUMBER.pack(self._consumed))
            self._unacknowledged -= self._consumed
            self._consumed = 0

    def _send_input(self) -> None:
        unsent = self._unsent
        # A guest that gave credit by the byte would make the host queue a frame for each.
        least = wire.WINDOW // 64
        while unsent and (unsent[0] is None or self._input_credit >= least):
            data = unsent.popleft()
            if data is None:
                self.send(wire.END_INPUT)
                break
            size = min(len(data), self._input_credit, _PIECE)
            self._input_credit -= size
            self.send(wire.INPUT, data[:size].tobytes())
            if size < len(data) and self.running:
                unsent.appendleft(data[size:])
        if not unsent:
            self.condition.notify_all()

    def _receive(self, kind: int, payload: bytes) -> None:
        if kind in _STREAMS:
            self._unacknowledged += len(payload)
            if self._unacknowledged > wire.WINDOW + wire.OVERDRAFT:
                raise wire.ProtocolError("more output than was asked for")
            self.listener.output(kind, payload)
        elif kind == wire.EXIT:
            self._end(_ending(payload), "")
        elif kind == wire.MEASURED:
            self.listener.measured(_ending(payload))
        elif kind == wire.FAILED:
            self._end(None, f"the sandbox could not start the program: {_text(payload)}")
        elif kind == wire.CREDIT and len(payload) == wire.NUMBER.size:
            credit = self._input_credit + wire.NUMBER.unpack(payload)[0]
            self._input_credit = min(credit, wire.WINDOW)
            self._send_input()
            if self.on_sent:
                self.on_sent()
        elif kind == wire.STARTED and len(payload) == wire.NUMBER.size:
            self.pid = wire.NUMBER.unpack(payload)[0]
            self.condition.notify_all()
        elif kind == wire.INPUT_CLOSED:
            self._stop_input()
            if self.on_sent:
                self.on_sent()
        else:
            raise wire.ProtocolError(f"a frame of kind {kind}")

    def _stop_input(self) -> None:
        self.takes_input = False
        self._unsent.clear()
        self.condition.notify_all()

    def _end(self, ending: Ending | None, problem: str) -> None:
        self.running = False
        del self._connection.jobs[self.number]
        self._stop_input()
        self.listener.ended(ending, problem)


class Connection:
    """One box and its channel. Making it starts the box, which is slow: don't hold the lock."""

    def __init__(
        self, blueprint: Blueprint, expected: str = "", beside: Connection | None = None
    ) -> None:
        self.blueprint = blueprint
        self.box: Box = blueprint.start_beside(beside.box) if beside else blueprint.start(expected)
        self.first_kind = ""
        self.jobs: dict[int, GuestJob] = {}
        self.condition = Condition()
        self.ready = self.closed = self.released = False
        self.dying = False
        """The box was halted, and some of its processes may be left."""
        self.problem = ""
        """Why the connection is no longer usable; empty while it is."""
        self.refused = False
        """Whether `problem` is that the host didn't allow the isolation to be set up."""
        self.on_note: Callable[[bytes], None] | None = None
        self._channel = self.box.channel
        self._tunnel: Tunnel | None = None
        self._decoder = wire.Decoder(wire.MAX_REPLY)
        self._outbox: deque[memoryview] = deque()
        self._backlog = self._last_number = 0
        self._handles: list[int] = []
        self._channel.setblocking(False)
        with loop.lock:
            live.add(self)
            self._deadline = loop.later(START_TIME, lambda: self.fail("it did not start in time"))
            loop.watch(self._channel.fileno(), self._on_event)

    @property
    def cwd(self) -> str:
        """The workspace's path inside."""
        return self.box.cwd or self.blueprint.cwd

    @property
    def has_run(self) -> bool:
        return self._last_number > 0

    def start(self, spec: JobSpec, listener: Listener) -> GuestJob:
        payload = marshal.dumps(dict(spec), wire.MARSHAL_VERSION)
        if len(payload) > wire.MAX_SPEC:
            raise PolicyError(
                f"the command or code is above {format_size(wire.MAX_SPEC)}; pass data in `files`"
            )
        self.first_kind = self.first_kind or spec["kind"]
        self._last_number += 1
        self.send(wire.START, self._last_number, payload)
        if self.problem:
            raise SandboxError(self.problem)
        job = self.jobs[self._last_number] = GuestJob(self, self._last_number, listener)
        return job

    def send(self, kind: int, number: int = 0, payload: bytes = b"") -> None:
        if self.problem:
            return
        data = wire.frame(kind, number, payload)
        self._outbox.append(memoryview(data))
        self._backlog += len(data)
        most = (wire.MAX_SPEC + 2 * wire.WINDOW) * (len(self.jobs) + 1 + 2 * bool(self._tunnel))
        if self._backlog > most or (kind in wire.TUNNELED and len(self._outbox) > _MOST_FRAMES):
            self.fail("the sandbox has stopped reading its channel")
        elif len(self._outbox) == 1 and not self._flush():
            loop.watch(self._channel.fileno(), self._on_event, write=True)

    def fail(self, problem: str) -> None:
        """Mark the connection unusable, kill the box, and end each job with `problem`."""
        if not self.problem:
            self.problem = problem
            self._deadline.cancel()
            self._outbox.clear()
            loop.unwatch(self._channel.fileno())
            self.box.kill()
            if self._tunnel:
                self._tunnel.stop()
            for job in list(self.jobs.values()):
                job._end(None, problem)
            self.condition.notify_all()

    def halt(self, problem: str) -> None:
        """As `fail`, and track the processes' end in `dying`. The files stay until `close`."""
        self.fail(problem)
        if self.closed or self.dying or (fd := self.box.exit_fd) is None:
            return

        def insist() -> None:
            self.box.insist()
            self._deadline = loop.later(_STUCK_TIME, lambda: self._stop_waiting(fd))

        self.dying = True
        self._deadline = loop.later(_PATIENCE, insist)
        loop.watch(fd, lambda _: self._stop_waiting(fd))

    def _stop_waiting(self, exit_fd: int) -> None:
        if self.dying:
            self.dying = False
            self._deadline.cancel()
            loop.unwatch(exit_fd)
            self.condition.notify_all()

    def close(self) -> None:
        """End the box, and free it in the background; `released` tells when that is done."""
        self.fail("the sandbox is closed")
        if self.closed:
            return
        self.closed = True
        if (fd := self.box.exit_fd) is None:
            return loop.in_background(self._release)
        self._stop_waiting(fd)

        def on_exit(events: int = 0) -> None:
            patience.cancel()
            loop.unwatch(fd)
            quick = events and not self.box.slow_to_release
            (loop.call_soon if quick else loop.in_background)(self._release)

        patience = loop.later(_PATIENCE, on_exit)
        loop.watch(fd, on_exit)

    def forget(self) -> None:
        self.problem = "this sandbox belongs to the process that opened it; open one after the fork"
        self.closed = self.released = True
        self.dying = False
        self.box.forget()
        if self._tunnel:
            self._tunnel.close()

    def _release(self) -> None:
        try:
            self.box.release()
        finally:
            with loop.lock:
                while self._handles:
                    os.close(self._handles.pop())
                if self._tunnel:
                    self._tunnel.close()
                live.discard(self)
                self.released = True
                self.condition.notify_all()

    def _flush(self) -> bool:
        outbox = self._outbox
        try:
            while outbox:
                count = self._channel.send(outbox[0], NO_SIGNAL)
                self._backlog -= count
                outbox[0] = outbox[0][count:]
                if not outbox[0]:
                    outbox.popleft()
        except BlockingIOError:
            return False
        except OSError:
            outbox.clear()  # The read side finds the channel's end, after the guest's last frames.
        return True

    def catch_up(self) -> None:
        """Read what has arrived, such as the channel's end, without waiting for the loop."""
        if not self.problem:
            self._on_event(selectors.EVENT_READ)

    def _on_event(self, events: int) -> None:
        if events & selectors.EVENT_WRITE and self._flush():
            loop.watch(self._channel.fileno(), self._on_event)
        if events & selectors.EVENT_READ:
            try:
                self._read()
            except BlockingIOError:
                pass
            except wire.ProtocolError as error:
                self.fail(f"the sandbox broke the protocol with {error}, and was ended")
            except (OSError, SandboxError) as error:
                self.fail(f"the sandbox failed: {error}")
            except Exception as error:
                # The rest of what was read is lost, so the channel can't go on.
                self.fail(f"the sandbox sent what could not be handled: {repr(error)[:200]}")

    def _adopt(self, names: list[str], handles: list[int]) -> None:
        box = self.box
        box.tell = partial(self.send, wire.REPORT, 0)
        box.adopt(names, handles)
        if box.carried:
            from ringfence.sandbox.tunnel import Tunnel

            self._tunnel = Tunnel(box.carried, self.send)
            box.listeners, box.tools = self._tunnel.listeners, self._tunnel.tools

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionResetError):
            if self.ready or not _HANDLE_SPACE:
                data = self._channel.recv(self._decoder.read_size)
            else:
                data, extras, _, _ = self._channel.recvmsg(4096, _HANDLE_SPACE, CLOSE_ON_EXEC)
                self._handles += [fd for *_, raw in extras for fd in array.array("i", raw)]
                if len(self._handles) > _MOST_HANDLES:
                    raise wire.ProtocolError("too many descriptors")
                for fd in () if CLOSE_ON_EXEC else self._handles:
                    os.set_inheritable(fd, False)
        if not data:
            said = b"" if self.ready else self.box.last_words().strip()
            why = _text(said[-500:]) or "something outside ended its first process"
            return self.fail(f"the sandbox died: {why}")
        for kind, number, payload in self._decoder.feed(data):
            if self.problem:
                break
            if kind in wire.TUNNELED and self._tunnel:
                self._tunnel.obey(kind, number, payload)
            elif job := self.jobs.get(number):
                job._receive(kind, payload)
            elif kind == wire.READY and not self.ready:
                handles, self._handles = self._handles, []
                self._adopt(payload.decode(errors="replace").split(), handles)
                self.ready = True
                self._deadline.cancel()
                self.condition.notify_all()
            elif kind == wire.REPORT and not number and self.ready:
                self.box.hear(payload)
            elif kind == wire.NOTE and not number:
                if self.on_note:
                    self.on_note(payload)
            elif kind == wire.FAILED and not number:
                self.refused = not self.ready
                self.fail(_text(payload) or "the sandbox failed, and gave no reason")
            else:
                raise wire.ProtocolError(f"a frame of kind {kind} for no job")


def _ending(payload: bytes) -> Ending:
    if len(payload) != wire.ENDING.size:
        raise wire.ProtocolError("a damaged report")
    ending = Ending(*wire.ENDING.unpack(payload))
    if not (math.isfinite(ending.others_cpu_time) and 0 <= ending.cpu_time < math.inf):
        raise wire.ProtocolError("an impossible report")
    return ending


def _text(payload: bytes) -> str:
    return printable(payload[:1000].decode(errors="replace"))
