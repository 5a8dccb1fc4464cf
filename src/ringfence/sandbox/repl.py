"""The caller's side of a REPL process: a shell or an interpreter that stays in the sandbox.

A REPL process takes one request at a time. Requests and answers travel on a side channel, so no
output can pass for them. An answer is a line that starts with the request's number.
"""

from __future__ import annotations

import dataclasses
import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ringfence import loop, waiting
from ringfence.errors import SandboxError
from ringfence.guest import wire
from ringfence.policy import RunLimits
from ringfence.result import Result
from ringfence.sandbox.connection import Ending, GuestJob
from ringfence.sandbox.job_specs import check_callback
from ringfence.sandbox.run import KILL_TIME, Run
from ringfence.sandbox.session import OnOutput, Session

if TYPE_CHECKING:
    from ringfence.plan.spec import ProgramJob

# Seconds after an interrupt until the request's processes are killed, and until the REPL is.
_SWEEP_TIME, _GIVE_UP_TIME = 0.5, 2.0
_MEASURE_EVERY = 0.25
_MOST_LINES = 1000  # read from one frame, besides its last


class StartOptions(NamedTuple):
    """The variables and folder that a REPL process starts with, beyond the policy's."""

    env: Mapping[str, str] | None = None
    cwd: str | None = None


class ReplProcess(ABC):
    max_answer: int
    command_signal = signal.SIGINT  # what an interrupt sends to the command in its foreground

    def __init__(self, session: Session, options: StartOptions) -> None:
        self.session, self.options = session, options
        self.job: GuestJob | None = None
        self.request: ReplRequest | None = None
        self.number = 0
        self._request_lock = waiting.Lock()
        self._answer = bytearray()
        self._lost = self._dismissed = False
        self._condition = waiting.Condition()

    @abstractmethod
    def spec(self) -> ProgramJob:
        """The job spec that starts the process."""

    def greeting(self) -> bytes:
        """The first input that a new process gets."""
        return b""

    def reminder(self) -> bytes:
        """Input that makes the process answer, if an interrupt made it forget the request."""
        return b""

    def on_request(self, request: ReplRequest) -> None:  # noqa: B027
        """Called just before `request` is sent."""

    def on_other_line(self, line: bytes) -> None:  # noqa: B027
        """Called with each line on the side channel that answers no request."""

    @abstractmethod
    def status(self, answer: bytes) -> int:
        """The exit status in an answer."""

    async def ask(
        self, number: int, message: bytes, limits: RunLimits, on_output: OnOutput | None
    ) -> tuple[Result, bytes]:
        """Send a request, and await the answer that starts with `number`. Hold `_request_lock`."""
        check_callback("on_output", on_output)
        session = self.session
        request = ReplRequest(self, limits, streamed=on_output is not None)
        with loop.lock:
            session.require_open()
            if self._dismissed:
                raise SandboxError("the context was restarted or removed before this could run")
            if self.job is None:
                self._answer.clear()
                spec = self.spec()
                spec["side"] = True
                self.job = session.connection.start(spec, self)
                session.monitor.repl_count += 1
                self.job.write(self.greeting())
            request.begin_on(self.job)
            lost, self._lost = self._lost, False
            self.number = number
            self.request = request
            self.on_request(request)
            self.job.send(wire.BEGIN_REQUEST)
            self.job.write(message)
        try:
            result = await session.follow(request, on_output)
        except BaseException:
            self._lost |= lost  # No result reported the restart, so the next one must.
            raise
        if lost or request.answer is None:
            result = dataclasses.replace(result, restarted=True)
        self._lost = self._lost and request.answer is not None
        return result, request.answer or b""

    async def dismiss(self) -> None:
        """End the process for good, with all that it started."""
        with loop.lock:
            self._dismissed = True
            if self.request:
                self.request.stop("cancelled")
            if not self.job:
                return
            self.job.send(wire.KILL)
            problem = "the sandbox did not end a program when told to"
            timer = loop.later(KILL_TIME, lambda: self.session.connection.fail(problem))
        try:
            await self._condition.until(lambda: self.job is None)
        finally:
            timer.cancel()

    def output(self, kind: int, data: bytes) -> None:
        assert self.job
        if kind != wire.SIDE and self.request:
            return self.request.output(kind, data)
        self.job.consumed(len(data))  # Between requests, output is some background job's.
        if kind != wire.SIDE:
            return
        if len(self._answer) + len(data) > self.max_answer:
            self._answer.clear()
            return self.job.send(wire.KILL)
        self._answer += data
        if b"\n" in data:
            whole, _, self._answer = self._answer.rpartition(b"\n")
            lines = whole.split(b"\n", _MOST_LINES)
            lines[-1] = lines[-1].rpartition(b"\n")[2]
            for line in lines:
                number, _, answer = bytes(line).partition(b" ")
                if self.request and number == b"%d" % self.number:
                    self.request.answered(answer)
                else:
                    self.on_other_line(bytes(line))

    def measured(self, ending: Ending) -> None:
        if self.request:
            self.request.measured(ending)

    def ended(self, ending: Ending | None, problem: str) -> None:
        self.job, self._lost = None, True
        self.session.monitor.repl_count -= 1
        self._condition.notify_all()
        if request := self.request:
            # The process's figures cover its whole life, and not this request.
            request.ended(ending and ending._replace(cpu_time=0.0, peak_memory=0), problem)


class ReplRequest(Run):
    """One request. A limit interrupts it, and kills the REPL process only if that fails."""

    def __init__(self, repl: ReplProcess, limits: RunLimits, *, streamed: bool) -> None:
        super().__init__(repl.session.monitor, limits, streamed=streamed)
        self.answer: bytes | None = None
        self._repl = repl
        self._timers: list[loop.Timer] = []
        self._others_before: float | None = None
        self._next_measure = 0.0

    def begin_on(self, job: GuestJob) -> None:
        self.job, self.on_terminal = job, True
        self._begin()
        self.alone = False  # Earlier requests may have left something running.
        self._monitor.schedule()

    def answered(self, answer: bytes) -> None:
        self.answer = answer
        if self.reason:
            self.job.send(wire.KILL_REQUEST)
        status = self._repl.status(answer) & 0xFF
        self.ended(Ending(status << 8, 0.0, 0.0, 0, 0, self._peak_tasks), "")

    def ended(self, ending: Ending | None, problem: str) -> None:
        self._repl.request = None
        for timer in self._timers:
            timer.cancel()
        super().ended(ending, problem)

    def check_time(self, now: float) -> None:
        if now >= self._next_measure and not self.done and not self._measuring:
            self._next_measure, self._measuring = now + _MEASURE_EVERY, True
            self.job.send(wire.MEASURE)
        super().check_time(now)

    def measured(self, ending: Ending) -> None:
        # The guest's figure is a running total, which costs a short request nothing.
        if self._others_before is None:
            self._others_before = ending.others_cpu_time
        others = max(self._others_cpu, ending.others_cpu_time - self._others_before)
        super().measured(ending._replace(others_cpu_time=others))

    def _own_cpu_time(self, ending: Ending) -> float:
        return max(0.0, self._cpu_time())

    def _halt(self) -> None:
        job, number = self.job, wire.NUMBER.pack(self._repl.command_signal)
        job.send(wire.INTERRUPT, number)

        def sweep() -> None:
            job.send(wire.KILL_REQUEST)
            job.send(wire.INTERRUPT, number)
            self._timers.append(loop.later(0.1, lambda: job.write(self._repl.reminder())))

        self._timers = [
            loop.later(_SWEEP_TIME, sweep),
            loop.later(_GIVE_UP_TIME, lambda: job.send(wire.KILL)),
        ]
