"""One run, as the caller's process tracks it: its output, its limits, and why it ended.

Call the methods that aren't coroutines with the loop's lock held.
"""

from __future__ import annotations

import codecs
import math
import os
import signal
import time
from collections import deque
from typing import TYPE_CHECKING

from ringfence import loop, waiting
from ringfence.backends.box import Sample
from ringfence.errors import SandboxError
from ringfence.guest import wire
from ringfence.platform import portable
from ringfence.policy import Policy, RunLimits, format_size, format_time
from ringfence.result import Denial, Result, Usage
from ringfence.sandbox.connection import Ending, GuestJob
from ringfence.sandbox.monitor import WARNING_SHARE, Monitor

if TYPE_CHECKING:
    from ringfence.plan.spec import ProgramJob


MAX_BACKLOG = 16 << 20
_CHUNK_COST = 100  # bytes that a queued chunk counts for, besides its data
STREAMS = ("stdout", "stderr")
KILL_TIME = 5.0  # seconds that the guest has to end a run, before the whole box is ended
_NAMES = {wire.STDOUT: "stdout", wire.STDERR: "stderr"}
_CORES = os.cpu_count() or 1
_TAIL = 2048
MAX_DENIALS = 100
_FILE_TOO_LARGE = (portable.SIGXFSZ, 128 + portable.SIGXFSZ << 8)
# Error messages that show which limit or denial a failed program met.
_COMPLAINTS = {
    "files": (b"Permission denied", b"EACCES", b"No such file", b"ENOENT"),
    "git": (b"not uptodate", b"would be overwritten by"),
    "processes": (b"temporarily unavailable", b"new thread", b"EAGAIN", b"fork", b"native thread"),
    "disk": (b"No space left", b"ENOSPC", b"disk is full", b"too large", b"EFBIG", b"size limit"),
}


class Capture:
    """The output for the result, within the limit that both streams share.

    With `keep_tail`, half of the limit goes to the start and half to the end.
    """

    def __init__(self, limit: int | None, keep_tail: bool) -> None:
        self.total = 0
        self.truncated = False
        self._tail_room = limit // 2 if limit is not None and keep_tail else 0
        self._head_room = None if limit is None else limit - self._tail_room
        self._heads = {name: bytearray() for name in STREAMS}
        self._tails = {name: bytearray() for name in STREAMS}

    def add(self, stream: str, data: bytes) -> bytes:
        """Return the part of `data` that belongs to the start."""
        self.total += len(data)
        if self._head_room is not None:
            data, rest = data[: self._head_room], data[self._head_room :]
            self._head_room -= len(data)
            if rest:
                self._add_to_tail(stream, rest)
        self._heads[stream] += data
        return data

    def tail(self) -> list[tuple[str, bytes]]:
        return [(name, bytes(data)) for name, data in self._tails.items() if data]

    def content(self, stream: str) -> bytes:
        return b"".join((self._heads[stream], self._tails[stream]))

    def _add_to_tail(self, stream: str, data: bytes) -> None:
        self._tails[stream] += data
        short, long = sorted(self._tails.values(), key=len)
        if len(short) + len(long) > self._tail_room:
            self.truncated = True
            # A flood on one stream mustn't push out the end of the other.
            del short[: max(0, len(short) - self._tail_room // 2)]
            del long[: max(0, len(long) + len(short) - self._tail_room)]


class Backlog:
    """Output that waits to be read. Unless the program is paced by it, the oldest is dropped."""

    _JOINED = 1 << 16

    def __init__(self) -> None:
        self._chunks: deque[tuple[str, bytes | bytearray]] = deque()
        self.size = 0

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add(self, stream: str, data: bytes, *, keep_all: bool) -> None:
        chunks = self._chunks
        # Past the limit, the streams' order is given up, or each byte could be a chunk.
        at = -2 if self.size > MAX_BACKLOG and len(chunks) > 1 and chunks[-1][0] != stream else -1
        # Every chunk has a cost of its own, or a byte at a time would slip under the limit.
        if chunks and chunks[at][0] == stream and len(chunks[at][1]) + len(data) < self._JOINED:
            if not isinstance(last := chunks[at][1], bytearray):
                chunks[at] = stream, (last := bytearray(last))
            last += data
            self.size += len(data)
        else:
            chunks.append((stream, data))
            self.size += len(data) + _CHUNK_COST
        while not keep_all and self.size > MAX_BACKLOG:
            self.size -= len(chunks.popleft()[1]) + _CHUNK_COST

    def take(self) -> tuple[str, bytes]:
        stream, data = self._chunks.popleft()
        self.size -= len(data) + _CHUNK_COST
        return stream, bytes(data)


class TextStreams:
    """Decodes each stream on its own, so that a character split between chunks stays whole."""

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("replace") for name in STREAMS}

    def decode(self, stream: str, data: bytes) -> tuple[str, str]:
        return stream, self._decoders[stream].decode(data)

    def finish(self) -> list[tuple[str, str]]:
        return [(name, decoder.decode(b"", True)) for name, decoder in self._decoders.items()]


class Run:
    """Listens to one guest job, holds it to its limits, and makes its `Result`."""

    job: GuestJob

    def __init__(self, monitor: Monitor, limits: RunLimits, *, streamed: bool = False) -> None:
        self.limits = limits
        self.streamed = streamed
        """Whether the output is also queued for `next_chunk`."""
        self.paced = streamed
        """Whether the program is made to wait for the reader of that queue."""
        self.in_background = self.done = self.settled = False
        self.alone = True
        self.on_terminal = False
        self.denials: dict[Denial, None] = {}
        redactor = monitor.redactor
        self._masks = {kind: redactor.stream() for kind in _NAMES} if redactor else {}
        self.condition = waiting.Condition()
        self.backlog = Backlog()
        self.capture = Capture(limits.output, limits.overflow == "truncate")
        self.reason = ""
        self._monitor = monitor
        self._warned: set[str] = set()
        self._suspected = ""
        self._ending: Ending | None = None
        self._problem = ""
        self._stderr_tail = b""
        self._owed = 0
        self._peak_memory = self._peak_tasks = 0
        self._disk_was_full = False
        self._others_cpu = 0.0
        self._measuring = False
        self._stopped_at = self._ended_at = math.inf

    def start(self, spec: ProgramJob) -> None:
        self.on_terminal = "terminal" in spec
        self._begin()
        try:
            self.job = self._monitor.connection.start(spec, self)
        except BaseException:
            self._monitor.runs.remove(self)
            raise
        self._monitor.schedule()

    def _begin(self) -> None:
        self._first = self._last = self._monitor.add(self)
        self._started_at = time.monotonic()

    def stop(self, reason: str) -> None:
        self.reason = self.reason or reason
        if not self.done and self._stopped_at == math.inf:
            self._stopped_at = time.monotonic()
            self._halt()
            self._monitor.schedule()

    def _halt(self) -> None:
        self.job.send(wire.KILL)

    def blame(self, reason: str) -> None:
        """Stop the run for a sandbox-wide limit, or only suspect it if other runs share the box."""
        if self.alone:
            self.stop(reason)
        else:
            self._suspected = reason

    def deny(self, denial: Denial) -> None:
        if len(self.denials) < MAX_DENIALS:
            self.denials[denial] = None

    def complains_of(self, limit: str) -> bool:
        return any(words in self._stderr_tail for words in _COMPLAINTS[limit])

    def observe(self, sample: Sample) -> None:
        if sample.memory_kills > self._last.memory_kills:
            self.blame("memory")
        self._last = sample
        self._peak_memory = max(self._peak_memory, sample.memory, sample.peak_memory)
        self._peak_tasks = max(self._peak_tasks, sample.tasks)
        self._disk_was_full |= sample.disk_full

    def next_poll(self) -> float:
        """When a limit of this run could next be reached."""
        if self.done or self._stopped_at < math.inf:
            return math.inf if self.done else self._stopped_at + KILL_TIME
        when, timeout, cpu_time = math.inf, self.limits.timeout, self.limits.cpu_time
        if timeout is not None:
            when = self._started_at + timeout * (1 if "timeout" in self._warned else WARNING_SHARE)
        if cpu_time is not None:
            when = min(when, time.monotonic() + max(0.01, (cpu_time - self._cpu_time()) / _CORES))
        return when

    def check_time(self, now: float) -> None:
        if self.done:
            return
        if now >= self._stopped_at + KILL_TIME:
            return self._monitor.connection.fail("the sandbox did not end a run when told to")
        timeout, cpu_time, warn = self.limits.timeout, self.limits.cpu_time, self._monitor.warn
        warn("timeout", now - self._started_at, timeout, self._warned)
        if timeout is not None and now - self._started_at >= timeout:
            self.stop("timeout")
        if cpu_time is None or self._cpu_time() < WARNING_SHARE * cpu_time:
            return
        if self.alone:
            self._judge_cpu()
        elif not self._measuring:
            # The host knows only the sandbox's total; the guest knows the others' part of it.
            self._measuring = True
            self.job.send(wire.MEASURE)

    def measured(self, ending: Ending) -> None:
        if self._measuring:
            self._measuring = False
            self._others_cpu = max(0.0, ending.others_cpu_time)
            self._judge_cpu()

    def _judge_cpu(self) -> None:
        self._monitor.warn("cpu_time", self._cpu_time(), self.limits.cpu_time, self._warned)
        if self._cpu_time() >= (self.limits.cpu_time or math.inf):
            self.stop("cpu")

    def _cpu_time(self) -> float:
        return self._last.cpu_time - self._first.cpu_time - self._others_cpu

    def output(self, kind: int, data: bytes) -> None:
        if kind not in _NAMES:
            raise wire.ProtocolError("an answer that nobody asked for")
        self._record(kind, self._masks[kind].feed(data) if self._masks else data)
        self._owed += len(data)
        self._give_credit()

    def _give_credit(self) -> None:
        """Give the guest credit for the output received, less what a pacing reader hasn't taken."""
        due = max(0, self._owed - self.backlog.size * self.paced)
        self._owed -= due
        self.job.consumed(due)

    def _record(self, kind: int, data: bytes) -> None:
        stream, capture = _NAMES[kind], self.capture
        if kind == wire.STDERR or self.on_terminal:
            self._stderr_tail = (self._stderr_tail + data[-_TAIL:])[-_TAIL:]
        passed = capture.add(stream, data)
        if self.limits.output is None:
            passed = data
        if self.streamed and passed:
            self.backlog.add(stream, passed, keep_all=self.paced)
            self.condition.notify_all()
        if self.limits.output is not None:
            self._monitor.warn("output", capture.total, self.limits.output, self._warned)
            if capture.truncated and self.limits.overflow == "kill":
                self.stop("output")

    def ended(self, ending: Ending | None, problem: str) -> None:
        for kind, mask in self._masks.items():
            self._record(kind, mask.flush())
        self._ending, self._problem = ending, problem
        self._ended_at = time.monotonic()
        self.done = True
        if self.streamed and self.limits.output is not None:
            for stream, data in self.capture.tail():
                self.backlog.add(stream, data, keep_all=True)
        monitor = self._monitor
        try:
            monitor.throttle.charge(monitor.refresh(), ending.written if ending else 0)
        except SandboxError as error:  # A limit may have ended the run, unmeasured.
            self._ending, self._problem = None, problem or str(error)
        finally:
            status = ending.status if ending else 0
            too_large = status in _FILE_TOO_LARGE or (status and self.complains_of("disk"))
            if ending and (too_large or monitor.needs_survey(ending.written)):
                loop.in_background(self._survey)
            else:
                self._settle()

    def _survey(self) -> None:
        try:
            self._monitor.connection.box.survey()
            with loop.lock:
                self._monitor.refresh()
        finally:
            with loop.lock:
                self._settle()

    def _settle(self) -> None:
        self.settled = True
        self._monitor.runs.remove(self)
        self._monitor.schedule()
        self.condition.notify_all()

    def pace(self, paced: bool) -> None:
        self.paced = paced
        self._give_credit()

    async def next_chunk(self) -> tuple[str, bytes] | None:
        """The next piece of output, or None after the last."""
        await self.condition.until(lambda: self.backlog or self.done)
        with loop.lock:
            if not self.backlog:
                return None
            chunk = self.backlog.take()
            self._give_credit()
            return chunk

    async def abandon(self) -> None:
        """End the run for a caller that was interrupted, and wait until it has ended."""
        with loop.lock:
            self.streamed = self.paced = False
            self.stop("cancelled")
        await self.condition.until(lambda: self.settled)

    async def result(self) -> Result:
        await self.condition.until(lambda: self.settled)
        monitor = self._monitor
        if not self.reason and monitor.throttle.disk_debt:
            await self._pay_for_writes()
        if self._ending is None and not self.reason:
            raise SandboxError(self._problem)
        if self._stderr_tail and monitor.policy.workspace:
            await self._explain_hidden_files()
        return self._conclude(self._ending or Ending(portable.SIGKILL, 0.0, -1.0, 0, 0, 0))

    async def _explain_hidden_files(self) -> None:
        """Find denials in the program's error messages, where nothing watches its system calls."""
        is_told = any(denial.kind in ("read", "write") for denial in self.denials)
        is_refused, is_git = self.complains_of("files") and not is_told, self.complains_of("git")
        if not (is_refused or is_git):
            return
        from ringfence.backends.explanation import names_refused, of_credentials, of_git

        monitor, words, denials = self._monitor, self._stderr_tail, []
        if is_refused and (names := names_refused(words)):
            denials += await waiting.offload(lambda: of_credentials(names, monitor.policy))
        if is_git:
            denials += await waiting.offload(lambda: of_git(words, monitor.policy))
        for denial in denials:
            with loop.lock:
                monitor.reporter.emit_denial(denial)
                self.deny(denial)

    async def _pay_for_writes(self) -> None:
        """Delay the result, so that a burst between two samples is held to `disk_rate` too."""
        debt = self._monitor.throttle.disk_debt
        left = self._started_at + (self.limits.timeout or math.inf) - time.monotonic()
        await waiting.sleep(min(debt, max(0.0, left)))
        self._ended_at = time.monotonic()
        if debt > left:
            self.reason = "timeout"

    def _conclude(self, ending: Ending) -> Result:
        number = ending.status & 0x7F or None
        exit_code = None if number else ending.status >> 8 & 0xFF
        connection, policy = self._monitor.connection, self._monitor.policy
        cpu_time = self._own_cpu_time(ending)
        reason = self.reason or (ending.status and self._cause_of_failure(ending, cpu_time))
        reason = reason or ("signaled" if number else "exited")
        # The kernel's peak is exact; without one, samples can miss what one process reached.
        peak = (
            self._peak_memory
            if self._last.peak_memory
            else max(self._peak_memory, ending.peak_memory)
        )
        message = explain(reason, exit_code, number, policy, self.limits)
        if reason == "lifetime" and self._monitor.is_elevated:
            message = "The elevation ran out of time; ask for more `seconds`."
        return Result(
            reason=reason,
            message=message,
            exit_code=exit_code,
            signal=number,
            stdout_bytes=self.capture.content("stdout"),
            stderr_bytes=self.capture.content("stderr"),
            truncated=self.capture.truncated,
            usage=Usage(self._ended_at - self._started_at, cpu_time, peak),
            backend=connection.blueprint.backend,
            enforced=self._monitor.enforced(self.limits),
            denials=list(self.denials),
        )

    def _own_cpu_time(self, ending: Ending) -> float:
        if self.alone or ending.others_cpu_time < 0:
            return max(ending.cpu_time, self._last.cpu_time - self._first.cpu_time)
        return ending.cpu_time

    def _cause_of_failure(self, ending: Ending, cpu_time: float) -> str:
        """The limit behind a failure, if the kernel or the monitor saw one reached."""
        first, last, policy = self._first, self._last, self._monitor.policy
        killed = ending.status in (portable.SIGKILL, 128 + portable.SIGKILL << 8)
        if self._suspected and (
            killed or self._suspected != "memory" or len(self._monitor.runs) == 0
        ):
            return self._suspected
        if killed and cpu_time >= (self.limits.cpu_time or math.inf):
            return "cpu"
        if policy.disk is not None:
            full = last.disk_full or last.disk >= 0.99 * policy.disk
            grew = last.disk > first.disk or (self._disk_was_full and not first.disk_full)
            # A program may delete what it wrote before it fails, all between two samples.
            held = last.peak_charge or ending.written_anywhere
            held_enough = self._disk_was_full or held >= 0.9 * (policy.disk - first.disk)
            if (full and grew) or ((full or held_enough) and self.complains_of("disk")):
                return "disk"
            if ending.status & 0x7F == portable.SIGXFSZ:
                return "disk"
        if policy.processes is None:
            return ""
        if last.refused_tasks is not None:
            return "processes" if last.refused_tasks > (first.refused_tasks or 0) else ""
        # The kernel doesn't count what RLIMIT_NPROC refuses, so it takes two signs that agree.
        enough = first.tasks + ending.tasks_started >= policy.processes
        crowded = policy.processes > 3 and max(self._peak_tasks, last.tasks + 1) >= policy.processes
        return "processes" if enough and (crowded or self.complains_of("processes")) else ""


def explain(
    reason: str, exit_code: int | None, number: int | None, policy: Policy, limits: RunLimits
) -> str:
    """The result's `message`, for each reason for a run's end."""
    match reason:
        case "exited":
            return f"The program exited with status {exit_code}."
        case "signaled":
            hint = ""
            if number == signal.SIGSEGV and policy.stack:
                hint = f"; if it recursed deeply, raise `stack` from {format_size(policy.stack)}"
            return f"The program was ended by {portable.signal_name(number or 0)}{hint}."
        case "timeout":
            return _over(f"ran for more than {format_time(limits.timeout or 0)}", "timeout")
        case "cpu":
            return _over(f"used more than {format_time(limits.cpu_time or 0)} of CPU", "cpu_time")
        case "memory" if policy.memory is None:
            return "The host ran out of memory and killed the program; free some, or set `memory`."
        case "memory":
            return _over(f"needed more than {format_size(policy.memory or 0)} of memory", "memory")
        case "processes":
            return _over(f"needed more than {policy.processes} processes and threads", "processes")
        case "disk":
            return _over(f"needed more than {format_size(policy.disk or 0)} of disk space", "disk")
        case "output":
            return (
                f"The program wrote more than {format_size(limits.output or 0)} of output; "
                'raise `output`, or set overflow="truncate" to keep the start and the end.'
            )
        case "lifetime":
            lifetime = format_time(policy.lifetime or 0)
            return f"The sandbox reached its lifetime of {lifetime}; raise `lifetime` for longer."
    return "The run was cancelled."


def _over(what: str, field: str) -> str:
    return f"The program {what}; raise `{field}` to allow more."
