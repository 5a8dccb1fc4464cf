"""A program that stays in the sandbox and takes one request at a time: the shell, the interpreter.

Requests and answers travel on a side channel, so nothing in the output can pass for them. An
answer is a line that starts with the request's number.
"""

from __future__ import annotations

import dataclasses
import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ringfence.errors import SandboxError
from ringfence.guest import wire
from ringfence.policy import RunLimits
from ringfence.result import Result
from ringfence.sandbox.connection import Ending, Job
from ringfence.sandbox.job_specs import check_callback
from ringfence.sandbox.run import KILL_TIME, Run
from ringfence.sandbox.runtime import loop, waiting
from ringfence.sandbox.session import OnOutput, Session

if TYPE_CHECKING:
    from ringfence.plan.spec import ProgramJob

# After an interrupt: seconds until what the request started is killed, and then the program.
_SWEEP_TIME, _GIVE_UP_TIME = 0.5, 2.0
_MEASURE_EVERY = 0.25
_MOST_LINES = 1000  # of one frame, besides its last


class Place(NamedTuple):
    """What a program starts with, beyond what the policy gives it."""

    env: Mapping[str, str] | None = None
    cwd: str | None = None


class ReplProcess(ABC):
    max_answer: int
    command_signal = signal.SIGINT  # what an interrupt sends to the command in its foreground

    def __init__(self, session: Session, place: Place) -> None:
        self.session, self.place = session, place
        self.job: Job | None = None
        self.turn: Turn | None = None
        self.number = 0
        self._turns = waiting.Lock()
        self._answer = bytearray()
        self._lost = self._dismissed = False
        self._condition = waiting.Condition()

    @abstractmethod
    def spec(self) -> ProgramJob:
        """How to start the program."""

    def greeting(self) -> bytes:
        """What it is sent first."""
        return b""

    def reminder(self) -> bytes:
        """What makes it answer, if an interrupt made it forget the request."""
        return b""

    def began(self, turn: Turn) -> None:  # noqa: B027
        """A request is about to be sent."""

    def remark(self, line: bytes) -> None:  # noqa: B027
        """Take a line on the side channel that answers no request."""

    @abstractmethod
    def status(self, answer: bytes) -> int:
        """The exit status in an answer."""

    async def ask(
        self, number: int, request: bytes, limits: RunLimits, on_output: OnOutput | None
    ) -> tuple[Result, bytes]:
        """Hold `_turns`. The answer must start with `number`."""
        check_callback("on_output", on_output)
        session = self.session
        turn = Turn(self, limits, streamed=on_output is not None)
        with loop.lock:
            session.require_open()
            if self._dismissed:
                raise SandboxError("the context was restarted or removed before this could run")
            if self.job is None:
                self._answer.clear()
                spec = self.spec()
                spec["side"] = True
                self.job = session.connection.start(spec, self)
                session.monitor.residents += 1
                self.job.write(self.greeting())
            turn.begin_on(self.job)
            lost, self._lost = self._lost, False
            self.number = number
            self.turn = turn
            self.began(turn)
            self.job.send(wire.BEGIN_TURN)
            self.job.write(request)
        try:
            result = await session.follow(turn, on_output)
        except BaseException:
            self._lost |= lost  # No result tells of it, so the next one must.
            raise
        if lost or turn.answer is None:
            result = dataclasses.replace(result, restarted=True)
        self._lost = self._lost and turn.answer is not None
        return result, turn.answer or b""

    async def dismiss(self) -> None:
        """End the program for good, with all that it started."""
        with loop.lock:
            self._dismissed = True
            if self.turn:
                self.turn.stop("cancelled")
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
        if kind != wire.SIDE and self.turn:
            return self.turn.output(kind, data)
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
                if self.turn and number == b"%d" % self.number:
                    self.turn.answered(answer)
                else:
                    self.remark(bytes(line))

    def measured(self, ending: Ending) -> None:
        if self.turn:
            self.turn.measured(ending)

    def ended(self, ending: Ending | None, problem: str) -> None:
        self.job, self._lost = None, True
        self.session.monitor.residents -= 1
        self._condition.notify_all()
        if turn := self.turn:
            # Its own figures cover its whole life, not this request.
            turn.ended(ending and ending._replace(cpu_time=0.0, peak_memory=0), problem)


class Turn(Run):
    """One request. A limit interrupts it, and takes the program's state only if that fails."""

    def __init__(self, resident: ReplProcess, limits: RunLimits, *, streamed: bool) -> None:
        super().__init__(resident.session.monitor, limits, streamed=streamed)
        self.answer: bytes | None = None
        self._resident = resident
        self._timers: list[loop.Timer] = []
        self._others_before: float | None = None
        self._next_measure = 0.0

    def begin_on(self, job: Job) -> None:
        self.job, self.on_terminal = job, True
        self._begin()
        self.alone = False  # Earlier requests may have left something running.
        self._monitor.schedule()

    def answered(self, answer: bytes) -> None:
        self.answer = answer
        if self.reason:
            self.job.send(wire.SWEEP_TURN)
        status = self._resident.status(answer) & 0xFF
        self.ended(Ending(status << 8, 0.0, 0.0, 0, 0, self._peak_tasks), "")

    def ended(self, ending: Ending | None, problem: str) -> None:
        self._resident.turn = None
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
        job, number = self.job, wire.NUMBER.pack(self._resident.command_signal)
        job.send(wire.INTERRUPT, number)

        def sweep() -> None:
            job.send(wire.SWEEP_TURN)
            job.send(wire.INTERRUPT, number)
            self._timers.append(loop.later(0.1, lambda: job.write(self._resident.reminder())))

        self._timers = [
            loop.later(_SWEEP_TIME, sweep),
            loop.later(_GIVE_UP_TIME, lambda: job.send(wire.KILL)),
        ]
